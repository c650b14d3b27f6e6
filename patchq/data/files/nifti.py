"""Read an ordinary NIfTI file's voxels as ITK would, in half the time."""

from __future__ import annotations

import functools
import math
from pathlib import Path

import nibabel
import numpy as np
import SimpleITK as sitk

from patchq.core.errors import SubjectError
from patchq.core.voxels import Array
from patchq.data.files.gzipped import is_gzip, unpacked
from patchq.data.files.headers import channels_in, itk_dtype, itk_header, nifti_header
from patchq.data.files.members import NIFTI, Stamp, extension, members, stamps

_HEADER = 352
_FIRST_VECTOR_INTENT = 1004
_MOST_REMEMBERED = 512

_read_by_itk: dict[bytes, sitk.ImageFileReader] = {}


def read_nifti(path: Path) -> tuple[Array, sitk.ImageFileReader] | None:
    """Return the (C, W, H, D) voxels in the file's memory order, and ITK's header, which has the geometry.

    Return None to let ITK read the file. That is done for other formats, vectors, colours, NaNs and unusual headers.
    """
    if extension(path) != ".nii" or not path.is_file() or (header := nifti_header(path)) is None:
        return None
    if header["magic"] != b"n+1" or not _HEADER <= (offset := float(header["vox_offset"])) < math.inf:
        return None
    if header["intent_code"] >= _FIRST_VECTOR_INTENT or (facts := _as_itk_reads(path, header.binaryblock)) is None:
        return None
    if not (facts.GetNumberOfComponents() == 1 and 2 <= facts.GetDimension() <= 4 and min(facts.GetSpacing()) > 0):
        return None
    size, stored = facts.GetSize(), header.get_data_dtype()
    slope, intercept = _scaling(header)
    is_scaled = (slope, intercept) != (1, 0)
    if stored.kind not in "iuf" or itk_dtype(facts) != (np.float32 if is_scaled else stored.newbyteorder("=")):
        return None
    if is_scaled and not (stored.kind != "f" and 1e-9 < abs(slope) < 1e9 and abs(intercept) < 1e18):
        return None
    if int(offset) % stored.itemsize:
        return None
    end = int(offset) + math.prod(size) * stored.itemsize
    flat = _bytes_of(path, end)[int(offset) :].view(stored).astype(stored.newbyteorder("="), copy=False)
    if flat.size < math.prod(size) or (stored.kind == "f" and not math.isfinite(float(flat.max()) - float(flat.min()))):
        return None
    if is_scaled:
        flat = _scaled(flat, slope, intercept)
    return np.moveaxis(flat.reshape((*size, 1, 1)[:4], order="F"), 3, 0), facts


def _as_itk_reads(path: Path, header: bytes) -> sitk.ImageFileReader | None:
    """ITK takes a millisecond to read a header, and the same bytes give the same result in any file."""
    if (facts := _read_by_itk.get(header)) is None and (facts := itk_header(path, "NiftiImageIO")) is not None:
        if len(_read_by_itk) >= _MOST_REMEMBERED:
            _read_by_itk.clear()
        _read_by_itk[header] = facts
    return facts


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
    slope, intercept = (float(np.nan_to_num(header[field])) for field in ("scl_slope", "scl_inter"))
    return (slope, intercept) if slope or intercept else (1, 0)


def _bytes_of(path: Path, count: int) -> Array:
    """Return at most the first `count` bytes. A gzip stream is still read to its end, where its checksum is."""
    if not is_gzip(path):
        return np.fromfile(path, np.uint8, count)
    raw, filled = np.empty(count, np.uint8), 0
    for piece in unpacked(path):
        wanted = piece[: count - filled]
        raw.data[filled : filled + len(wanted)] = wanted
        filled += len(wanted)
    return raw[:filled]


def _scaled(flat: Array, slope: float, intercept: float) -> Array:
    """Scale the voxels as ITK does: convert them to float32, and multiply in float64."""
    floats = flat.astype(np.float32)
    for part in np.array_split(floats, 1 + len(floats) // 32768):
        part[:] = part.astype(np.float64) * slope + intercept
    return floats
