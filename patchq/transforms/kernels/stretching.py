"""Resample voxels along one axis after another, with the operations of ITK's resampler in their order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from patchq.core.voxels import Array

_AT_ONCE = 1 << 15  # Voxels. As float64, they stay in the processor's cache.


class _Neighbours(NamedTuple):
    """For each new voxel along one axis: the two voxels that it lies between, and how far it is from the first."""

    below: Array
    above: Array
    way: Array


def stretched(data: Array, places: Sequence[Array], is_linear: bool) -> Array:
    """Return (C, W, H, D) voxels at these positions along each axis, in their own dtype. Outside, they are 0."""
    first, *others = (_neighbours(at, n, is_linear) for at, n in zip(places, data.shape[1:], strict=True))
    result = np.empty((len(data), *map(len, places)), data.dtype)
    planes = max(1, _AT_ONCE // max(data[:, 0].size, result[:, 0].size))
    for start in range(0, result.shape[1], planes):
        part = slice(start, start + planes)
        values = data
        for axis, along in enumerate([_Neighbours(*(one[part] for one in first)), *others], 1):
            values = _between(values, along, axis)
        result[:, part] = values
    for axis, at in enumerate(places, 1):
        result.swapaxes(0, axis)[(at < -0.5) | (at >= data.shape[axis] - 0.5)] = 0
    return result


def _neighbours(places: Array, length: int, is_linear: bool) -> _Neighbours:
    within = (places if is_linear else np.floor(places + 0.5)).clip(0, length - 1)
    below, above = np.floor(within), np.ceil(within)
    # A sum with -0 changes nothing, not even the sign of a zero.
    return _Neighbours(below.astype(np.intp), above.astype(np.intp), np.where(below < above, within - below, -0.0))


def _between(values: Array, along: _Neighbours, axis: int) -> Array:
    if not along.way.any():
        is_whole = len(along.below) == values.shape[axis] and (np.diff(along.below) == 1).all()
        return values if is_whole else values.take(along.below, axis, mode="clip")
    low, high = (values.take(at, axis, mode="clip").astype(float, copy=False) for at in (along.below, along.above))
    high -= low
    high *= along.way.reshape(-1, *[1] * (3 - axis))
    high += low
    return high
