"""A sequence of spatial steps as one map, from the voxels of the result back to the voxels of the source."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from patchq.core.voxels import Array, Box, Triple


class Deformation(NamedTuple):
    """A cubic B-spline's displacement: the matrix from voxels to its grid, and its control points."""

    to_grid: Array
    control: Array


class SpatialMapping:
    """Matrices with a deformation between each pair, applied from first to last. It starts as the identity."""

    def __init__(self, size: Triple) -> None:
        self.size = size
        self.matrices: list[Array] = [np.eye(4)]
        self.deformations: list[Deformation] = []

    def add_matrix(self, matrix: Array) -> None:
        self.matrices[-1] = matrix @ self.matrices[-1]

    def add_flip(self, axes: Sequence[int]) -> None:
        self.add_matrix(self._flip(axes))

    def add_deformation(self, deformation: Deformation) -> None:
        self.deformations.append(deformation)
        self.matrices.append(np.eye(4))

    def add_shift(self, start: Sequence[int]) -> None:
        """Add the shift from the patch's coordinates to the volume's."""
        self.matrices[-1][:3, 3] += start

    def only_flips(self) -> list[int] | None:
        """Return the axes that the mapping flips, or None if it does anything else."""
        axes = [axis for axis in range(3) if self.matrices[0][axis, axis] < 0]
        plain = not self.deformations and np.abs(self.matrices[0] - self._flip(axes)).max() < 1e-9
        return axes if plain else None

    def reach(self) -> tuple[Array, Array]:
        """Return the lowest and the highest coordinates in the source that the result's voxels may have."""
        centre = radius = (np.array(self.size) - 1) / 2
        for matrix, deformation in zip(self.matrices, [None, *self.deformations], strict=True):
            if deformation is not None:  # A B-spline stays within its control points.
                radius = radius + np.abs(deformation.control).max(axis=(0, 1, 2))
            centre, radius = matrix[:3, :3] @ centre + matrix[:3, 3], np.abs(matrix[:3, :3]) @ radius
        return centre - radius, centre + radius

    def source_box(self, shape: Sequence[int], margin: int) -> Box:
        """Return a box in a source of this `shape` that holds every voxel that is read, with a `margin` around them."""
        (lowest, highest), last = self.reach(), np.subtract(shape, 1)
        low = np.nan_to_num(lowest, nan=0).clip(0, last).astype(int) - margin
        high = np.nan_to_num(highest, nan=max(shape)).clip(0, last).astype(int) + 1 + margin
        return Box.between(np.maximum(low, 0), np.minimum(high, shape))

    def _flip(self, axes: Sequence[int]) -> Array:
        matrix = np.eye(4)
        for axis in axes:
            matrix[axis, axis], matrix[axis, 3] = -1, self.size[axis] - 1
        return matrix
