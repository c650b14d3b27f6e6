"""Resample a patch once, from the volume around it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk
import torch
import torchio as tio

from patchq.adapter.augment.geometry import Mapping
from patchq.adapter.subjects import contiguous, images_of, voxels
from patchq.sampling.centres import Array, as_array
from patchq.sampling.crop import copied, padded, padding_for
from patchq.transforms import kernel

_BLOCK = 18432  # Voxels. Fewer make the calls cost more than the loops.
_GATHER = {"nearest": kernel.nearest, "linear": kernel.linear}
_MARGIN = 16  # A B-spline's prefilter fades by 0.27 a voxel, so nothing is left of a crop's edge by then.


class Chain(NamedTuple):
    """How one image of the result is made."""

    source: str
    steps: tuple[tio.Transform, ...]


class Surroundings:
    """A visit's volume, in the form that the kernel reads."""

    def __init__(self, volume: tio.Subject) -> None:
        self._images = images_of(volume)
        self._arrays: dict[str, Array] = {}

    def holds(self, patch: tio.Subject) -> bool:
        """Whether a patch from an unknown sampler is a plain crop of this volume."""
        location = patch.get(tio.LOCATION)
        if not isinstance(location, torch.Tensor) or location.shape != (6,) or location.min() < 0:
            return False
        i0, j0, k0, i1, j1, k1 = map(int, location)
        images = images_of(patch)
        return len({voxels(image).shape[1:] for image in self._images.values()}) == 1 and all(
            name in self._images
            and voxels(image).shape[1:] == (i1 - i0, j1 - j0, k1 - k0)
            and torch.equal(voxels(image), voxels(self._images[name])[:, i0:i1, j0:j1, k0:k1])
            for name, image in images.items()
        )

    def array(self, name: str, size: Sequence[int]) -> Array:
        """The image, padded as the sampler pads it if it is smaller than the patch."""
        if name not in self._arrays:
            data = contiguous(voxels(self._images[name]).detach())
            padding = padding_for(data.shape[1:], size)
            if any(after for _, after in padding):
                data = padded(data, padding)
            self._arrays[name] = (data.float() if data.dtype in (torch.float16, torch.bfloat16) else data).numpy()
        return self._arrays[name]


def warp(patch: tio.Subject, chains: dict[str, Chain], around: Surroundings) -> dict[str, torch.Tensor]:
    """New voxels for each image. Images that go through the same steps share their coordinates."""
    groups = defaultdict(list)
    for name, chain in chains.items():
        groups[chain.steps].append(name)
    results: dict[str, torch.Tensor] = {}
    for steps, names in groups.items():
        images = [patch[chains[name].source] for name in names]
        mapping = Mapping(steps, images[0])
        resampling = [step for step in steps if type(step) is not tio.Flip]
        kinds = [_interpolation(resampling, image) for image in images]
        if (axes := mapping.flips()) is not None and _GATHER.keys() >= set(kinds):
            datas = [
                voxels(image).flip([1 + axis for axis in axes]) if axes else copied(voxels(image)) for image in images
            ]
            made = [data.float() if resampling else data for data in datas]
        else:
            mapping.shift(patch[tio.LOCATION][:3].clamp(min=0).tolist())
            sources = [around.array(chains[name].source, mapping.size) for name in names]
            made = _resample(mapping, sources, kinds, images, resampling[0])
        results.update(zip(names, made, strict=True))
    return results


def _interpolation(steps: Sequence[tio.Transform], image: tio.Image) -> str:
    """One interpolation stands for all the steps': the most elaborate that any of them asks for."""
    kinds = [s.image_interpolation if image["type"] == tio.INTENSITY else s.label_interpolation for s in steps]
    return max(kinds, key=lambda kind: (kind not in _GATHER, kind == "linear"), default="nearest")


