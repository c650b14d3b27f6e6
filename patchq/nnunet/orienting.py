"""Turn a scan's axes to those of another orientation. Voxels are only flipped and reordered, never interpolated.

A *turn* has a row for each axis of the scan: its new place, and -1 if it is flipped or else 1.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from nibabel import orientations
from scipy.optimize import linear_sum_assignment

from patchq.core.records import ImageMetadata
from patchq.core.visit_log import VisitLog
from patchq.core.voxels import Array
from patchq.data.files.geometry import agree
from patchq.data.files.members import PICTURES, extension
from patchq.data.files.stores.arrays import is_array_file
from patchq.data.subjects import Subject, access
from patchq.data.subjects.convert import files_of
from patchq.data.subjects.reader_hook import checked_reads
from patchq.nnunet.resizing import coarse_axis

NO_TURN = np.array([[0, 1], [1, 1], [2, 1]])

_NEAR, _SLANTED = 0.5, 0.25  # The cosines of 60° and of about 75°.


def orientation_of(image: ImageMetadata) -> str | None:
    """Return a code such as "RAS". A picture or a bare array does not say where the patient's left is."""
    if any(extension(file) in PICTURES or is_array_file(file) for file in files_of(image)):
        return None
    return "".join(orientations.aff2axcodes(image.affine))


def turn_towards(orientation: str, thick: int | None, affine: Array, shape: Sequence[int]) -> Array:
    """Return the turn that brings a scan nearest to an orientation, whose slices may lie along a `thick` axis."""
    wanted, spacing = orientations.axcodes2ornt(orientation).astype(int), np.linalg.norm(affine[:3, :3], axis=0)
    cosines = (affine[wanted[:, 0], :3] * wanted[:, 1:] / spacing).T
    # Scans at about 45° have different codes by chance, and a quarter turn would only move them apart.
    if (cosines.diagonal() > _NEAR).all() or np.array_equal(orientations.io_orientation(affine), wanted):
        return NO_TURN
    scores, own = np.abs(cosines), coarse_axis(spacing.tolist(), spacing.tolist())
    if 1 in shape:  # A lone slice stays in its plane.
        scores[shape.index(1), shape.index(1)] += 3
    elif own is not None and thick is not None and scores[own, thick] > _SLANTED:  # So do oblique slices.
        scores[own, thick] += 3
    axes, places = linear_sum_assignment(scores, maximize=True)
    return np.column_stack([places, np.where(cosines[axes, places] < 0, -1, 1)])


def turned(data: Array, turn: Array) -> Array:
    """Return a view of (C, W, H, D) voxels."""
    return np.moveaxis(np.asarray(orientations.apply_orientation(np.moveaxis(data, 0, -1), turn)), -1, 0)


def aligned(subject: Subject) -> Subject:
    """Load a subject. An image that has the grid of `image`, with its axes stored in another way, gets those axes."""
    images = access.images_of(subject := access.shallow_copy(subject))
    with checked_reads(VisitLog()):  # So that a direct call reads the files as a queue does.
        access.load(subject)
    for image in images.values() if "image" in images else ():
        scan = images["image"]
        if (data := _on_grid(access.voxels(image), image.affine, scan.spatial_shape, scan.affine)) is not None:
            image.set_data(data)
            image.affine = scan.affine.copy()
    return subject


def _on_grid(data: torch.Tensor, own: Array, shape: Sequence[int], affine: Array) -> torch.Tensor | None:
    """Return the voxels with the axes of another grid, or None if they have them already or lie elsewhere."""
    if data.shape[1:] == tuple(shape) and agree(shape, affine, own):
        return None
    turn = orientations.io_orientation(np.linalg.solve(affine, own))
    result = data.flip([1 + axis for axis in range(3) if turn[axis, 1] < 0]).permute(0, *1 + turn[:, 0].argsort())
    fits = agree(shape, affine, own @ orientations.inv_ornt_aff(turn, data.shape[1:]))
    return result if fits and result.shape[1:] == tuple(shape) else None
