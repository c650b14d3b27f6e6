"""A run of spatial steps as one map from a patch's voxels back to its volume's.

The matrices and control points are read from the ITK transforms that TorchIO builds, so its conventions
(LPS, the order of rotations, the grid's extent) hold by construction.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk
import torchio as tio
from torchio.data.io import get_sitk_metadata_from_ras_affine

from patchq.adapter.augment.draw import flip_axes
from patchq.adapter.subjects import voxels
from patchq.sampling.centres import Array, Triple
from patchq.transforms import kernel

_RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])


class Bend(NamedTuple):
    to_grid: Array
    control: Array


class Mapping:
    """Matrices with a bend between each two, applied from first to last."""

    def __init__(self, steps: Sequence[tio.Transform], image: tio.Image) -> None:
        self.size: Triple = tuple(voxels(image).shape[1:])
        self.matrices: list[Array] = [np.eye(4)]
        self.bends: list[Bend] = []
        to_world = _RAS_TO_LPS @ image["affine"]
        for step in reversed(steps):
            if type(step) is tio.ElasticDeformation:
                self.bends.append(_bend(step, image, to_world))
                self.matrices.append(np.eye(4))
            elif type(step) is tio.Affine:
                moved = _matrix(step.get_affine_transform(image))
                self.matrices[-1] = np.linalg.solve(to_world, moved @ to_world) @ self.matrices[-1]
            else:
                self.matrices[-1] = _flip(flip_axes(step, image), self.size) @ self.matrices[-1]

    def flips(self) -> list[int] | None:
        """The axes that it flips, if that is all that it does."""
        axes = [axis for axis in range(3) if self.matrices[0][axis, axis] < 0]
        plain = not self.bends and np.abs(self.matrices[0] - _flip(axes, self.size)).max() < 1e-9
        return axes if plain else None

    def shift(self, start: Sequence[int]) -> None:
        """Go on from the patch's coordinates to the volume's."""
        self.matrices[-1][:3, 3] += start

    def trace(self, first_row: int, x: Array, y: Array, z: Array) -> None:
        """Fill in the source coordinates of whole rows of the patch."""
        kernel.lay_out(self.matrices[0], first_row, self.size[1], self.size[2], x, y, z)
        for bend, matrix in zip(self.bends, self.matrices[1:], strict=True):
            kernel.deform(*bend, x, y, z)
            kernel.move(matrix, x, y, z)


def _flip(axes: Sequence[int], size: Triple) -> Array:
    matrix = np.eye(4)
    for axis in axes:
        matrix[axis, axis], matrix[axis, 3] = -1, size[axis] - 1
    return matrix


def _matrix(transform: sitk.Transform) -> Array:
    origin, *units = (np.array(transform.TransformPoint(point)) for point in np.eye(4, 3, -1).tolist())
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = np.transpose(units - origin), origin
    return matrix


def _bend(step: tio.ElasticDeformation, image: tio.Image, to_world: Array) -> Bend:
    frame = sitk.Image(list(voxels(image).shape[1:]), sitk.sitkUInt8)
    origin, spacing, direction = get_sitk_metadata_from_ras_affine(image["affine"])
    frame.SetOrigin(origin)
    frame.SetSpacing(spacing)
    frame.SetDirection(direction)
    spline = step.get_bspline_transform(frame)
    step.parse_free_form_transform(spline, step.max_displacement)
    components = spline.GetCoefficientImages()
    grid = np.eye(4)
    grid[:3, :3] = np.reshape(components[0].GetDirection(), (3, 3)) * components[0].GetSpacing()
    grid[:3, 3] = components[0].GetOrigin()
    to_grid = np.linalg.solve(grid, to_world)[:3]
    control = np.stack([sitk.GetArrayFromImage(component).T for component in components], axis=-1)
    control = control @ np.linalg.inv(to_world[:3, :3]).T
    # ITK orders the grid's axes by the world's. The kernel is fastest when the last one follows the rows.
    order = np.argsort(np.abs(to_grid[:, 2]), kind="stable")
    return Bend(np.ascontiguousarray(to_grid[order]), np.ascontiguousarray(control.transpose(*order, 3)))
