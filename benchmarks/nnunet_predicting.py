"""nnunet-predict, one CT from its file to its labels: python -m benchmarks.nnunet_predicting CT.nii.gz [CLASSES ...]

It runs `nnUNetv2_predict` and `patchq predict`. The network costs little, and its time is subtracted.
"""

import atexit
import contextlib
import io
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from torch.nn.functional import avg_pool3d, interpolate

from benchmarks.memory import memory_of

SPACING = (0.75, 0.75, 1.5)


class Bands(torch.nn.Module):
    """Each class is a band of the smoothed intensities. That gives more borders than organs have."""

    def __init__(self, num_classes, **_):
        super().__init__()
        self.levels = torch.nn.Parameter(torch.linspace(-3, 2, num_classes).view(1, -1, 1, 1, 1))
        self.seconds, built = 0.0, time.time()
        atexit.register(lambda: self.seconds and print(f"built at {built}, ran for {self.seconds}"))

    def forward(self, images):
        began = time.perf_counter()
        smooth = interpolate(avg_pool3d(images, 8), scale_factor=8, mode="trilinear")
        logits = (smooth - self.levels).abs_().mul_(-20).add_(10)
        self.seconds += time.perf_counter() - began
        return logits


def write_scan(ct: str, root: Path) -> None:
    """Write the CT with the voxels of a usual scan."""
    image = nib.load(ct)
    shape = np.multiply(image.shape, np.divide(image.header.get_zooms(), SPACING)).round().astype(int).tolist()
    voxels = interpolate(torch.from_numpy(image.get_fdata(dtype="f"))[None, None], shape, mode="trilinear")[0, 0]
    (root / "scan").mkdir()
    noisy = voxels.add_(10 * torch.randn(shape)).short().numpy()
    nib.save(nib.Nifti1Image(noisy, np.diag([*SPACING, 1])), root / "scan/ct_0000.nii.gz")
    print(f"The scan is {shape}.")


def model_with(classes: int, ct: str, root: Path) -> Path:
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    from benchmarks import nnunet_folders as folders

    voxels = (image := nib.load(ct)).get_fdata(dtype="f")
    labels = {"background": 0} | {f"class {value}": value for value in range(1, classes)}
    folders.plan(root, [(voxels[None], voxels > -500, image.affine)] * 2, ("CT",), labels=labels)
    folders.preprocess(root)
    network = {"network_class_name": "benchmarks.nnunet_predicting.Bands", "arch_kwargs": {}, "_kw_requires_import": []}
    folders.configure(root, "timed", spacing=[1.5] * 3, patch_size=[128] * 3, architecture=network)
    (trainer := folders.trainer_for(nnUNetTrainer, root, "timed")).enable_deep_supervision = False
    trainer.initialize()
    return folders.save_model(trainer)


def run(name: str, command: list, root: Path) -> str:
    """A scan's time runs from when the network is built until the labels are written."""
    command = [
        Path(sys.executable).with_name(command[0]),
        *command[1:],
        "-f",
        "0",
        "-i",
        root / "scan",
        "-o",
        root / name,
    ]
    began, peak, environment = time.time(), 0, {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])}
    with open(root / "log", "w") as log, subprocess.Popen(command, env=environment, stdout=log, stderr=log) as process:
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            time.sleep(0.1)
            peak = max(peak, memory_of(process.pid).total >> 20 if "workers" in name else 0)
    if ended[1]:
        raise SystemExit((root / "log").read_text())
    built, network = map(float, re.findall(r"built at (.*), ran for (.*)", (root / "log").read_text())[0])
    seconds = (root / name / "ct.nii.gz").stat().st_mtime - built - network
    return f"{name} | {built - began:.1f} | {seconds:.2f} | {max(peak, ended[2].ru_maxrss >> 10)}"


def race(ct: str, classes: int, root: Path) -> None:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        model = model_with(classes, ct, root / str(classes))
    ours = ["patchq", "predict", "-m", model, "--disable-tta", "--device", "cpu"]
    theirs = ["nnUNetv2_predict", "-d", "1", "-c", "timed", "--disable_tta", "-device", "cpu"]
    run("patchq", ours, root)  # This compiles the kernels.
    # On one scan, nnU-Net is fastest and smallest without the workers that it has by default.
    turns = [("patchq", ours), ("nnU-Net", [*theirs, "-npp", "0", "-nps", "0"])]
    for name, command in [*turns * 3, ("nnU-Net with workers", theirs)] if classes < 20 else turns:
        print(f"{classes} | {run(name, command, root)}", flush=True)
    one, other = (np.asarray(nib.load(root / name / "ct.nii.gz").dataobj) for name, _ in turns)
    print(f"{(one == other).mean():.3%} of the labels are equal, with {len(np.unique(other))} classes.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        write_scan(sys.argv[1], Path(temporary))
        print("classes | contestant | seconds to start | seconds for the scan, outside the network | peak MiB")
        for count in sys.argv[2:] or (8, 60):
            race(sys.argv[1], int(count), Path(temporary))
