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

SPACING = (0.75, 0.75, 1.5)


class Bands(torch.nn.Module):
    """Each class is a band of the smoothed intensities. That gives more borders than organs have."""

    def __init__(self, num_classes, **_):
        super().__init__()
        self.levels, self.seconds = torch.nn.Parameter(torch.linspace(-3, 2, num_classes).view(1, -1, 1, 1, 1)), 0.0
        atexit.register(lambda: self.seconds and print(f"network: {self.seconds}"))

    def forward(self, images):
        began = time.perf_counter()
        smooth = interpolate(avg_pool3d(images, 8), scale_factor=8, mode="trilinear")
        logits = (smooth - self.levels).abs_().mul_(-20).add_(10)
        self.seconds += time.perf_counter() - began
        return logits


def write_scans(ct: str, root: Path) -> None:
    """Write the CT with the voxels of a usual scan, and a small part of it that shows the cost of starting."""
    image = nib.load(ct)
    shape = np.multiply(image.shape, np.divide(image.header.get_zooms(), SPACING)).round().astype(int).tolist()
    voxels = interpolate(torch.from_numpy(image.get_fdata(dtype="f"))[None, None], shape, mode="trilinear")[0, 0]
    voxels = voxels.add_(10 * torch.randn(shape)).short().numpy()
    for name, part in (("whole", voxels), ("small", voxels[200:216, 200:216, :16])):
        (root / name).mkdir()
        nib.save(nib.Nifti1Image(part, np.diag([*SPACING, 1])), root / name / "ct_0000.nii.gz")
    print(f"The scan is {shape}.")


def model_with(classes: int, ct: str, root: Path) -> Path:
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    from benchmarks import nnunet_folders as folders

    voxels = (image := nib.load(ct)).get_fdata(dtype="f")
    labels = {"background": 0} | {f"class {value}": value for value in range(1, classes)}
    folders.plan(root, [(voxels[None], voxels > -500, image.affine)] * 2, ("CT",), labels=labels)
    folders.preprocess(root)
    network = {"network_class_name": "benchmarks.nnunet_predicting.Bands", "arch_kwargs": {}, "_kw_requires_import": []}
    for name, size in (("whole", 128), ("small", 16)):
        folders.configure(root, name, spacing=[1.5] * 3, patch_size=[size] * 3, architecture=network)
        (trainer := folders.trainer_for(nnUNetTrainer, root, name)).enable_deep_supervision = False
        trainer.initialize()
        folder = folders.save_model(trainer)
    return folder.parent


def run(contestant: str, models: Path, root: Path, size: str) -> tuple[float, int]:
    """Return the seconds outside the network, and the peak MiB. nnU-Net is fastest on one scan without its workers."""
    files = ["-i", root / size, "-o", root / f"{contestant} {size}", "-f", "0"]
    if contestant == "patchq":
        command = ["patchq", "predict", "-m", next(models.glob(f"*__{size}")), "--disable-tta", "--device", "cpu"]
    else:
        command = [
            "nnUNetv2_predict",
            "-d",
            "1",
            "-c",
            size,
            "--disable_tta",
            "-device",
            "cpu",
            "-npp",
            "0",
            "-nps",
            "0",
        ]
    began, environment = time.perf_counter(), {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])}
    command[0] = Path(sys.executable).with_name(command[0])
    with subprocess.Popen(
        [*command, *files], env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        output, (_, status, usage) = process.stdout.read(), os.wait4(process.pid, 0)
    if status:
        raise SystemExit(output)
    return time.perf_counter() - began - float(re.findall(r"network: (.*)", output)[0]), usage.ru_maxrss >> 10


def race(ct: str, classes: int, root: Path) -> None:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        models = model_with(classes, ct, root / str(classes))
    run("patchq", models, root, "whole")  # This compiles the kernels.
    for contestant in ("patchq", "nnU-Net"):
        start, (seconds, peak) = (
            min(run(contestant, models, root, "small")[0] for _ in range(2)),
            run(contestant, models, root, "whole"),
        )
        print(f"{classes} | {contestant} | {start:.1f} | {seconds - start:.2f} | {peak}", flush=True)
    ours, theirs = (np.asarray(nib.load(root / f"{name} whole/ct.nii.gz").dataobj) for name in ("patchq", "nnU-Net"))
    print(f"{(ours == theirs).mean():.3%} of the labels are equal, with {len(np.unique(theirs))} classes.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        write_scans(sys.argv[1], Path(temporary))
        print("classes | contestant | seconds to start | seconds for the scan, outside the network | peak MiB")
        for count in sys.argv[2:] or (8, 60):
            race(sys.argv[1], int(count), Path(temporary))
