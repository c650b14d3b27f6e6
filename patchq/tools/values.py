"""Find voxels that cannot be right: NaNs, and labels that are not whole numbers."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import nibabel
import numpy as np
import torch

from patchq.files.array_reader import pieces_of
from patchq.files.headers import nifti_header
from patchq.files.members import extension
from patchq.refusals import Finding
from patchq.voxels import Array, Voxels, values_of

_MOST_VALUES = 1 << 16
_NEARLY_WHOLE = 0.25  # Stored in 8 bits, each of 128 classes is within this of its number.


def bad_values(name: str, voxels: Voxels, is_label: bool, files: list[Path]) -> Iterator[Finding]:
    count, example, values = 0, None, np.zeros(0)
    for data in pieces_of(voxels) if voxels.dtype.is_floating_point else ():
        finite = data.isfinite()
        count += data.numel() - int(finite.sum())
        if is_label and example is None and (fractional := finite & (data != torch.round(data))).any():
            example = float(data[fractional][0])
        if example is not None and len(values) <= _MOST_VALUES:
            values = np.union1d(values, values_of(data[finite]))
    if count:
        yield Finding(
            "NaN", f"{name!r} has {count:,} NaN or infinite voxels. Replace them, for example with torch.nan_to_num."
        )
    if example is not None:
        facts = f"The label {name!r} has fractional values, such as {example:.7g}."
        yield Finding("fractional label", f"{facts} {_why_fractional(name, values, files)}")


def hidden_nans(files: Iterable[str]) -> Iterator[Finding]:
    """Find NaNs in NIfTI files with nibabel. ITK turns them into 0, so they cannot be seen after loading."""
    for file in dict.fromkeys(files):
        count = 0
        if extension(Path(file)) in (".nii", ".hdr", ".img"):
            with contextlib.suppress(Exception):  # TorchIO has read it, so nibabel's objections do not matter.
                if (image := nibabel.load(file)).get_data_dtype().kind == "f":
                    count = int(np.count_nonzero(~np.isfinite(np.asarray(image.dataobj))))
        if count:
            yield Finding(
                "NaN", f"{file} has {count:,} NaN or infinite voxels, which TorchIO reads as 0. Replace them."
            )


def _why_fractional(name: str, values: Array, files: list[Path]) -> str:
    """Return the likely cause of fractional labels, and the fix. Rounding is advised only if it merges no classes."""
    whole = values.round()
    can_round = len(np.unique(whole)) == len(values) and float(np.abs(values - whole).max()) < _NEARLY_WHOLE
    scaled = next(filter(_is_scaled, files), None)
    if can_round:
        cause = "They are whole numbers with rounding errors" if scaled is None else f"{scaled} was scaled on saving"
        return (
            f"{cause}, and a cast to integers would change classes. "
            f"Put tio.Lambda(torch.round, include=[{name!r}]) first in the transform."
        )
    if scaled is not None and len(values) <= 128:
        return (
            f"The header of {scaled} scales its integers, and rounding would merge classes. If those integers are "
            "the classes, save nibabel's dataobj.get_unscaled() as the label."
        )
    return "It was interpolated or rescaled. Make it again from the original, with nearest-neighbour interpolation."


def _is_scaled(file: Path) -> bool:
    if extension(file) not in (".nii", ".hdr") or (header := nifti_header(file)) is None:
        return False
    slope, intercept = float(header["scl_slope"]), float(header["scl_inter"])
    return math.isfinite(slope) and slope != 0 and (slope != 1 or abs(intercept) > 0)
