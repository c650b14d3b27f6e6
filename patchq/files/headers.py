"""How many bytes a file's header promises, for the formats that ITK reads on past the end of."""

from __future__ import annotations

import gzip
import math
import re
import struct
from io import BufferedIOBase
from pathlib import Path
from typing import NamedTuple

import SimpleITK as sitk

from patchq.files.members import extension, text_header

_DEFLATE_AT_BEST = 1032  # No deflate stream unpacks to more than this many times its size.
_MGH_WIDTHS = {0: 1, 1: 4, 3: 4, 4: 2}
_TIFF_TYPES = {3: "H", 4: "I", 16: "Q"}


class Promise(NamedTuple):
    """The sizes that a header implies."""

    voxel_bytes: int
    file_bytes: int
    """The least that the data files can hold, after undoing a gzip of the whole file."""


def is_gzip(path: Path) -> bool:
    with open(path, "rb") as file:
        return path.name.lower().endswith((".gz", ".mgz")) and file.read(2) == b"\x1f\x8b"


def promise(path: Path) -> Promise | None:
    """Read the header in `path`. None means that it is not of a format known here."""
    kind = extension(path)
    if kind in (".nii", ".hdr"):
        return _nifti(_start(path, 540), attached=kind == ".nii")
    if kind in (".mgz", ".mgh"):
        return _mgh(_start(path, 24))
    if kind not in (".nrrd", ".nhdr", ".mha", ".mhd", ".gipl", ".mrc", ".vtk", ".tif", ".tiff"):
        return None
    if (size := _voxel_bytes(path)) is None:
        return None
    if kind == ".gipl":
        return Promise(size, 256 + size)
    if kind == ".mrc":
        extra = _start(path, 96)[92:]  # The extended header's length, in either byte order.
        return Promise(size, 1024 + min(int.from_bytes(extra, "little"), int.from_bytes(extra, "big")) + size)
    if kind == ".vtk":
        last = rb"\nBINARY\b.*?\n(?:LOOKUP_TABLE|COLOR_SCALARS|VECTORS)[^\n]*\n"
        end = re.search(last, _start(path, 2048), re.DOTALL)
        return Promise(size, end.end() + size if end else 0)
    if kind in (".tif", ".tiff"):
        with open(path, "rb") as file:
            return Promise(size, _tiff_end(file))
    header = text_header(path).lower()
    if re.search(rb"encoding: *(te?xt|ascii|bz)|binarydata *= *false", header):
        return Promise(size, 0)
    packed = re.search(rb"encoding: *gz|compresseddata *= *true", header)
    return Promise(size, size // _DEFLATE_AT_BEST if packed or b".gz" in header else size)


def _start(path: Path, size: int) -> bytes:
    with gzip.open(path) if is_gzip(path) else open(path, "rb") as file:
        return file.read(size)


def _nifti(head: bytes, attached: bool) -> Promise | None:
    for order in "<>":
        if head[:4] == struct.pack(order + "i", 348) and len(head) >= 348:
            rank, *shape = struct.unpack_from(order + "8h", head, 40)
            bits, offset = struct.unpack_from(order + "h34xf", head, 72)
        elif head[:4] == struct.pack(order + "i", 540) and len(head) >= 540:
            bits, rank, *shape, offset = struct.unpack_from(order + "h8q88xq", head, 14)
        else:
            continue
        size = math.prod(max(1, n) for n in shape[:rank]) * bits // 8
        start = int(offset) if math.isfinite(offset) else 0
        return Promise(size, max(start, 348 if attached else 0) + size)
    return None


def _mgh(head: bytes) -> Promise | None:
    if len(head) < 24:
        return None
    version, *shape, kind = struct.unpack(">6i", head)
    size = math.prod(shape) * _MGH_WIDTHS.get(kind, 1)
    return Promise(size, 284 + size) if version == 1 else None


def _voxel_bytes(path: Path) -> int | None:
    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    try:
        reader.ReadImageInformation()
    except RuntimeError:
        return None
    width = sitk.GetArrayViewFromImage(sitk.Image([1, 1], reader.GetPixelID())).itemsize
    complex_pair = "complex" in sitk.GetPixelIDValueAsString(reader.GetPixelID())
    return int(math.prod(reader.GetSize()) * width * (1 if complex_pair else reader.GetNumberOfComponents()))


def _tiff_end(file: BufferedIOBase) -> int:
    """The furthest byte that the chain of pages points to."""
    head = file.read(16)
    order, big = "<" if head[:2] == b"II" else ">", b"+" in head[2:4]
    word, count = (order + "Q", order + "Q") if big else (order + "I", order + "H")
    width, end, seen = struct.calcsize(word), 0, set()

    def read(position: int, layout: str) -> tuple[int, ...]:
        nonlocal end
        end = max(end, position + struct.calcsize(layout))
        file.seek(position)
        return struct.unpack(layout, file.read(struct.calcsize(layout)))

    try:
        (page,) = read(width, word)
        while page and page not in seen:
            seen.add(page)
            first, step = page + struct.calcsize(count), 4 + 2 * width
            stop = first + read(page, count)[0] * step
            tags = {}
            for entry in range(first, stop, step):
                tag, kind, length, pointer = read(entry, order + "HH" + 2 * word[1])
                if tag in (273, 279, 324, 325):  # The offsets and the sizes of strips, or of tiles.
                    layout = f"{order}{length}{_TIFF_TYPES.get(kind, 'I')}"
                    tags[tag] = read(entry + 4 + width if struct.calcsize(layout) <= width else pointer, layout)
            for starts, sizes in ((273, 279), (324, 325)):
                end = max([end, *map(sum, zip(tags.get(starts, ()), tags.get(sizes, ()), strict=False))])
            (page,) = read(stop, word)
    except struct.error:
        pass  # `end` is already past the end of the file.
    return end
