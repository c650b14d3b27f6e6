"""Measure how far apart two grids are, and compare the qform and the sform of a NIfTI file."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from patchq.files.headers import nifti_header
from patchq.files.members import extension
from patchq.voxels import Array

_ROUNDING = 0.1  # Voxels. A qform's quaternion, in float32, can move the far corner by hundredths.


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
    with contextlib.suppress(OSError, ValueError):
        if extension(path) in (".nii", ".hdr") and (header := nifti_header(path)) is not None:
            forms = [header.get_qform(), header.get_sform()] if header["qform_code"] and header["sform_code"] else []
            return [] if not forms or agree(shape, *forms) else forms
    return []
