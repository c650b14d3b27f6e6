"""Verify that the stream of a PNG or a JPEG holds all its pixels. The decoders fill up a stream that ends early."""

from __future__ import annotations

import functools
import io
import struct
from pathlib import Path

import numpy as np
from isal import isal_zlib

from patchq.core.errors import SubjectError
from patchq.core.voxels import Array
from patchq.data.files.gzipped import COPY_AGAIN
from patchq.data.files.members import Stamp, stamps
from patchq.data.files.pictures.pillow_limit import any_size

_SAMPLES = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # By a PNG's colour type.
# The first column and row of each pass of an interlaced PNG, and the steps between its columns and its rows.
_PASSES = ((0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2))
_END = b"\xff\xd9"
# Data with restart markers. A decoder waits at a marker that is one or two too early, so there are two orders.
_FILLERS = [b"".join(bytes([*range(1, 255), 0xFF, 0xD0 + (n + first) % 8]) for n in range(8)) for first in (0, 4)]


@functools.lru_cache(maxsize=1 << 16)
def require_all_rows(path: Path, _version: tuple[Stamp, ...]) -> None:
    """Raise an error if a PNG fails a checksum, or unpacks to fewer rows than its header says."""
    data, place, stream = memoryview(path.read_bytes()), 8, []
    while place + 12 <= len(data) and (kind := bytes(data[place + 4 : place + 8])) != b"IEND":
        end = place + 8 + int.from_bytes(data[place : place + 4], "big")
        if isal_zlib.crc32(data[place + 4 : end]).to_bytes(4, "big") != data[end : end + 4]:
            raise SubjectError(f"{path} is truncated or damaged: a chunk fails its checksum. {COPY_AGAIN}")
        stream += [data[place + 8 : end]] * (kind == b"IDAT")
        place = end + 4
    width, height, bits, colours, is_interlaced = struct.unpack_from(">IIBBxxB", data, 16)
    passes = _PASSES if is_interlaced else ((0, 0, 1, 1),)
    sizes = [(len(range(x, width, across)), len(range(y, height, down))) for x, y, across, down in passes]
    promised = sum(rows * (1 + (columns * bits * _SAMPLES[colours] + 7) // 8) for columns, rows in sizes if columns)
    if (held := len(isal_zlib.decompressobj().decompress(b"".join(stream), promised))) < promised:
        raise SubjectError(
            f"{path} is truncated, or its header is wrong: the header promises {promised:,} bytes and the file "
            f"unpacks to {held:,}. {COPY_AGAIN}"
        )


def require_all_blocks(path: Path, last_pixel: Array) -> None:
    """Raise an error if a JPEG has its end marker too soon. The decoder then fills the rest with mid-grey."""
    brightness = last_pixel @ np.array([0.299, 0.587, 0.114]) if last_pixel.size == 3 else last_pixel.mean()
    if abs(brightness - 128) <= 2 and _takes_more_data(path, stamps(path)):
        raise SubjectError(f"{path} is truncated: its JPEG stream ends early. {COPY_AGAIN}")


@functools.lru_cache(maxsize=1 << 16)
def _takes_more_data(path: Path, _version: tuple[Stamp, ...]) -> bool:
    """Tell whether more data would change a JPEG's pixels. It does not if the picture is really grey at its end."""
    from PIL.JpegImagePlugin import JpegImageFile

    if (end := end_of_jpeg(data := path.read_bytes())) < 0:
        return True
    with any_size():
        pictures = [JpegImageFile(io.BytesIO(data[:end] + more + _END)) for more in (b"", *_FILLERS)]
    return len({picture.tobytes() for picture in pictures}) > 1


def end_of_jpeg(data: bytes) -> int:
    """Return the place of a JPEG's end marker, or -1. A thumbnail before the first scan has a marker of its own."""
    place = 2
    while data[place : place + 1] == b"\xff" and data[place + 1 : place + 2] != b"\xda":
        place += 2 + int.from_bytes(data[place + 2 : place + 4], "big")
    return data.find(_END, place)
