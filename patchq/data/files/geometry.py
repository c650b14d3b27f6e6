"""Put an image's files on one grid, and compare the qform and the sform of a NIfTI file."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from patchq.core.errors import SubjectError
from patchq.core.grids import Grid, agree, drift, is_same_grid, turn_onto, turned
from patchq.core.pickles import held_in_pickles
from patchq.core.refusals import refuse
from patchq.core.voxels import Array, dimensions
from patchq.data.files.headers import nifti_header
from patchq.data.files.members import extension


@held_in_pickles
class Forms(NamedTuple):
    """The two matrices of a NIfTI header. A code of 0 says that the matrix is not set."""

    qform: Array
    qform_code: int
    sform: Array
    sform_code: int


def as_channel_of(first: tuple[Path, Sequence[int], Array], path: Path, data: Array, affine: Array) -> Array:
    """Return a file's (C, W, H, D) voxels on the grid of its image's first file, which is given with shape and affine.

    The file may store the same grid with its axes flipped or in another order. Any other grid is refused.
    """
    first_path, shape, first_affine = first
    if is_same_grid(grid := Grid(tuple(shape), first_affine), own := Grid(data.shape[1:], affine)):
        return data
    if (turn := turn_onto(grid, own)) is not None:
        return np.array(turned(data, turn), order="F")
    if data.shape[1:] != tuple(shape):
        raise SubjectError(
            f"{path} is {dimensions(data.shape[1:])} and {first_path} is {dimensions(shape)}, so they cannot be "
            "channels of one image. Resample one onto the other's grid, and save it."
        )
    refuse(
        "ambiguous",
        f"{path} and {first_path} are channels of one image, and lie up to {drift(shape, first_affine, affine):.3g} mm "
        "apart. Compare them in a viewer: if they match there, resample one onto the other's grid, and if they match "
        "only as arrays, save both with one affine.",
    )
    return data


def conflicting_forms(path: Path, shape: Sequence[int]) -> list[Array]:
    """Return a NIfTI file's qform and sform if it has both and they disagree. Otherwise return an empty list."""
    forms = _forms_in(path)
    if forms is None or not (forms.qform_code and forms.sform_code) or agree(shape, forms.qform, forms.sform):
        return []
    return [forms.qform, forms.sform]


def forms_to_keep(shape: Sequence[int], affine: Array, files: Sequence[Path]) -> Forms | None:
    """Return the forms of an image from these `files`, or None if its affine without shear says all that they do."""
    for file in files[:1]:
        if any(agree(shape, form, affine) for form in conflicting_forms(file, shape)):
            return _forms_in(file)
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    left, _, right = np.linalg.svd(affine[:3, :3] / spacing)
    straight = affine.copy()
    straight[:3, :3] = left @ right * spacing
    return None if agree(shape, affine, straight) else Forms(straight, 0, affine, 2)


def _forms_in(path: Path) -> Forms | None:
    with contextlib.suppress(OSError, ValueError):
        if extension(path) in (".nii", ".hdr") and (header := nifti_header(path)) is not None:
            return Forms(header.get_qform(), int(header["qform_code"]), header.get_sform(), int(header["sform_code"]))
    return None
