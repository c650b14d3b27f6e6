"""Turn a scan's axes to those of another orientation. Voxels are only flipped and reordered, never interpolated."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from nibabel import orientations
from scipy.optimize import linear_sum_assignment

from patchq.core.grids import Grid, is_same_grid, turn_onto, turned
from patchq.core.records import ImageMetadata
from patchq.core.visit_log import VisitLog
from patchq.core.voxels import Array, bits_of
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


def aligned(subject: Subject) -> Subject:
    """Load a subject. An image that has the grid of `image`, with its axes stored in another way, gets those axes."""
    images = access.images_of(subject := access.shallow_copy(subject))
    with checked_reads(VisitLog()):  # So that a direct call reads the files as a queue does.
        access.load(subject)
    for image in images.values() if "image" in images else ():
        grid, own = (Grid(one.spatial_shape, one.affine) for one in (images["image"], image))
        if not is_same_grid(grid, own) and (turn := turn_onto(grid, own)) is not None:
            data = access.voxels(image)
            image.set_data(torch.from_numpy(turned(bits_of(data), turn).copy()).view(data.dtype))
            image.affine = grid.affine.copy()
    return subject
