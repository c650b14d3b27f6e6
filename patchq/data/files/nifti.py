"""Read an ordinary NIfTI file's voxels as ITK would, in half the time."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import nibabel
import numpy as np
from torchio.data.io import get_ras_affine_from_sitk

from patchq.core.errors import SubjectError
from patchq.core.voxels import Array
from patchq.data.files.gzipped import filled, first_bytes, is_gzip, unpacked
from patchq.data.files.headers import channels_in, itk_dtype, itk_header, nifti_header
from patchq.data.files.members import NIFTI, Stamp, extension, members, stamps

HEADER = 352
_FIRST_VECTOR_INTENT = 1004


class NiftiLayout(NamedTuple):
    """Where an ordinary file has its voxels, and what they mean."""

    size: tuple[int, ...]
    """The width, the height, the depth and the channels. The first changes fastest in the file."""
    offset: int
    stored: np.dtype[Any]
    scaling: tuple[float, float] | None
    affine: Array

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.size) * self.stored.itemsize

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.stored.newbyteorder("=") if self.scaling is None else np.dtype(np.float32)

    def values_of(self, stored: Array) -> Array:
        """Scale voxels as ITK does: convert them to float32, and multiply in float64."""
        if self.scaling is None:
            return stored.astype(self.dtype, copy=False)
        (slope, intercept), floats = self.scaling, stored.astype(np.float32, order="C")
        for part in np.array_split(floats.reshape(-1), 1 + floats.size // 32768):
            part[:] = part.astype(np.float64) * slope + intercept
        return floats


@dataclass(frozen=True)
class _Header:
    """The start of a file. The same bytes mean the same in any file."""

    content: bytes
    path: Path = field(compare=False)


def read_nifti(path: Path) -> tuple[Array, Array] | None:
    """Return the (C, W, H, D) voxels in the file's memory order, and the affine.

    Return None to let ITK read the file. That is done for other formats, vectors, colours, NaNs and unusual headers.
    """
    if extension(path) != ".nii" or not path.is_file():
        return None
    layout = layout_of(path, first_bytes(path, HEADER))
    if layout is None or len(raw := _bytes_of(path, layout.end)) < layout.end:
        return None
    flat = layout.values_of(raw[layout.offset :].view(layout.stored))
    if layout.stored.kind == "f" and not math.isfinite(float(flat.max()) - float(flat.min())):
        return None
    return np.moveaxis(flat.reshape(layout.size, order="F"), 3, 0), layout.affine.copy()


def layout_of(path: Path, header: bytes) -> NiftiLayout | None:
    """Return the layout that a file's first bytes describe, or None if it is unusual."""
    return _layout_of(_Header(header, path))


@functools.lru_cache(maxsize=1 << 14)  # ITK takes a millisecond to read a header.
def _layout_of(start: _Header) -> NiftiLayout | None:
    if (header := nifti_header(start.path)) is None or header["intent_code"] >= _FIRST_VECTOR_INTENT:
        return None
    if header["magic"] != b"n+1" or not HEADER <= (offset := float(header["vox_offset"])) < math.inf:
        return None
    if (facts := itk_header(start.path, "NiftiImageIO")) is None or first_bytes(start.path, HEADER) != start.content:
        return None
    if not (facts.GetNumberOfComponents() == 1 and 2 <= facts.GetDimension() <= 4 and min(facts.GetSpacing()) > 0):
        return None
    stored, (slope, intercept) = header.get_data_dtype(), _scaling(header)
    scaling = None if (slope, intercept) == (1, 0) else (slope, intercept)
    layout = NiftiLayout((*facts.GetSize(), 1, 1)[:4], int(offset), stored, scaling, get_ras_affine_from_sitk(facts))
    if stored.kind not in "iuf" or itk_dtype(facts) != layout.dtype or layout.offset % stored.itemsize:
        return None
    if scaling is not None and not (stored.kind != "f" and 1e-9 < abs(slope) < 1e9 and abs(intercept) < 1e18):
        return None
    return layout


def require_readable_scaling(path: Path) -> None:
    """Refuse a scaled file with several values in a voxel. ITK scales only some, and may write outside its memory."""
    if extension(path) in NIFTI and path.is_file() and _has_scaled_vectors(path, stamps(path)):
        raise SubjectError(
            f"{path} has several values in each voxel and a scl_slope or scl_inter, which TorchIO's reader gets wrong. "
            "Load it with nibabel, and save its values as floats with no scaling."
        )


@functools.lru_cache(maxsize=1 << 16)
def _has_scaled_vectors(path: Path, _version: tuple[Stamp, ...]) -> bool:
    header = nifti_header(members(path)[0])
    return header is not None and _scaling(header) != (1, 0) and channels_in(path) > 1


def _scaling(header: nibabel.Nifti1Header) -> tuple[float, float]:
    """Return the slope and the intercept. A header may leave either unset, as 0 or NaN."""
    slope, intercept = (float(np.nan_to_num(header[name])) for name in ("scl_slope", "scl_inter"))
    return (slope, intercept) if slope or intercept else (1, 0)


def _bytes_of(path: Path, count: int) -> Array:
    return filled(unpacked(path), count) if is_gzip(path) else np.fromfile(path, np.uint8, count)
