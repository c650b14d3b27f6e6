"""Work out from a subject's history which grid an image had after each of TorchIO's steps. No voxel is needed.

The history is also in a cache entry, and it has the steps that ran inside users' own code.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import SimpleITK as sitk
import torchio as tio
from nibabel import orientations
from torchio.data import io

from patchq.core.grids import Grid
from patchq.prediction.grids.original import grid_of
from patchq.transforms.steps import applies_to


class Move(NamedTuple):
    """One step that has changed an image's grid."""

    grid: Grid
    """The grid after the step."""
    rounding: float = 0
    """The most voxels that the step may lose at one side of the image without having cropped it."""
    replaces_affine: bool = False
    """Whether the step gave the same voxels another place in the world."""


def moves_of(history: list[Any], names: Collection[str], grid: Grid, original: Callable[[str], Grid]) -> list[Move]:
    """Return the moves of an image that began on `grid`. `original` returns the first grid of any other image."""
    moves: list[Move] = []
    for number, (kind, arguments) in enumerate(history):

        def present(name: str, before: list[Any] = history[:number]) -> Grid:
            return [Move(first := original(name)), *moves_of(before, [name], first, original)][-1].grid

        if any(applies_to(arguments, name) for name in names) and (move := _move(kind, arguments, grid, present)):
            moves.append(move)
            grid = move.grid
    return moves


def _move(kind: str, arguments: Mapping[str, Any], grid: Grid, present: Callable[[str], Grid]) -> Move | None:
    if kind == "Crop":
        return Move(_padded(grid, -np.array(tio.Crop(arguments["cropping"]).bounds_parameters)))
    if kind == "Pad":
        return Move(_padded(grid, np.array(tio.Pad(arguments["padding"]).bounds_parameters)))
    if kind in ("ToCanonical", "ToOrientation"):
        return Move(_oriented(grid, arguments.get("orientation", "RAS")))
    if kind == "Transpose":
        return Move(_oriented(grid, orientations.aff2axcodes(grid.affine)[::-1]))
    if kind == "CopyAffine":
        return Move(Grid(grid.shape, present(arguments["target"]).affine), replaces_affine=True)
    if kind != "Resample":
        return None
    target = arguments["target"]
    if isinstance(target, str | Path) and Path(target).is_file():
        target = tio.ScalarImage(target)
    if isinstance(target, tio.Image):
        return Move(grid_of(tio.Subject(image=target), "image"), 0.5)
    if isinstance(target, str | Path):
        try:
            return Move(present(str(target)), 0.5)
        except KeyError:  # The transform has made that image, so its grid is unknown.
            return None
    if isinstance(target, tuple) and len(target) == 2:
        return Move(Grid(tuple(target[0]), target[1]), 0.5)
    return Move(_respaced(grid, np.broadcast_to(np.ravel(target), 3).astype(float).tolist()), math.inf)


def _padded(grid: Grid, bounds: Any) -> Grid:
    affine = grid.affine.copy()
    affine[:3, 3] -= affine[:3, :3] @ bounds[::2]
    return Grid(tuple((grid.shape + bounds[::2] + bounds[1::2]).tolist()), affine)


def _oriented(grid: Grid, codes: Any) -> Grid:
    turn = orientations.ornt_transform(orientations.io_orientation(grid.affine), orientations.axcodes2ornt(codes))
    shape = np.take(grid.shape, np.argsort(turn[:, 0]))
    return Grid(tuple(shape.tolist()), grid.affine @ orientations.inv_ornt_aff(turn, grid.shape))


def _respaced(grid: Grid, spacing: list[float]) -> Grid:
    """Return the grid that `Resample` makes. Releases round differently, so TorchIO is asked, one line at a time."""
    voxel = io.nib_to_sitk(np.zeros((1, 1, 1, 1), np.uint8), grid.affine, force_3d=True)
    shape, first = [], []
    for length, old, new in zip(grid.shape, voxel.GetSpacing(), spacing, strict=True):
        line = sitk.Image([int(length), 1, 1], sitk.sitkUInt8)
        line.SetSpacing([old, 1, 1])
        line = tio.Resample.get_reference_image(line, (new, 1, 1))
        shape.append(line.GetSize()[0])
        first.append(line.GetOrigin()[0] / old)
    voxel.SetSpacing(spacing)
    affine = io.get_ras_affine_from_sitk(voxel)
    affine[:, 3] = grid.affine @ [*first, 1]
    return Grid((shape[0], shape[1], shape[2]), affine)
