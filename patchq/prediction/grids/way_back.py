"""Find where each voxel of a scan lies in the transformed volume, and which voxels were cropped on the way."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from nibabel.affines import from_matvec

from patchq.core.grids import Grid, is_same_grid
from patchq.core.voxels import Array
from patchq.prediction.grids.replay import Move

ROUNDING = 1e-3  # In voxels. Files keep their affines in float32.


class WayBack(NamedTuple):
    """The relation between a scan and the volume that a transform has made of it."""

    scan: Grid
    volume: Grid
    matrix: Array
    """The 4×4 matrix from a voxel's indices in the scan to its position in the volume."""
    cuts: Array
    """A row for each plane at which the scan was cropped. A voxel was kept if all of `cuts @ [i, j, k, 1]` are >= 0."""
    edges: Array
    """The lowest and the highest position, for each axis of the volume, that holds the scan and not padding."""
    slices: tuple[int, Array] | None = None
    """For a `stretched` way: an axis that is not interpolated, and the volume's plane for each of the scan's."""

    @classmethod
    def stretched(cls, shape: Sequence[int], volume_shape: Sequence[int], slices: tuple[int, Array] | None) -> WayBack:
        """Return the way from a volume to a scan that has the same axes and fills the same box."""
        scales = np.divide(volume_shape, shape)
        matrix = from_matvec(np.diag(scales), (scales - 1) / 2)
        volume = Grid(tuple(volume_shape), np.eye(4))
        return cls(Grid(tuple(shape), matrix), volume, matrix, np.zeros((0, 4)), _extent(volume), slices)

    @classmethod
    def of(cls, scan: Grid, moves: Sequence[Move], volume: Grid) -> WayBack:
        """Follow a scan through TorchIO's `moves`. If they do not lead to `volume`, go by the affines alone."""
        way = start = cls(scan, scan, np.eye(4), np.zeros((0, 4)), _extent(scan))
        if not moves and scan.shape == volume.shape and np.array_equal(scan.affine, volume.affine):
            return way
        for move in moves:
            way = way._after(move.grid, move.rounding, move.replaces_affine)
        if is_same_grid(way.volume, volume):
            return way._after(volume, math.inf)
        # Other code has changed the grid too, at an unknown point. Only a cut that the volume confirms still counts.
        matrix = np.linalg.solve(volume.affine, way.volume.affine) @ way.matrix
        corners = np.linalg.solve(matrix, _corners(_extent(volume)))
        cuts = way.cuts[(way.cuts @ corners > -ROUNDING).all(axis=1)]
        rounding = sum(_voxel_size(move.grid, volume) / 2 for move in moves if move.rounding)
        rounding += (1 - 2 * ROUNDING) * (abs(_voxel_size(way.volume, volume) - 1) > ROUNDING)
        return start._replace(volume=Grid(scan.shape, volume.affine @ matrix), cuts=cuts)._after(volume, rounding)

    @property
    def changes_nothing(self) -> bool:
        """Whether each voxel of the volume is the same voxel of the scan."""
        is_whole = not len(self.cuts) and np.array_equal(self.edges, _extent(self.scan))
        is_in_place = self.slices is None and np.array_equal(self.matrix, np.eye(4))
        return self.scan.shape == self.volume.shape and is_whole and is_in_place

    @property
    def limits(self) -> Array:
        """The first and the last voxel, for each axis of the volume, that holds the scan and not padding."""
        first, last = np.ceil(self.edges[0]), np.floor(self.edges[1])
        middle = self.edges.mean(axis=0).round()
        return np.asarray(np.where(first <= last, [first, last], middle).clip(0, np.subtract(self.volume.shape, 1)))

    def _after(self, grid: Grid, rounding: float | Array, replaces_affine: bool = False) -> WayBack:
        """Return the way after one more step. A side is cropped if it loses more of the scan than `rounding`."""
        step = np.eye(4) if replaces_affine else np.linalg.solve(grid.affine, self.volume.affine)
        matrix, corners, (low, high) = step @ self.matrix, (step @ _corners(self.edges))[:3], _extent(grid)
        edges = np.array([corners.min(axis=1), corners.max(axis=1)])
        # A lone slice is as thick as its spacing, and a resampling leaves its one plane anywhere within that.
        margin = 0.5 * np.abs(matrix[:3, :3][:, np.equal(self.scan.shape, 1)]).sum(axis=1)
        lower = (matrix[:3] - np.outer(low - margin, [0, 0, 0, 1]))[low - edges[0] > rounding + ROUNDING]
        upper = (np.outer(high + margin, [0, 0, 0, 1]) - matrix[:3])[edges[1] - high > rounding + ROUNDING]
        return WayBack(self.scan, grid, matrix, np.vstack([self.cuts, lower, upper]), edges.clip(low, high))


def _extent(grid: Grid) -> Array:
    return np.array([[-0.5] * 3, np.subtract(grid.shape, 0.5)])


def _corners(edges: Array) -> Array:
    """Return a box's corners as the columns of a 4×8 matrix."""
    return np.array([(*corner, 1) for corner in itertools.product(*edges.T)]).T


def _voxel_size(grid: Grid, unit: Grid) -> Array:
    """Return the size of a voxel of `grid` along each axis of `unit`, in the voxels of `unit`."""
    return np.asarray(np.abs(np.linalg.solve(unit.affine, grid.affine)[:3, :3]).sum(axis=1))
