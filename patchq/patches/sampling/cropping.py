"""Make crops of a volume. A volume that is smaller than the crops is padded first."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch

from patchq.core.errors import SubjectError, error_like
from patchq.core.machine import memory_for_one_process, pretty_size
from patchq.core.records import Patch, Volume
from patchq.core.voxels import PaddedVoxels, Triple, Voxels, dimensions
from patchq.data.files.stores.array_reader import pieces_of
from patchq.data.subjects.convert import crops_of
from patchq.patches.sampling.centres import Uniform


def crops(
    subject: int, volume: Volume, padding: Mapping[str, PaddedVoxels], rule: Uniform, starts: Sequence[Triple]
) -> list[Patch]:
    """Return patches that are not cut yet. They cost no copy, but keep their volume in memory.

    `padding` is the result of `padded`.
    """
    value, images = rule.pad_value or 0, volume.metadata.images
    fills: dict[str, tuple[float, ...]] = {}
    for name, one in padding.items():
        if images[name].is_label:
            fills[name] = (rule.pad_label,)
        else:
            fills[name] = tuple(one.fill.tolist()) if isinstance(value, str) else (value,)
    metadata, voxels = crops_of(volume.metadata, rule.size, fills), {**volume.voxels, **padding}
    return [Patch(subject, metadata, voxels, start, is_cut=False) for start in starts]


def padded(volume: Volume, rule: Uniform) -> dict[str, PaddedVoxels]:
    """Return a padded form of each image that is smaller than the rule's patches, if those can fit in memory."""
    if (value := rule.pad_value) is None:
        return {}
    voxel = sum(one.shape[0] * one.dtype.itemsize for one in volume.metadata.images.values())
    if (size := voxel * math.prod(rule.size)) > memory_for_one_process():
        message = f"One patch of {dimensions(rule.size)} would take {pretty_size(size)}, which cannot fit in memory."
        raise error_like(SubjectError, MemoryError, f"{message} Give the sampler a smaller patch_size.")
    return {
        name: PaddedVoxels(
            volume.voxels[name],
            _fill(name, volume.voxels[name], rule.pad_label if image.is_label else value, image.is_label),
        )
        for name, image in volume.metadata.images.items()
        if any(n < p for n, p in zip(image.shape[1:], rule.size, strict=True))
    }


def _fill(name: str, voxels: Voxels, value: float | str, is_label: bool) -> torch.Tensor:
    """Return the pad value of each channel, or one value for all channels."""
    if isinstance(value, str):
        # torch finds no minimum of its wider unsigned types, and a NaN would be every minimum.
        pieces = (
            data.nan_to_num(torch.inf) if data.is_floating_point() else data.double() for data in pieces_of(voxels)
        )
        return torch.stack([data.amin(dim=(1, 2, 3)) for data in pieces]).amin(0).to(voxels.dtype)
    fill = torch.tensor(value, dtype=torch.float64, device="cpu").to(voxels.dtype)
    if not (fill.isfinite() if fill.is_floating_point() else fill.item() == value):
        argument, other = ("pad_label", "another value") if is_label else ("pad_value", 'pad_value="minimum"')
        raise SubjectError(
            f"{name!r} is {str(voxels.dtype).removeprefix('torch.')}, which cannot hold {argument}={value!r}. "
            f"Use {other}, or convert the image to float in the transform."
        )
    return fill
