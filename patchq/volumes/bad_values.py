"""Find and mend voxels that cannot be right: NaNs, and labels that are not whole numbers."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import nibabel
import numpy as np
import torch

from patchq.core.refusals import Finding
from patchq.core.voxels import Array, Voxels, values_of
from patchq.data.files.headers import nifti_header
from patchq.data.files.members import NIFTI, extension, members
from patchq.data.files.nifti import read_nifti
from patchq.data.files.remote.downloads import on_disk
from patchq.data.files.stores.array_reader import pieces_of

SERVED_AS_ZERO = "A NaN is served as 0. Replace them, if that is not right."

_MOST_VALUES = 1 << 16
_SCALING_ERROR = 0.25  # Stored in 8 bits, each of 128 classes is within this of its number.
_ROUNDING_ERROR = 1e-3


def count_not_finite(data: torch.Tensor) -> int:
    if not data.is_floating_point():
        return 0
    with np.errstate(all="ignore"):  # A sum is finite only if every value is, and needs no array of its own.
        if data.dtype in (torch.float32, torch.float64) and math.isfinite(values_of(data).sum()):
            return 0
    return data.numel() - int(data.isfinite().sum())


def is_finite_at_its_centre(data: torch.Tensor) -> bool:
    return not data.is_floating_point() or math.isfinite(data[tuple(size // 2 for size in data.shape)].item())


def not_finite(name: str, count: int, fix: str) -> Finding:
    return Finding("NaN", f"{name!r} has {count:,} NaN or infinite voxels. {fix}")


def hidden_nans(files: Iterable[Path]) -> Iterator[Finding]:
    """Find NaNs in NIfTI files with nibabel. ITK turns them into 0, so they cannot be seen after loading."""
    for file in dict.fromkeys(files):
        count = 0
        if extension(file) in NIFTI:
            with contextlib.suppress(Exception), on_disk(file) as copy:  # TorchIO has read it, whatever nibabel says.
                # Our own reader is faster, and declines any file that has a NaN.
                has_floats = (header := nifti_header(members(copy)[0])) is None or header.get_data_dtype().kind == "f"
                if (
                    has_floats
                    and read_nifti(copy) is None
                    and (image := nibabel.load(copy)).get_data_dtype().kind == "f"
                ):
                    count = int(np.count_nonzero(~np.isfinite(np.asarray(image.dataobj))))
        if count:
            yield Finding("NaN", f"{file} has {count:,} NaN or infinite voxels, which are read as 0. Replace them.")


def values_if_fractional(label: Voxels) -> Array | None:
    """Return a label's distinct values, if any is not a whole number."""
    values = None
    for data in pieces_of(label) if label.dtype.is_floating_point else ():
        array = values_of(data)
        if values is None and not (np.rint(array) == array).all():
            values = np.zeros(0)
        if values is not None and len(values) <= _MOST_VALUES:
            values = np.union1d(values, array[np.isfinite(array)])
    return None if values is None or (np.rint(values) == values).all() else values


def are_whole_numbers(values: Array, files: list[Path]) -> bool:
    """Tell whether a label's fractional values are its classes, with the small errors of saving them."""
    error = float(np.abs(values - (whole := values.round())).max())
    keeps_classes_apart = len(np.unique(whole)) == len(values)
    return error < _ROUNDING_ERROR or (error < _SCALING_ERROR and keeps_classes_apart and any(map(_is_scaled, files)))


def fractional_label(name: str, label: Voxels, files: list[Path]) -> Iterator[Finding]:
    """Yield a finding if a label has fractions. Several channels from 0 to 1 are soft classes, and are sound."""
    if (values := values_if_fractional(label)) is None or (label.shape[0] > 1 and 0 <= values[0] <= values[-1] <= 1):
        return
    cause = "It was interpolated or rescaled. Make it again from the original, with nearest-neighbour interpolation."
    if (scaled := next(filter(_is_scaled, files), None)) is not None and len(values) <= 128:
        cause = (
            f"The header of {scaled} scales its integers, and rounding would merge classes. If those integers are "
            "the classes, save nibabel's dataobj.get_unscaled() as the label."
        )
    example = values[np.rint(values) != values][0]
    yield Finding("fractional label", f"The label {name!r} has fractional values, such as {example:.7g}. {cause}")


def _is_scaled(file: Path) -> bool:
    if extension(file) not in (".nii", ".hdr") or (header := nifti_header(file)) is None:
        return False
    slope, intercept = float(header["scl_slope"]), float(header["scl_inter"])
    return math.isfinite(slope) and slope != 0 and (slope != 1 or abs(intercept) > 0)
