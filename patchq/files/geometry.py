"""How far apart two grids are, and the two places that a NIfTI file may give for its own."""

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
    """Those of the box that the voxels fill, in the world."""
    indices = np.array(list(itertools.product(*((-0.5, n - 0.5) for n in shape))))
    return np.asarray(indices @ affine[:3, :3].T + affine[:3, 3])


def drift(shape: Sequence[int], one: Array, other: Array) -> float:
    """The furthest that two affines put a voxel apart, in mm."""
    return float(np.linalg.norm(corners(shape, one) - corners(shape, other), axis=1).max())


def agree(shape: Sequence[int], one: Array, other: Array) -> bool:
    """Whether two affines differ by no more than rounding."""
    return bool(drift(shape, one, other) <= _ROUNDING * np.linalg.norm(one[:3, :3], axis=0).min())


def channels_apart(shape: Sequence[int], first: tuple[Path, Array], other: tuple[Path, Array]) -> list[str]:
    """A warning if two files of one image, each with its affine, lie in different spaces."""
    if agree(shape, first[1], other[1]):
        return []
    return [
        f"{other[0]} and {first[0]} are channels of one image, and lie up to {drift(shape, first[1], other[1]):.3g} mm "
        "apart. They are stacked voxel by voxel all the same. Compare them in a viewer: if they match there, resample "
        "the one onto the other's grid, and if they match only as arrays, save both with one affine."
    ]


def conflicting_forms(path: Path, shape: Sequence[int]) -> list[Array]:
    """A NIfTI file's qform and sform if it has both and they disagree, or else nothing."""
    with contextlib.suppress(OSError, ValueError):
        if extension(path) in (".nii", ".hdr") and (header := nifti_header(path)) is not None:
            forms = [header.get_qform(), header.get_sform()] if header["qform_code"] and header["sform_code"] else []
            return [] if not forms or agree(shape, *forms) else forms
    return []
