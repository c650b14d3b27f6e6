"""The fast forms of the artefacts that TorchIO makes in k-space."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

import numpy as np
import SimpleITK as sitk
import torch
import torchio as tio

from patchq.core.voxels import contiguous, is_finite
from patchq.data.subjects.access import voxels
from patchq.transforms.fast.drawing import fixed_form
from patchq.transforms.fast.fixed import uncopied
from patchq.transforms.fast.lazy_subject import LazySubject
from patchq.transforms.fast.mappings import linear_mapping
from patchq.transforms.kernels.deferred import Deferred, Operation, Warp, computed
from patchq.transforms.kernels.intensity import mixed_in_k_space, with_wave


def motion(step: tio.RandomMotion, lazy: LazySubject) -> None:
    if not (images := _finite_images(step, lazy)):
        return uncopied(step, lazy)
    ranges = (step.degrees_range, step.translation_range, step.num_transforms)
    draws = {name: step.get_params(*ranges, is_2d=image.is_2d()) for name, image in images.items()}
    times, degrees, translation = ({name: draw[i] for name, draw in draws.items()} for i in range(3))
    kinds = dict.fromkeys(images, step.image_interpolation)
    drawn = fixed_form(
        tio.Motion, step, degrees=degrees, translation=translation, times=times, image_interpolation=kinds
    )
    for name, image in images.items():
        data = contiguous(voxels(image))
        pads, depth = [float(channel.min()) for channel in data], data.shape[3]
        # TorchIO reads a centre from this image and never uses it, so any image will do.
        _, *moves = drawn.get_rigid_transforms(degrees[name], translation[name], sitk.Image([1] * 3, sitk.sitkUInt8))
        poses = [data]
        for move in moves:
            warp = Warp(step.name, linear_mapping(move, image), kinds[name], pads, ())
            poses += computed({name: Deferred(data, data.shape, torch.float32, warp)}, None, lazy.timed).values()
        drawn.sort_spectra(poses, times[name])
        edges, lines = [0, *(depth * times[name]).astype(int).tolist(), depth], torch.arange(depth)
        bands = [((first <= lines) & (lines < end)).float() for first, end in itertools.pairwise(edges)]
        image["data"] = mixed_in_k_space(list(zip(poses, bands, strict=True)), axis=2)
    lazy.record(drawn)


def ghosting(step: tio.RandomGhosting, lazy: LazySubject) -> None:
    if any(isinstance(axis, str) for axis in step.axes) or not (images := _finite_images(step, lazy)):
        return uncopied(step, lazy)
    counts, draws = tuple(map(int, step.num_ghosts_range)), {}
    for name, image in images.items():
        axes = tuple(int(axis) for axis in step.axes if axis != 2 or not image.is_2d())
        draws[name] = step.get_params(counts, axes, step.intensity_range, step.restore)
    fields = enumerate(("num_ghosts", "axis", "intensity", "restore"))
    drawn = fixed_form(
        tio.Ghosting, step, **{key: {name: draw[i] for name, draw in draws.items()} for i, key in fields}
    )
    for name, (ghosts, axis, intensity, restore) in draws.items():
        if ghosts and intensity:
            data = voxels(images[name])
            weights = torch.ones(data.shape[1 + axis], dtype=torch.float32)
            weights[::ghosts] = 1 - intensity
            weights[drawn._get_slices_to_restore(weights, 0, restore)[1]] = 1
            images[name]["data"] = mixed_in_k_space([(data, weights)], axis)
    lazy.record(drawn)


def spike(step: tio.Spike, lazy: LazySubject) -> None:
    """One spike in k-space is one wave in the image."""
    is_one_each = all(len(places) == 1 for places in step.spikes_positions.values()) and all(step.intensity.values())
    if not is_one_each or not (images := _finite_images(step, lazy)):
        return uncopied(step, lazy)
    for name, image in images.items():
        shape = np.array((data := voxels(image)).shape[1:])
        turns = (np.floor(step.spikes_positions[name][0] * shape) - shape // 2) / shape
        heights = torch.stack([_highest_in_k_space(one) for one in data]) * (step.intensity[name] / math.prod(shape))
        add = functools.partial(with_wave, heights=heights, turns=turns)
        lazy[name] = lazy[name].then(Operation(f"Random{step.name}", add), torch.float32)
    lazy.record(step)


def _highest_in_k_space(channel: torch.Tensor) -> torch.Tensor:
    if channel.min() >= 0:  # No frequency is then stronger than the sum.
        return channel.float().sum()
    return torch.tensor(np.abs(torch.fft.rfftn(channel.float()).numpy()).max(), dtype=torch.float32)


def _finite_images(step: Any, lazy: LazySubject) -> dict[str, tio.Image]:
    """Compute and return the step's images. Return none if one has a NaN, which TorchIO spreads everywhere."""
    images: dict[str, tio.Image] = step.get_images_dict(lazy.subject)
    lazy.compute(images)
    return images if all(is_finite(voxels(image)) for image in images.values()) else {}
