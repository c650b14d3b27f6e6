"""Work out a file's size from its header. For these formats, ITK does not notice that a file is too short."""

from __future__ import annotations

import contextlib
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import nibabel
import numpy as np
import SimpleITK as sitk
from nibabel.freesurfer.mghformat import MGHHeader
from nibabel.wrapstruct import WrapStructError

from patchq.core.errors import SubjectError
from patchq.core.voxels import Array
from patchq.data.files.gzipped import DEFLATE_AT_BEST, first_bytes
from patchq.data.files.members import extension, members, name_for_itk, text_header
from patchq.data.files.pictures.reading import picture_in
from patchq.data.files.remote.downloads import on_disk

_SIZED_BY_ITK = (".nrrd", ".nhdr", ".mha", ".mhd", ".gipl", ".mrc", ".rec", ".vtk", ".mnc", ".pic")


class ExpectedSizes(NamedTuple):
    """The sizes that a header implies."""

    voxel_bytes: int
    file_bytes: int
    """The smallest size that the data files can have, after unpacking a file that is gzipped as a whole."""
    numbers_as_text: int = 0
    """How many numbers the file must have, if it stores them as text."""
    start: int = 0
    """Where those numbers begin."""


def expected_sizes(path: Path) -> ExpectedSizes | None:
    """Read the sizes from the header in `path`. Return None for a format that is not known here."""
    kind = extension(path)
    if kind in (".nii", ".hdr"):
        return _nifti(path, attached=kind == ".nii")
    if kind in (".mgz", ".mgh"):
        return _mgh(path)
    if (picture := picture_in(path)) is not None:
        return ExpectedSizes(picture.voxel_bytes, 0)
    if kind not in _SIZED_BY_ITK or (reader := itk_header(path)) is None:
        return None
    is_complex = "complex" in sitk.GetPixelIDValueAsString(reader.GetPixelID())
    values = math.prod(reader.GetSize()) * (1 if is_complex else reader.GetNumberOfComponents())
    size = values * itk_dtype(reader).itemsize
    if kind in (".mnc", ".pic"):  # Their readers notice a cut.
        return ExpectedSizes(size, 0)
    if kind == ".gipl":
        return ExpectedSizes(size, 256 + size)
    if kind in (".mrc", ".rec"):
        extra = first_bytes(path, 96)[92:]  # The extended header's length, in either byte order.
        return ExpectedSizes(size, 1024 + min(int.from_bytes(extra, "little"), int.from_bytes(extra, "big")) + size)
    if kind == ".vtk":
        last = rb"(?is)\n(BINARY|ASCII)\b.*?\n(?:(?:COLOR_)?SCALARS|VECTORS|TENSORS)[^\n]*\n(?:LOOKUP_TABLE[^\n]*\n)?"
        if (end := re.search(last, first_bytes(path, 2048))) is None:
            return ExpectedSizes(size, 0)
        start, is_text = end.end(), end[1].upper() == b"ASCII"
    else:
        header = text_header(path).lower()
        start = 0 if members(path)[1:] else len(header)
        if re.search(rb"encoding: *bz", header):
            return ExpectedSizes(size, 0)
        if re.search(rb"encoding: *hex", header):
            return ExpectedSizes(size, start + 2 * size)
        is_text = bool(re.search(rb"encoding: *(te?xt|ascii)|binarydata *= *false", header))
        if re.search(rb"encoding: *gz|compresseddata *= *true", header) or (not start and b".gz" in header):
            return ExpectedSizes(size, size // DEFLATE_AT_BEST)
    return ExpectedSizes(size, start + 2 * values - 1, values, start) if is_text else ExpectedSizes(size, start + size)


def nifti_header(path: Path) -> nibabel.Nifti1Header | None:
    """Return a NIfTI or Analyze header without nibabel's repairs, or None if the file has neither."""
    with on_disk(path) as file:
        head = first_bytes(file, nibabel.Nifti2Header.sizeof_hdr)
    for kind in (nibabel.Nifti1Header, nibabel.Nifti2Header):
        for order in "<>" if len(head) >= kind.sizeof_hdr else "":
            header = kind(head[: kind.sizeof_hdr], order, check=False)
            if header["sizeof_hdr"] == kind.sizeof_hdr and int(header["datatype"]) in nibabel.nifti1.data_type_codes:
                return header
    return None


def itk_dtype(facts: sitk.ImageFileReader) -> np.dtype[Any]:
    """Return the dtype that ITK would give the voxels, or their components."""
    return np.asarray(sitk.GetArrayFromImage(sitk.Image([1, 1], facts.GetPixelID()))).dtype


def _nifti(path: Path, attached: bool) -> ExpectedSizes | None:
    if (header := nifti_header(path)) is None:
        return None
    rank, *shape = header["dim"].tolist()
    size = math.prod(max(1, n) for n in shape[:rank]) * header.get_data_dtype().itemsize
    start = int(offset) if math.isfinite(offset := header["vox_offset"].item()) else 0
    return ExpectedSizes(size, max(start, 348 if attached else 0) + size)


def _mgh(path: Path) -> ExpectedSizes | None:
    try:
        header = MGHHeader(first_bytes(path, 90), check=False)
        size = math.prod(header["dims"].tolist()) * header.get_data_bytespervox()
    except (KeyError, WrapStructError):
        return None
    return ExpectedSizes(size, header.get_data_offset() + size) if header["version"] == 1 else None


def channels_in(path: Path) -> int:
    """Return the number of values in each voxel, or 1 if the header does not tell."""
    with contextlib.suppress(SubjectError), on_disk(path) as file:  # Reading the file reports an error.
        if (picture := picture_in(file)) is not None:
            return picture.channels
    return 1 if (reader := itk_header(path)) is None else int(reader.GetNumberOfComponents())


def on_one_grid(one: Path, other: Path) -> bool:
    """Compare two files' grids by their headers, as strictly as TorchIO's samplers. Return True if ITK cannot tell."""
    headers = itk_header(one), itk_header(other)
    grids = [[*h.GetSize()[:3], *h.GetOrigin()[:3], *_axes(h).ravel()] for h in headers if h is not None]
    return len(grids) < 2 or (len(grids[0]) == len(grids[1]) and np.allclose(grids[0], grids[1], 1e-6, 1e-6))


def _axes(header: sitk.ImageFileReader) -> Array:
    return np.asarray(np.reshape(header.GetDirection(), (header.GetDimension(), -1)) * header.GetSpacing())[:3, :3]


def itk_header(path: Path, image_io: str = "") -> sitk.ImageFileReader | None:
    """Return ITK's reading of a file's header, or None if ITK cannot read it."""
    reader = sitk.ImageFileReader()
    reader.SetImageIO(image_io)
    try:
        with name_for_itk(path) as name:
            reader.SetFileName(str(name))
            reader.ReadImageInformation()
    except (RuntimeError, FileNotFoundError):
        return None
    return reader
