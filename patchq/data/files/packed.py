"""Read an ordinary compressed NRRD or MetaImage file as ITK would, in half the time."""

from __future__ import annotations

import math
import re
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from patchq.core.voxels import Array
from patchq.data.files.gzipped import MAGIC, filled, unpacked, unpacked_zlib
from patchq.data.files.headers import itk_dtype, itk_header
from patchq.data.files.members import extension, members, text_header

_PACKED = re.compile(rb"(?im)^(encoding: *gz(ip)?|CompressedData *= *True) *\r?$")
_UNUSUAL = re.compile(
    rb"(?im)^\s*((line|byte) ?skip|HeaderSize|endian:\s*[^l\s]|\w*ByteOrderMSB\s*=\s*[^F\s]|BinaryData\s*=\s*[^T\s])"
)


def read_packed(path: Path) -> tuple[Array, sitk.ImageFileReader] | None:
    """Return the (1, W, H, D) voxels in the file's memory order, and ITK's header. Return None to let ITK read it."""
    if extension(path) not in (".nrrd", ".mha") or not path.is_file() or members(path)[1:]:
        return None
    if not _PACKED.search(header := text_header(path)) or _UNUSUAL.search(header) or not (facts := itk_header(path)):
        return None
    is_volume = facts.GetDimension() == 3 and facts.GetNumberOfComponents() == 1 and min(facts.GetSpacing()) > 0
    stated = re.search(rb"CompressedDataSize *= *(\d+)", header)
    if not is_volume or (stated and int(stated[1]) != path.stat().st_size - len(header)):
        return None
    with open(path, "rb") as file:
        is_gzipped = file.read(len(header) + len(MAGIC)).endswith(MAGIC)
    if (dtype := itk_dtype(facts)).kind not in "iuf" or not (is_gzipped or extension(path) == ".mha"):
        return None
    size = math.prod(facts.GetSize()) * dtype.itemsize
    raw = filled((unpacked if is_gzipped else unpacked_zlib)(path, len(header)), size + 1)
    if len(raw) != size:  # The header means another type than ITK gives, or the file is cut.
        return None
    return raw.view(np.dtype(dtype).newbyteorder("<")).reshape(facts.GetSize(), order="F")[None], facts
