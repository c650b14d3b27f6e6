"""Resample a patch once for a whole sequence of TorchIO's spatial steps, reading from the volume around it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torchio as tio

from patchq.core.voxels import (
    ORIGIN,
    Array,
    ArrayVoxels,
    Box,
    PaddedVoxels,
    Voxels,
    contiguous,
    flipped,
    padding_for,
    tensor_of,
)
from patchq.data.subjects.access import images_of, voxels
from patchq.transforms.fast.mappings import interpolation_of, mapping_of, pad_value
from patchq.transforms.kernels.mapping import SpatialMapping
from patchq.transforms.kernels.resample import KERNELS, SourceRegion, WarpSource, margin_of, resample
from patchq.transforms.own_steps import SurroundedStep


class Recipe(NamedTuple):
    """The source image and the steps that make one image of the result."""

    source: str
    steps: tuple[tio.Transform, ...]


class Surroundings:
    """The volume around a visit's patches, as arrays that the resampling kernel can read."""

    def __init__(self, images: dict[str, Voxels], padded: dict[str, PaddedVoxels] | None = None) -> None:
        self._images, self._padded = images, padded or {}
        self._arrays: dict[str, Array] = {}

    def holds(self, patch: tio.Subject) -> bool:
        """Tell whether a patch from an unknown sampler is a plain crop of this volume."""
        location = patch.get(tio.LOCATION)
        if not isinstance(location, torch.Tensor) or location.shape != (6,) or location.min() < 0:
            return False
        i0, j0, k0, i1, j1, k1 = map(int, location)
        images = images_of(patch)
        return len({image.shape[1:] for image in self._images.values()}) == 1 and all(
            name in self._images
            and voxels(image).shape[1:] == (i1 - i0, j1 - j0, k1 - k0)
            and torch.equal(voxels(image), tensor_of(self._images[name])[:, i0:i1, j0:j1, k0:k1])
            for name, image in images.items()
        )

    def apply(self, step: SurroundedStep, patch: tio.Subject) -> tio.Subject:
        """Apply a step that reads the volume itself. It sees the sampler's padding too."""
        images, (start, end) = self._images | self._padded, patch[tio.LOCATION].reshape(2, 3).numpy()
        low, high = np.minimum(start, 0), np.maximum(end, next(iter(images.values())).shape[1:])
        return step.apply_around(patch, images, Box.between(start, end), Box.between(low, high))

    def sources(self, names: Sequence[str], mapping: SpatialMapping, margin: int) -> tuple[list[Array], SourceRegion]:
        """Return these images: whole if they are in memory, and otherwise only the region that the mapping reads."""
        images = [self._images[name] for name in names]
        if not self._padded and all(isinstance(image, ArrayVoxels) for image in images):
            for name in set(names) - self._arrays.keys():
                self._arrays[name] = _readable(tensor_of(self._images[name]))
            return [self._arrays[name] for name in names], SourceRegion(ORIGIN, images[0].shape[1:])
        # A volume that is smaller than the patch is padded as the sampler pads it.
        shape = images[0].shape[1:]
        box = mapping.source_box(whole := tuple(map(max, shape, mapping.size)), margin)
        i, j, k = (first - before for first, (before, _) in zip(box.start, padding_for(shape, whole), strict=True))
        images = [self._padded.get(name, self._images[name]) for name in names]
        arrays = [_readable(tensor_of(image, (i, j, k), (image.shape[0], *box.size))) for image in images]
        return arrays, SourceRegion(box.start, whole)


def _readable(data: torch.Tensor) -> Array:
    return contiguous(data.float() if data.dtype in (torch.float16, torch.bfloat16) else data).numpy()


def warp(patch: tio.Subject, recipes: dict[str, Recipe], around: Surroundings) -> dict[str, torch.Tensor]:
    """Return new voxels for each image. Images that go through the same steps share their coordinates."""
    groups = defaultdict(list)
    for name, recipe in recipes.items():
        groups[recipe.steps].append(name)
    results: dict[str, torch.Tensor] = {}
    for steps, names in groups.items():
        images = [patch[recipes[name].source] for name in names]
        mapping = mapping_of(steps, images[0])
        resampling = [step for step in steps if type(step) is not tio.Flip]
        kinds = [interpolation_of(resampling, image) for image in images]
        if (axes := mapping.only_flips()) is not None and KERNELS.keys() >= set(kinds):
            datas = [flipped(voxels(image), axes) for image in images]
            made = [data.float() if resampling else data for data in datas]
        else:
            mapping.add_shift(patch[tio.LOCATION][:3].clamp(min=0).tolist())
            arrays, part = around.sources([recipes[name].source for name in names], mapping, margin_of(kinds))
            sources = [_source(resampling[0], *one) for one in zip(images, arrays, kinds, strict=True)]
            made = resample(mapping, sources, Box(ORIGIN, mapping.size), part=part)
        results.update(zip(names, made, strict=True))
    return results


def _source(first: tio.Transform, image: tio.Image, array: Array, kind: str) -> WarpSource:
    """Return how one of a patch's images is read. It is padded as the `first` resampling would pad the bare patch."""
    for_itk = None if kind in KERNELS else (first.get_sitk_interpolator(kind), image.spacing)
    return WarpSource(array, kind, lambda channel: pad_value(first, image, voxels(image)[channel]), for_itk)
