"""Small datasets that nnU-Net has planned, and the draws of its own pipeline."""

import multiprocessing.dummy

import numpy as np
import pytest
import torch
from scipy import ndimage
from threadpoolctl import ThreadpoolController

from patchq.nnunet.draws import ChannelDraw, Draw

pytest.importorskip("nnunetv2", reason="`make test` installs nnU-Net")

from nnunetv2.training.dataloading import data_loader
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities import utils

from benchmarks import nnunet_folders as folders
from benchmarks.nnunet_folders import variant

__all__ = ["folders", "nnUNetTrainer", "variant"]

# Neither changes a result. nnU-Net forks 12 processes to list a folder, and looks for the BLAS libraries in each batch.
utils.Pool = multiprocessing.dummy.Pool
data_loader.threadpool_limits = ThreadpoolController().limit


def case(seed, shape=(26, 30, 22), spacing=(1, 1, 1), channels=1, masked=False):
    """A textured scan with three classes off its middle. A masked one is 0 outside a ball, and in a hole."""
    random = np.random.default_rng(seed)
    grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, n) for n in shape], indexing="ij"))
    label = np.zeros(shape, np.uint8)
    for value, centre in enumerate([(-0.3, -0.2, 0.1), (0.3, 0.3, -0.2), (0.1, -0.3, -0.3)], 1):
        label[random.uniform(0.25, 0.35) > np.linalg.norm(grid.T - centre, axis=-1).T] = value
    texture = ndimage.gaussian_filter(random.normal(0, 300, (channels, *shape)), (0, 1, 1, 1))
    image = (texture + 200 + 60 * label + 50 * grid[0]).astype(np.float32)
    if masked:
        image *= (np.linalg.norm(grid, axis=0) > 0.15) & (np.linalg.norm(grid, axis=0) < 0.75)
    return image, label, np.diag([*spacing, 1.0])


def pipeline_for(size, kind=nnUNetTrainer, scales=None, **options):
    """Return a trainer's pipeline for a patch size, and the size of the crop that it takes."""
    trainer = kind.__new__(kind)
    trainer.configuration_manager, trainer.print_to_log_file = type("Plans", (), {"patch_size": size}), len
    rotation, is_thick, initial, axes = trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
    return trainer.get_training_transforms(size, rotation, scales, axes, is_thick, **options), tuple(map(int, initial))


def run_with_draws(transform, image, label):
    """Run nnU-Net's pipeline step by step. Return its patch, its label, and its draws as patchq writes them."""
    data = {"image": torch.from_numpy(image.copy()), "segmentation": torch.from_numpy(label.copy())}
    is_2d, matrix, flips, channels = image.ndim == 3, None, (), [{} for _ in image]
    for step in transform.transforms:
        if hasattr(step, "apply_probability"):
            if not step.get_parameters()["apply_transform"]:
                continue
            step = step.transform
        drawn = step.get_parameters(**data)
        data = step.apply(data, **drawn)
        if drawn.get("affine") is not None:
            matrix = np.eye(3)
            matrix[-len(drawn["affine"]) :, -len(drawn["affine"]) :] = drawn["affine"]
        flips = tuple(axis + is_2d for axis in drawn.get("axes", ())) or flips
        for name, channel, strength in _strengths(step, drawn):
            channels[channel][name] = (1.0, *strength)[-3:] if isinstance(strength, list) else strength
    return (
        data["image"].numpy(),
        data["segmentation"].numpy(),
        Draw(matrix, flips, [ChannelDraw(**c) for c in channels]),
    )


def _strengths(step, drawn):
    kind = type(step).__name__.removesuffix("Transform")
    if kind == "GaussianNoise":
        return [("noise", channel, (drawn["sigmas"], 0)) for channel in drawn["apply_idx"].tolist()]
    if kind == "GaussianBlur":
        return [
            ("blur", *pair) for pair in zip(np.flatnonzero(drawn["apply_to_channel"]), drawn["sigmas"], strict=True)
        ]
    names = {
        "MultiplicativeBrightness": ("brightness", "multipliers"),
        "Contrast": ("contrast", "multipliers"),
        "SimulateLowResolution": ("low_resolution", "scales"),
        "Gamma": ("inverted_gamma" if getattr(step, "p_invert_image", 0) else "gamma", "gamma"),
    }
    if kind not in names:
        return []
    name, key = names[kind]
    return [(name, *pair) for pair in zip(drawn["apply_to_channel"].tolist(), drawn[key].tolist(), strict=True)]
