"""Where an image's voxels lie in the world, and the one rule for when two images have the same grid.

The queue's samplers are stricter. They follow TorchIO's own test, since their patches go on to TorchIO's transforms.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from nibabel import orientations

from patchq.core.pickles import held_in_pickles
from patchq.core.voxels import Array

_TOLERANCE = 0.1  # Voxels. A qform's quaternion, in float32, can move the far corner by hundredths.


@held_in_pickles
class Grid(NamedTuple):
    """The shape and the affine that place an image's voxels in the world."""

    shape: tuple[int, ...]
    affine: Array


def corners(shape: Sequence[int], affine: Array) -> Array:
    """Return the world coordinates of the corners of the box that the voxels fill."""
    indices = np.array(list(itertools.product(*((-0.5, n - 0.5) for n in shape))))
    return np.asarray(indices @ affine[:3, :3].T + affine[:3, 3])


def drift(shape: Sequence[int], one: Array, other: Array) -> float:
    """Return the largest distance, in mm, between the positions that two affines give one voxel."""
    return float(np.linalg.norm(corners(shape, one) - corners(shape, other), axis=1).max())


def agree(shape: Sequence[int], one: Array, other: Array) -> bool:
    """Tell whether two affines differ by no more than rounding."""
    if one.tobytes() == other.tobytes() and np.isfinite(one).all():
        return True
    return bool(drift(shape, one, other) <= _TOLERANCE * np.linalg.norm(one[:3, :3], axis=0).min())


def is_same_grid(one: Grid, other: Grid) -> bool:
    return tuple(one.shape) == tuple(other.shape) and agree(one.shape, one.affine, other.affine)


def turn_onto(grid: Grid, own: Grid) -> Array | None:
    """Return the turn that puts voxels on `grid` by flipping and reordering their axes, or None if there is none.

    A *turn* has a row for each axis: its new place, and -1 if it is flipped or else 1.
    """
    with contextlib.suppress(ValueError, orientations.OrientationError):  # An affine may be singular.
        turn = orientations.io_orientation(np.linalg.solve(grid.affine, own.affine))
        shape = tuple(own.shape[axis] for axis in turn[:, 0].argsort())
        if is_same_grid(grid, Grid(shape, own.affine @ orientations.inv_ornt_aff(turn, own.shape))):
            return np.asarray(turn)
    return None


def turned(data: Array, turn: Array) -> Array:
    """Return a view of (C, W, H, D) voxels."""
    return np.moveaxis(np.asarray(orientations.apply_orientation(np.moveaxis(data, 0, -1), turn)), -1, 0)