def _resample(
    mapping: Mapping, sources: list[Array], kinds: list[str], images: list[tio.Image], first: tio.Transform
) -> list[torch.Tensor]:
    shape, size = sources[0].shape[1:], mapping.size
    count, block = math.prod(size), max(1, _BLOCK // size[2]) * size[2]
    outs = [torch.empty((len(source), *size), dtype=torch.float32) for source in sources]
    channels = [
        (_GATHER[kind], channel.reshape(-1), out_channel.reshape(-1))
        for source, kind, out in zip(sources, kinds, outs, strict=True)
        if kind in _GATHER
        for channel, out_channel in zip(source, out.numpy(), strict=True)
    ]
    # An axis of one voxel has no neighbour to step to.
    steps = np.array([shape[1] * shape[2], shape[2], 1], np.uint64) * (np.array(shape) > 1)
    (x, y, z), corners, ways = np.empty((3, block)), np.empty((2, block), np.uint64), np.empty((3, block), np.float32)
    inside = np.empty(count, bool)
    for start in range(0, count, block):
        if count - start < block:
            x, y, z = x[: count - start], y[: count - start], z[: count - start]
        mapping.trace(start // size[2], x, y, z)
        kernel.resolve(x, y, z, shape, corners.view(float), ways, inside[start:])
        for gather, channel, flat in channels:
            gather(channel, steps, corners, ways, flat[start : start + block])
    outside = np.flatnonzero(np.logical_not(inside, out=inside))
    for source, kind, image, out in zip(sources, kinds, images, outs, strict=True):
        if kind not in _GATHER:
            _resample_with_itk(mapping, source, image, first.get_sitk_interpolator(kind), out.numpy())
        if len(outside):
            for original, channel in zip(voxels(image), out.numpy(), strict=True):
                channel.reshape(-1)[outside] = _pad_value(first, image, original)
    return outs


def _pad_value(step: tio.Transform, image: tio.Image, channel: torch.Tensor) -> float:
    """What TorchIO pads this channel of the patch with."""
    if type(step) is tio.Affine and image["type"] != tio.INTENSITY:
        return float(getattr(step, "default_pad_label", 0))
    method = step.default_pad_value if type(step) is tio.Affine else "minimum"
    if method == "minimum":
        return float(as_array(channel).min())
    if method in ("mean", "otsu"):
        borders_mean = tio.transforms.augmentation.spatial.random_affine.get_borders_mean
        return float(borders_mean(sitk.GetImageFromArray(channel.numpy().T), filter_otsu=method == "otsu"))
    return float(method)


def _resample_with_itk(mapping: Mapping, source: Array, image: tio.Image, interpolator: int, out: Array) -> None:
    """TorchIO's own interpolator, at the same coordinates, on a crop that holds them all."""
    coordinates = np.empty((3, math.prod(mapping.size)))
    mapping.trace(0, *coordinates)
    last = np.array(source.shape[1:])[:, None] - 0.501
    coordinates = np.clip(np.nan_to_num(coordinates), -0.5, last)
    low = np.maximum(coordinates.min(axis=1).astype(int) - _MARGIN, 0)
    high = coordinates.max(axis=1).astype(int) + _MARGIN + 2
    moves = (coordinates - low[:, None]).reshape(3, *mapping.size) - np.indices(mapping.size)
    field = sitk.GetImageFromArray(moves.T * image.spacing, isVector=True)
    field.SetSpacing(image.spacing)
    transform = sitk.DisplacementFieldTransform(field)
    for channel, out_channel in zip(source, out, strict=True):
        crop = sitk.GetImageFromArray(channel[tuple(map(slice, low, high))].T)
        crop.SetSpacing(image.spacing)
        resampled = sitk.Resample(
            crop,
            mapping.size,
            transform,
            interpolator,
            outputSpacing=image.spacing,
            outputPixelType=sitk.sitkFloat32,
        )
        out_channel[...] = sitk.GetArrayViewFromImage(resampled).T
