"""Crop a scan to its non-zero part, and resample it to another shape, as nnU-Net's preprocessing does."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from scipy import ndimage

from patchq.core.voxels import ORIGIN, Array, Box, empty
from patchq.nnunet import kernels
from patchq.nnunet.draws import THICK
from patchq.nnunet.intensity import linear_taps
from patchq.transforms.kernels.intensity import along

_AT_ONCE = 1 << 20  # Voxels that stay in the processor's cache.


def content_box(scan: Array) -> Box:
    """Return the smallest box around the non-zero (C, W, H, D) voxels. If all six faces have some, it is the whole."""
    if all(np.moveaxis(scan, axis, 0)[end].any() for axis in (1, 2, 3) for end in (0, -1)):
        return Box.between(ORIGIN, scan.shape[1:])
    return nonzero_box((scan != 0).any(axis=0))


def nonzero_box(is_nonzero: Array) -> Box:
    """Return the smallest box around a (W, H, D) mask. For an empty mask it is the whole."""
    rows = np.asarray(is_nonzero.any(axis=2))
    used = [np.flatnonzero(line) for line in (rows.any(axis=1), rows.any(axis=0), is_nonzero.any(axis=(0, 1)))]
    if not len(used[0]):
        return Box.between(ORIGIN, is_nonzero.shape)
    return Box.between([at[0] for at in used], [at[-1] + 1 for at in used])


def outside_of(is_nonzero: Array) -> Array:
    """Return the zeros that are connected to the border. Zeros in a hole count as inside."""
    if is_nonzero.all():
        return ~is_nonzero
    parts, count = ndimage.label(~is_nonzero)
    at_border = np.zeros(count + 1, bool)
    for axis in range(3):
        at_border[parts.take([0, -1], axis)] = True
    at_border[0] = False
    return np.stack([at_border[plane] for plane in parts])  # All at once, NumPy would first widen the indices.


def coarse_axis(spacing: Sequence[float], new_spacing: Sequence[float]) -> int | None:
    """Return the axis that is too coarse to interpolate along, before or else after the resampling."""
    for sizes in (spacing, new_spacing):
        if max(sizes) / min(sizes) > THICK:
            return sizes.index(max(sizes)) if sizes.count(max(sizes)) == 1 else None
    return None


def resized_image(
    channel: Array, shape: Sequence[int], coarse: int | None, as_floats: Callable[[Array], Array] = np.asarray
) -> Array:
    """Resample with cubic splines, within the range of the values. Each slice across a `coarse` axis is apart.

    `as_floats` gives the float32 values of some planes. They shrink a few at a time, so the scan is never copied whole.
    """
    smooth = [axis for axis in range(3) if axis != coarse]
    order = sorted(smooth, key=lambda axis: shape[axis] / channel.shape[axis])  # The shrinking axes come first.
    matrices = {
        axis: _cubic_matrix(channel.shape[axis], shape[axis]) for axis in order if shape[axis] != channel.shape[axis]
    }
    in_planes = list(itertools.takewhile(bool, matrices))
    at_once = max(1, _AT_ONCE // channel[0].size) if in_planes else len(channel)
    data, ranges = empty([shape[a] if a in in_planes else n for a, n in enumerate(channel.shape)], torch.float32), []
    for first in range(0, len(channel), at_once):
        part = torch.from_numpy(as_floats(channel[first : first + at_once]))
        ranges.append([bound([axis for axis in smooth if axis], keepdim=True) for bound in (part.amin, part.amax)])
        for axis in in_planes:
            part = along(part, axis, matrices[axis])
        if len(part) == len(data):
            data = part
        else:
            data[first : first + at_once] = part
    low, high = map(torch.cat, zip(*ranges, strict=True))
    low, high = (low, high) if coarse == 0 else (low.amin(0), high.amax(0))
    for axis in [*matrices][len(in_planes) :]:
        data = along(data, axis, matrices[axis])
    result = data.clamp_(low, high).numpy()
    return result if coarse is None else result.take(nearest_slices(result.shape[coarse], shape[coarse]), coarse)


def resized_label(channel: Array, shape: Sequence[int], coarse: int | None) -> Array:
    """Resample by a vote among the neighbours, or along a `coarse` axis from the nearest slice."""
    taps = list(map(linear_taps, channel.shape, shape))
    if coarse is not None:
        taps[coarse] = (nearest := nearest_slices(channel.shape[coarse], shape[coarse])), nearest, 0 * taps[coarse][2]
    lows, highs, ways = zip(*taps, strict=True)
    kernels.resize_label(channel, lows, highs, ways, out := np.empty(shape, channel.dtype))
    return out


def nearest_slices(length: int, new_length: int) -> Array:
    """Return the slice that each new one takes along a coarse axis."""
    places = length / new_length * (np.arange(new_length) + 0.5) - 0.5
    return np.floor(places + 0.5).clip(0, length - 1).astype(np.int64)


@functools.lru_cache(maxsize=16)
def _cubic_matrix(length: int, new_length: int) -> torch.Tensor:
    """Return the matrix of SciPy's cubic zoom along one axis."""
    matrix = ndimage.zoom(np.eye(length), (new_length / length, 1), order=3, mode="nearest", grid_mode=True)
    return torch.from_numpy(np.where(np.abs(matrix) > 1e-9, matrix, 0).astype(np.float32))
