"""Refuse a spacing that must be in other units, and a resampling that cannot fit, before the memory is taken."""

from __future__ import annotations

import math
from collections.abc import Sequence

from patchq.core.errors import SubjectError, error_like
from patchq.core.machine import memory_for_one_process, pretty_size
from patchq.core.refusals import refuse
from patchq.core.voxels import dimensions
from patchq.transforms.spacing import OTHER_UNITS

_OTHER_UNITS_ON_ONE_AXIS = 200  # Thick slices may be far more than 30 times as coarse as thin ones.
_BYTES = 8  # For each new voxel: a float32, and its copy from the pass before.
_FIX = "If a header is in other units than mm, correct it."


def require_same_units(shape: Sequence[int], own: Sequence[float], usual: Sequence[float], whose: str) -> None:
    """Compare a scan's spacing with a `usual` one. The thickness of a lone slice does not count."""
    if not (pairs := [(a, b) for a, b, length in zip(own, usual, shape, strict=True) if length > 1]):
        return
    finest = tuple(map(min, zip(*pairs, strict=True)))
    if max(finest) / min(finest) >= OTHER_UNITS or any(max(p) / min(p) >= _OTHER_UNITS_ON_ONE_AXIS for p in pairs):
        refuse("spacing", f"Its spacing is {_shown(own)}, and {whose} is {_shown(usual)}. {_FIX}")


def resampled_shape(shape: Sequence[int], old: Sequence[float], new: Sequence[float], channels: int) -> tuple[int, ...]:
    """Return a scan's shape at a new spacing. `channels` counts those of all its images."""
    result = tuple(max(1, round(a / b * n)) for a, b, n in zip(old, new, shape, strict=True))
    if result != tuple(shape) and (size := _BYTES * channels * math.prod(result)) > (room := memory_for_one_process()):
        message = (
            f"From its spacing of {_shown(old)} to {_shown(new)}, it would become {dimensions(result)} voxels. That "
            f"takes {pretty_size(size)}, and there is {pretty_size(room)} of memory. {_FIX} Otherwise crop the scan."
        )
        raise error_like(SubjectError, MemoryError, message)
    return result


def _shown(spacing: Sequence[float]) -> str:
    return " × ".join(f"{size:.4g}" for size in spacing) + " mm"
