"""The example's Dice, with its own queue and with two others: python -m benchmarks.dice DATA"""

import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torchio as tio
from torch.utils.data import DistributedSampler

import patchq

VARIANTS = ("patch_transform", "transform on the volume", "tio.Queue")
SETTINGS = ("--epochs", "5", "--patch-size", "24", "--samples-per-volume", "8")


def train(variant: str) -> None:
    """Run the example on this rank, with only its loader replaced."""
    sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
    import train_ddp

    def make_loader(subjects: list, args: SimpleNamespace, device: object) -> object:
        dataset = tio.SubjectsDataset(subjects, tio.Compose([train_ddp.PREPROCESS, train_ddp.AUGMENT]))
        sampler = DistributedSampler(dataset, seed=args.seed)
        arguments = (dataset, 64, args.samples_per_volume, patchq.ForegroundSampler(args.patch_size), sampler)
        if variant != "tio.Queue":
            return patchq.SubjectsLoader(patchq.Queue(*arguments, args.workers), args.batch_size)
        queue = tio.Queue(*arguments, args.workers, shuffle_subjects=False, start_background=False)
        loader = tio.SubjectsLoader(queue, batch_size=args.batch_size)
        queue.epoch, queue.plan = 0, lambda: SimpleNamespace(subjects=list(sampler))
        loader.set_epoch = sampler.set_epoch
        return loader

    if variant != "patch_transform":
        train_ddp.make_loader = make_loader
    train_ddp.main()


def compare(data: str) -> None:
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    for variant in VARIANTS:
        scores = []
        for seed in range(3):
            with tempfile.TemporaryDirectory() as cache:
                options = ["--data", data, "--seed", str(seed), "--cache-dir", cache, *SETTINGS]
                command = [*launch, "--local-addr", "127.0.0.1", "-m", "benchmarks.dice", *options]
                env = {**os.environ, "VARIANT": variant}
                output = subprocess.check_output(command, env=env, text=True, timeout=1800)
            scores.append(float(re.findall(r"Dice ([\d.]+)", output)[-1]))
        print(f"{variant}: {scores}, mean {statistics.mean(scores):.3f}", flush=True)


if __name__ == "__main__":
    train(os.environ["VARIANT"]) if "LOCAL_RANK" in os.environ else compare(sys.argv[1])
