"""Resample through TorchIO's spatial steps: a patch once, from the volume around it, or a volume for one step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk
import torch
import torchio as tio

from patchq.adapter.augment.geometry import mapping_of
from patchq.adapter.subjects import images_of, voxels
from patchq.transforms.mapping import Mapping
from patchq.transforms.resample import KERNELS, resample, resample_with_itk
from patchq.voxels import Array, contiguous, flipped, padding_for, values_of


class Recipe(NamedTuple):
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
                data = torch.nn.functional.pad(data, [n for pair in reversed(padding) for n in pair])
            self._arrays[name] = (data.float() if data.dtype in (torch.float16, torch.bfloat16) else data).numpy()
        return self._arrays[name]


def warp(patch: tio.Subject, recipes: dict[str, Recipe], around: Surroundings) -> dict[str, torch.Tensor]:
    """New voxels for each image. Images that go through the same steps share their coordinates."""
    groups = defaultdict(list)
    for name, recipe in recipes.items():
        groups[recipe.steps].append(name)
    results: dict[str, torch.Tensor] = {}
    for steps, names in groups.items():
        images = [patch[recipes[name].source] for name in names]
        mapping = mapping_of(steps, images[0])
        resampling = [step for step in steps if type(step) is not tio.Flip]
        kinds = [_interpolation(resampling, image) for image in images]
        if (axes := mapping.only_flips()) is not None and KERNELS.keys() >= set(kinds):
            datas = [flipped(voxels(image), axes) for image in images]
            made = [data.float() if resampling else data for data in datas]
        else:
            mapping.add_shift(patch[tio.LOCATION][:3].clamp(min=0).tolist())
            sources = [around.array(recipes[name].source, mapping.size) for name in names]
            made = _resample(mapping, sources, kinds, images, resampling[0])
        results.update(zip(names, made, strict=True))
    return results


def can_warp_whole(step: tio.Transform, images: Sequence[tio.Image]) -> bool:
    """Whether the kernels give what ITK would. It spreads a NaN or an infinity in its own way."""
    if type(step) is tio.ElasticDeformation and not any(step.max_displacement):
        return False
    arrays = (voxels(image).numpy() for image in images if voxels(image).is_floating_point())
    is_finite = all(
        abs(float(array.min())) + abs(float(array.max())) < np.finfo(np.float32).max.item() for array in arrays
    )
    return is_finite and all(_interpolation([step], image) in KERNELS for image in images)


def warp_whole(step: tio.Transform, images: Sequence[tio.Image]) -> None:
    """Replace the images' voxels. Those that lie on one grid share their coordinates."""
    grids = defaultdict(list)
    for image in images:
        grids[voxels(image).shape[1:], image["affine"].tobytes()].append(image)
    for group in grids.values():
        sources = [contiguous(voxels(image)).numpy() for image in group]
        kinds = [_interpolation([step], image) for image in group]
        for image, data in zip(
            group, _resample(mapping_of([step], group[0]), sources, kinds, group, step), strict=True
        ):
            image["data"] = data


def _interpolation(steps: Sequence[tio.Transform], image: tio.Image) -> str:
    """One interpolation stands for all the steps': the most elaborate that any of them asks for."""
    kinds = [s.image_interpolation if image["type"] == tio.INTENSITY else s.label_interpolation for s in steps]
    return max(kinds, key=lambda kind: (kind not in KERNELS, kind == "linear"), default="nearest")


def _resample(
    mapping: Mapping, sources: list[Array], kinds: list[str], images: list[tio.Image], first: tio.Transform
) -> list[torch.Tensor]:
    outs, outside = resample(mapping, sources, kinds)
    for source, kind, image, out in zip(sources, kinds, images, outs, strict=True):
        if kind not in KERNELS:
            resample_with_itk(mapping, source, image.spacing, first.get_sitk_interpolator(kind), out.numpy())
        if len(outside):
            for original, channel in zip(voxels(image), out.numpy(), strict=True):
                channel.reshape(-1)[outside] = _pad_value(first, image, original)
    return outs


def _pad_value(step: tio.Transform, image: tio.Image, channel: torch.Tensor) -> float:
    """What TorchIO pads this channel with."""
    if type(step) is tio.Affine and image["type"] != tio.INTENSITY:
        return float(getattr(step, "default_pad_label", 0))
    method = step.default_pad_value if type(step) is tio.Affine else "minimum"
    if method == "minimum":
        return float(values_of(channel).min())
    if method in ("mean", "otsu"):
        borders_mean = tio.transforms.augmentation.spatial.random_affine.get_borders_mean
        return float(borders_mean(sitk.GetImageFromArray(channel.numpy().T), filter_otsu=method == "otsu"))
    return float(method)
