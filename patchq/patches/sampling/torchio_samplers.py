"""The settings of TorchIO's own patch samplers."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torchio as tio

from patchq.core.voxels import Triple
from patchq.transforms.methods import has_replaced_methods

_KINDS = {"uniform": tio.UniformSampler, "weighted": tio.WeightedSampler, "label": tio.LabelSampler}


class SamplerSettings(NamedTuple):
    """The settings that decide where one of TorchIO's own samplers puts its patches."""

    kind: str
    """The kind of sampler: "uniform", "weighted" or "label"."""
    size: Triple
    image_name: str | None
    probabilities: dict[Any, Any] | None


def settings_of(sampler: Any) -> SamplerSettings | None:
    """Return a sampler's settings. Return None for any other class, even a subclass, which may behave differently."""
    kind = next((name for name, stock in _KINDS.items() if type(sampler) is stock), None)
    if kind is None or has_replaced_methods(sampler):
        return None
    probabilities = getattr(sampler, "label_probabilities_dict", None)
    return SamplerSettings(kind, tuple(sampler.patch_size.tolist()), name_of_map(sampler), probabilities)


def grid_of(sampler: Any) -> tuple[Triple, Triple] | None:
    """Return the patch size and the overlap of a `GridSampler` that does not pad. Return None for any other sampler."""
    if type(sampler) is not tio.GridSampler or sampler.padding_mode is not None or has_replaced_methods(sampler):
        return None
    return tuple(sampler.patch_size.tolist()), tuple(sampler.patch_overlap.tolist())


@functools.lru_cache(maxsize=16)
def grid_starts(shape: Triple, size: Triple, overlap: Triple) -> list[list[int]]:
    starts: list[list[int]] = tio.GridSampler._get_patches_locations(shape, size, overlap)[:, :3].tolist()
    return starts


def name_of_map(sampler: Any) -> str | None:
    """Return the name of the image that a `WeightedSampler` or a `LabelSampler` was given."""
    return getattr(sampler, "probability_map_name", None)


def stock_sampler(kind: str, size: Sequence[int], **arguments: Any) -> Any:
    return _KINDS[kind](size, **arguments)


def needs_one_space(sampler: Any) -> bool:
    """Tell whether TorchIO will refuse a subject whose images lie in different spaces."""
    return type(sampler).__call__ is tio.data.PatchSampler.__call__


def fault_of(sampler: Any) -> tuple[type[Exception], str] | None:
    """If a sampler can never give a patch, return the error class that TorchIO raises, and the reason."""
    name = type(sampler).__name__
    if not needs_one_space(sampler) or has_replaced_methods(sampler):
        return None
    if type(sampler)._generate_patches is tio.data.PatchSampler._generate_patches:
        fix = "Use tio.UniformSampler or another of its kind, or define _generate_patches in a subclass."
        return NotImplementedError, f"The sampler, a {name}, is abstract and places no patches. {fix}"
    if settings_of(sampler) is not None and len(sampler.patch_size) != 3:
        fix = "For 2D slices, give a third size of 1."
        return ValueError, f"The {name}'s patch_size must be three numbers, not {sampler.patch_size.tolist()}. {fix}"
    return None
