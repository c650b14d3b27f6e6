"""nnU-Net's loader and preprocessing beside patchq's, in CPU time: python -m benchmarks.nnunet [WORKLOAD ...]"""

import contextlib
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

import nibabel as nib
import numpy as np
import torch
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from scipy.spatial import KDTree

from benchmarks import nnunet_folders as folders
from benchmarks.memory import family, memory_of
from benchmarks.workloads import Workload, volumes


class Work(NamedTuple):
    patch: tuple[int, int, int] | None
    """None times the preprocessing."""
    batches: int = 0
    """For nnU-Net. Few would not do, since a third of its patches take nearly all of its time."""
    classes: int = 2
    slice_mm: int = 1
    masked: bool = False


WORKLOADS = {
    "nnunet-few": Work((128, 128, 128), 100),
    "nnunet-many": Work((112, 128, 112), 50, classes=116),
    "nnunet-thick": Work((40, 224, 192), 200, slice_mm=5),
    "nnunet-preprocess": Work(None),
    "nnunet-preprocess-masked": Work(None, masked=True),
}


def prepare(root: Path, work: Work) -> None:
    """Four heads, with their grey and white matter as the classes, or with that tissue split into parcels."""
    cases = []
    for scan, tissues in volumes(root.parent / "volumes", Workload((), subjects=4)):
        image, label = (np.asarray(nib.load(path).dataobj)[:, :, :: work.slice_mm] for path in (scan, tissues))
        if work.classes > 2:
            places = np.argwhere(label)
            label[label > 0] = 1 + KDTree(np.random.default_rng(0).choice(places, work.classes)).query(places)[1]
        cases.append(
            ((image * (label > 0) if work.masked else image)[None], label, np.diag([1.0, 1, work.slice_mm, 1]))
        )
    folders.plan(root, cases)
    changes = {"patch_size": work.patch, "batch_size": 2} if work.patch else {"spacing": [1.1] * 3}
    folders.configure(root, "timed", preprocessed=bool(work.patch), **changes)


def cpu_seconds() -> float:
    return sum(sum(process.cpu_times()[:2]) for process in family(os.getpid()))


def loading(root: Path, work: Work, contestant: str):
    """Yield after a warm-up, and then yield the CPU milliseconds for a patch."""
    kind, batches = nnUNetTrainer, work.batches
    if contestant == "patchq":
        from patchq.nnunet.trainer import nnUNetTrainerPatchq

        kind, batches = nnUNetTrainerPatchq, 4 * batches
    training, _ = folders.trainer_for(kind, root, "timed").get_dataloaders()
    for _ in range(batches // 8):  # nnU-Net times two ways to blur, and patchq loads its kernels.
        next(training)
    began = cpu_seconds()
    yield
    for _ in range(batches):
        assert next(training)["data"].shape == (2, 1, *work.patch)
    yield 1000 * (cpu_seconds() - began) / (2 * batches)


def preprocessing(root: Path, work: Work, contestant: str):
    """Yield after a warm-up, and then yield the CPU milliseconds for a scan, from its files."""
    raw, trainer = root / "raw" / folders.NAME, folders.trainer_for(nnUNetTrainer, root, "timed")
    plans, seconds = (trainer.plans_manager, trainer.configuration_manager, trainer.dataset_json), []
    for number in range(4):
        began = time.process_time()
        if contestant == "patchq":
            import patchq.nnunet

            patchq.nnunet.Preprocess.from_plans(folders.plans_file(root), "timed")(patchq.load_subjects(raw)[number])
        else:
            image, label = f"{raw}/imagesTr/case0{number + 1}_0000.nii.gz", f"{raw}/labelsTr/case0{number + 1}.nii.gz"
            DefaultPreprocessor(verbose=False).run_case([image], label, *plans)
        seconds.append(time.process_time() - began)
        if not number:
            yield
    yield 1000 * statistics.median(seconds[1:])


def trial(root: Path, work: Work, contestant: str) -> None:
    torch.set_num_threads(1)  # Idle threads would spin, and count as CPU time.
    with contextlib.redirect_stdout(io.StringIO()):
        next(stages := (loading if work.patch else preprocessing)(root, work, contestant))
        print("warm", file=sys.__stdout__, flush=True)
        print(json.dumps(next(stages)), file=sys.__stdout__, flush=True)


def measured(root: Path, name: str, contestant: str, workers: int) -> tuple[float, int]:
    """Return the CPU milliseconds, and the peak MiB of the whole process tree."""
    command = [sys.executable, "-m", "benchmarks.nnunet", "--trial", root, name, contestant]
    env, peak, has_ended = (
        {**os.environ, "nnUNet_n_proc_DA": str(workers), "OMP_NUM_THREADS": "1"},
        [0],
        threading.Event(),
    )
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:

        def watch() -> None:
            while not has_ended.wait(0.05):
                peak.append(memory_of(process.pid).total >> 20)

        process.stdout.readline()
        (watcher := threading.Thread(target=watch)).start()
        result = process.stdout.readline()
        has_ended.set()
        watcher.join()
        process.communicate()
    return json.loads(result), max(peak)


def main(names: list[str]) -> None:
    print("workload | workers | nnU-Net, CPU ms | patchq, CPU ms | ratio | nnU-Net, peak MiB | patchq, peak MiB")
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                prepare(root := Path(folder, name), WORKLOADS[name])
            for workers in (0, 2) if WORKLOADS[name].patch else (0,):
                (slow, large), (fast, small) = (measured(root, name, who, workers) for who in ("nnU-Net", "patchq"))
                print(
                    f"{name} | {workers} | {slow:.0f} | {fast:.1f} | {slow / fast:.1f} | {large} | {small}", flush=True
                )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--trial"]:
        trial(Path(sys.argv[2]), WORKLOADS[sys.argv[3]], sys.argv[4])
    else:
        main(sys.argv[1:] or list(WORKLOADS))
