"""Verify an image's compressed streams, because ITK returns voxels even from damaged ones."""

from __future__ import annotations

import functools
import re
from pathlib import Path

from patchq.errors import SubjectError
from patchq.files.gzipped import COPY_AGAIN, MAGIC, is_gzip, unpacked, unpacked_zlib
from patchq.files.headers import expected_sizes
from patchq.files.members import Stamp, extension, members, stamps, text_header

_PACKED = re.compile(rb"encoding: *gz|compresseddata *= *true", re.IGNORECASE)


def verify_checksums(path: Path) -> None:
    """Raise an error if a compressed stream of this image is damaged. An image that passed is not checked again."""
    if not path.is_dir():
        _verify(path, stamps(path))


@functools.lru_cache(maxsize=16384)
def unpacked_size(file: Path, _version: tuple[Stamp, ...]) -> int:
    """Return the size of a gzipped file after unpacking. This also verifies its checksums."""
    return sum(map(len, unpacked(file)))


@functools.lru_cache(maxsize=16384)
def _verify(path: Path, _version: tuple[Stamp, ...]) -> None:
    kind, files = extension(path), members(path)
    if kind in (".nrrd", ".nhdr", ".mha", ".mhd") and _PACKED.search(header := text_header(path)):
        sizes = [_size_after(header, file, attached=file == path) for file in files[1:] or files]
        if (expected := expected_sizes(path)) is not None and sum(sizes) < expected.voxel_bytes:
            raise SubjectError(
                f"{files[-1]} is truncated, or its header is wrong: the header promises {expected.voxel_bytes:,} "
                f"bytes and the file unpacks to {sum(sizes):,}. {COPY_AGAIN}"
            )
    elif any(map(is_gzip, files)):
        for file in filter(is_gzip, files):
            unpacked_size(file, stamps(file))
    elif kind in (".jpg", ".jpeg") and _ends_in_a_scan(path.read_bytes()):
        raise SubjectError(f"{path} is truncated: its JPEG stream ends early. {COPY_AGAIN}")


def _size_after(header: bytes, file: Path, *, attached: bool) -> int:
    """Return the unpacked size of the data in an NRRD or MetaImage file."""
    with open(file, "rb") as stream:
        stream.seek(len(header) if attached else 0)
        if lines := re.search(rb"line ?skip: *(\d+)", header, re.IGNORECASE):
            for _ in zip(range(int(lines[1])), stream, strict=False):
                pass
        if (skipped := re.search(rb"HeaderSize *= *(\d+)", header)) and int(skipped[1]):
            stream.seek(int(skipped[1]))
        start, is_gzipped = stream.tell(), stream.read(2) == MAGIC
    if not is_gzipped and header.startswith(b"NRRD"):  # Its reader takes such data as it is.
        return file.stat().st_size - start
    return sum(map(len, unpacked(file, start) if is_gzipped else unpacked_zlib(file, start)))


def _ends_in_a_scan(data: bytes) -> bool:
    """Tell whether a JPEG file lacks its end marker. A thumbnail before the first scan has a marker of its own."""
    place = 2
    while data[place : place + 1] == b"\xff" and data[place + 1 : place + 2] != b"\xda":
        place += 2 + int.from_bytes(data[place + 2 : place + 4], "big")
    return data.startswith(b"\xff\xd8") and data.find(b"\xff\xd9", place) < 0
