"""Measure how far apart two grids are, and compare the qform and the sform of a NIfTI file."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from patchq.files.headers import nifti_header
from patchq.files.members import extension
from patchq.voxels import Array

_ROUNDING = 0.1  # Voxels. A qform's quaternion, in float32, can move the far corner by hundredths.


class Forms(NamedTuple):
    """The two matrices of a NIfTI header. A code of 0 says that the matrix is not set."""

    qform: Array
    qform_code: int
    sform: Array
    sform_code: int


def corners(shape: Sequence[int], affine: Array) -> Array:
    """Return the world coordinates of the corners of the box that the voxels fill."""
    indices = np.array(list(itertools.product(*((-0.5, n - 0.5) for n in shape))))
    return np.asarray(indices @ affine[:3, :3].T + affine[:3, 3])


def drift(shape: Sequence[int], one: Array, other: Array) -> float:
    """Return the largest distance, in mm, between the positions that two affines give one voxel."""
    return float(np.linalg.norm(corners(shape, one) - corners(shape, other), axis=1).max())


def agree(shape: Sequence[int], one: Array, other: Array) -> bool:
    """Tell whether two affines differ by no more than rounding."""
    return bool(drift(shape, one, other) <= _ROUNDING * np.linalg.norm(one[:3, :3], axis=0).min())


def channels_apart(shape: Sequence[int], first: tuple[Path, Array], other: tuple[Path, Array]) -> list[str]:
    """Return a warning if two files of one image lie in different spaces. Each is given with its affine."""
    if agree(shape, first[1], other[1]):
        return []
    return [
        f"{other[0]} and {first[0]} are channels of one image, and lie up to {drift(shape, first[1], other[1]):.3g} mm "
        "apart. They are stacked voxel by voxel anyway. Compare them in a viewer: if they match there, resample "
        "one onto the other's grid, and if they match only as arrays, save both with one affine."
    ]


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
