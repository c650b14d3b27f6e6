"""The Dice of nnUNetv2_train with each trainer: python -m benchmarks.nnunet_dice Task04_Hippocampus [FOLDER]

The command needs torchvision, so run this in an environment that has nnU-Net with all its requirements.
"""

import functools
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

import patchq
from benchmarks import nnunet_folders as folders

TRAINERS = """
import os

import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from patchq.nnunet.trainer import nnUNetTrainerPatchq


class Short:
    def initialize(self):
        torch.set_num_threads(1)
        torch.manual_seed(int(os.environ["SEED"]))
        self.num_epochs, self.num_iterations_per_epoch, self.num_val_iterations_per_epoch = 16, 250, 20
        self.save_every = 1
        super().initialize()
        self.network.to(memory_format=torch.channels_last_3d)

    def train_step(self, batch):
        with torch.autocast("cpu", cache_enabled=False):  # As on a GPU, and faster on a CPU that has bfloat16.
            return super().train_step(batch)

    def on_epoch_end(self):
        self.inference_allowed_mirroring_axes = None  # It would take longer than the training.
        super().on_epoch_end()
        if str(self.current_epoch) == os.environ["LAST_EPOCH"]:
            raise SystemExit


class Stock(Short, nnUNetTrainer):
    pass


class Patchq(Short, nnUNetTrainerPatchq):
    pass
"""


def prepare(data: str, root: Path) -> None:
    subjects = patchq.load_subjects(data)
    folders.plan(root, [(one["image"].numpy(), one["label"].numpy()[0], one["image"].affine) for one in subjects])
    folders.preprocess(root)
    network = json.loads(folders.plans_file(root).read_text())["configurations"]["3d_fullres"]["architecture"]
    network["arch_kwargs"]["features_per_stage"] = [8, 16, 32, 32]
    folders.configure(root, "small", patch_size=[32, 40, 32], batch_size=2, architecture=network)
    (root / "trainers").mkdir()
    (root / "trainers" / "short.py").write_text(TRAINERS)


def dice(root: Path, trainer: str, seed: int) -> str:
    """Train and validate. The first seed's run is stopped half way, and resumed."""
    results = root / f"results{seed}"
    env = {**os.environ, "nnUNet_extTrainer": str(root / "trainers"), "nnUNet_results": str(results), "SEED": str(seed)}
    env |= {"nnUNet_n_proc_DA": "1", "nnUNet_def_n_proc": "1"}
    command = [Path(sys.executable).with_name("nnUNetv2_train"), "1", "small", "0", "-tr", trainer, "-device", "cpu"]
    for last_epoch, options in [("", [])] if seed else [("8", []), ("", ["--c"])]:
        subprocess.check_output([*command, *options], env={**env, "LAST_EPOCH": last_epoch}, timeout=3600)
    fold = next(results.glob(f"*/{trainer}__*/fold_0"))
    final = json.loads((fold / "validation/summary.json").read_text())["foreground_mean"]["Dice"]
    curve = torch.load(fold / "checkpoint_final.pth", weights_only=False)["logging"]["mean_fg_dice"]
    return f"{trainer} | {seed} | {final:.3f} | {np.reshape(curve, (4, -1)).mean(1, dtype=float).round(3).tolist()}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor(2) as pool:
        prepare(sys.argv[1], folder := Path([*sys.argv, temporary][2]))
        print("trainer | seed | Dice | Dice on patches in each quarter of the run")
        for row in pool.map(functools.partial(dice, folder), ["Patchq", "Stock"] * 3, [0, 0, 1, 1, 2, 2]):
            print(row, flush=True)
