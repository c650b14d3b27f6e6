"""Find out whether a transform has moved a scan's voxels and left the affine behind.

Nothing tells what a user's code does, so the voxels are asked. Both tests look for proof that the voxels lie elsewhere,
since a filter may make an image that is in the right place and looks nothing like the scan.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

import numpy as np
from scipy.ndimage import map_coordinates

from patchq.core.voxels import Array
from patchq.prediction.grids.way_back import WayBack

_SAMPLES, _BINS = 4096, 16
_MARKS = ((0.2, 0.3, 0.75), (0.75, 0.2, 0.3))  # As fractions of the volume. No flip or turn keeps them in place.


def is_misplaced(scan: Array, volume: Array, way: WayBack, transform: Callable[[Array], Array | None] | None) -> bool:
    """Tell whether the (C, W, H, D) `volume` does not lie where `way` says. `transform` makes it from other voxels."""
    if (way.edges[0] >= way.edges[1]).any():  # They do not overlap, which has an error of its own.
        return False
    to_scan, shape = np.linalg.inv(way.matrix), np.array(volume.shape[1:])
    spread = np.random.default_rng(0).random((3, _SAMPLES))
    (low, high), ones = way.limits[:, :, None], np.ones((1, _SAMPLES))
    indices = np.floor(low + spread * (high - low + 1)).astype(np.int64)
    values, places = volume[(0, *indices)].astype(np.float64), np.vstack([indices, ones])
    here = max(_explained(values, channel, to_scan @ places) for channel in scan[:8])
    if here > 0.999:
        return False
    near, far = [here], [0.0]
    for other in np.unique(np.round(list(_other_places(to_scan, np.array(scan.shape[1:]), shape)), 6), axis=0):
        # Libraries differ by up to half a voxel in where they put a resampled grid.
        is_near = (np.abs((other - to_scan) @ places)[:3].max(axis=1) < 0.75 * _voxel_size(to_scan)).all()
        (near if is_near else far).append(_explained(values, scan[0], other @ places))
    if max(far) > 0.7 and 1 - max(far) < (1 - max(near)) / 3:
        return True
    is_unlike = max(near) < 0.95
    return is_unlike and transform is not None and all(_mark_moves(scan, volume, way, transform, at) for at in _MARKS)


def _explained(values: Array, scan: Array, places: Array) -> float:
    """Return the fraction of the variance of `values` that any function of the scan's values at `places` explains."""
    is_used = np.isfinite(values) & ((places[:3].T >= -0.5) & (np.subtract(scan.shape, 0.5) >= places[:3].T)).all(1)
    if is_used.mean() < 0.25:
        return 0
    found = map_coordinates(scan, places[:3, is_used], np.float64, order=1, mode="nearest")
    found[~np.isfinite(found)] = 0
    if not np.ptp(values := values[is_used]):
        return float(not np.ptp(found))
    count = int(np.clip(np.prod(scan.shape) // 64, 1, _BINS))
    edges = [*np.quantile(found, np.linspace(0, 1, count + 1)), *np.linspace(found.min(), found.max(), count + 1)]
    bins = np.unique(np.digitize(found, np.sort(edges)), return_inverse=True)[1]
    x, y = (one - (np.bincount(bins, one) / np.bincount(bins))[bins] for one in (found, values))
    slopes = np.bincount(bins, x * y) / np.maximum(np.bincount(bins, x * x), 1e-30)  # A line in each bin.
    return float(1 - np.mean((y - slopes[bins] * x) ** 2) / values.var())


def _other_places(to_scan: Array, scan_shape: Array, shape: Array) -> Iterator[Array]:
    """Yield matrices from the volume to the scan: a voxel aside, and flipped or turned before or after the rest."""
    for axis, sign in itertools.product(range(3), (1, -1)):
        yield to_scan + np.outer(np.eye(4)[axis] * sign * _voxel_size(to_scan)[axis], [0, 0, 0, 1])
    for order, signs in itertools.product(itertools.permutations(range(3)), itertools.product((1, -1), repeat=3)):
        turn = np.eye(3)[list(order)] * signs
        yield _between(scan_shape, turn * scan_shape[:, None] / shape, shape)  # This also finds a resizing.
        yield to_scan @ _between(np.abs(turn) @ shape, turn, shape)
        yield _between(scan_shape, turn, scan_shape @ np.abs(turn)) @ to_scan
    yield _between(scan_shape, to_scan[:3, :3], shape)  # Cropped or padded on all sides.


def _voxel_size(matrix: Array) -> Array:
    """Return the size of the larger of two grids' voxels, in the voxels of the grid that `matrix` leads to."""
    return np.asarray(np.maximum(np.abs(matrix[:3, :3]).sum(axis=1), 1))


def _between(target: Array, steps: Array, source: Array) -> Array:
    """Return the matrix with these `steps` that takes the middle of a `source` shape to the middle of a `target`."""
    return np.vstack([np.column_stack([steps, (target - 1) / 2 - steps @ (source - 1) / 2]), [0, 0, 0, 1]])


def _mark_moves(
    scan: Array, volume: Array, way: WayBack, transform: Callable[[Array], Array | None], at: tuple[float, ...]
) -> bool:
    """Transform the scan with a small mark in it, and tell whether the mark clearly turns up in another place."""
    low, high = way.limits
    wanted = np.linalg.solve(way.matrix, [*(low + (high - low) * at), 1])[:3]
    first = np.floor(wanted).clip(0, np.maximum(np.subtract(scan.shape[1:], 2), 0)).astype(int)
    box, marked = (slice(None), *(slice(n, n + 2) for n in first)), scan.copy()
    darkest, brightest = float(np.nanmin(scan)), float(np.nanmax(scan))
    marked[box] = darkest if scan[box].mean() > (darkest + brightest) / 2 else brightest
    if (made := transform(marked)) is None or made.shape != volume.shape:
        return False
    change = np.nan_to_num(np.abs(np.subtract(made, volume, dtype=np.float32))).max(axis=0)
    if (peak := change.max()) <= 0.1 * (float(np.nanmax(volume)) - float(np.nanmin(volume))):
        return False
    voxel = _voxel_size(way.matrix)
    centre = (way.matrix @ [*(first + (np.array(marked[box].shape[1:]) - 1) / 2), 1])[:3]
    places = np.argwhere(change > peak / 2)
    is_one_spot = (np.ptp(places, axis=0) <= 4 * voxel).all()
    return bool(is_one_spot and np.linalg.norm((places.mean(axis=0) - centre) / voxel) > 1.5)
