"""Verify an image's compressed or text streams, because ITK returns voxels even from damaged ones."""

from __future__ import annotations

import functools
import re
import zlib
from pathlib import Path

import numpy as np

from patchq.core.errors import SubjectError
from patchq.data.files.gzipped import COPY_AGAIN, MAGIC, is_gzip, unpacked, unpacked_zlib
from patchq.data.files.headers import expected_sizes
from patchq.data.files.members import Stamp, extension, members, stamps, text_header
from patchq.data.files.pictures.reading import picture_in
from patchq.data.files.pictures.streams import end_of_jpeg, require_all_rows

_TEXT_HEADERS = (".nrrd", ".nhdr", ".mha", ".mhd")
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
def _verify(path: Path, version: tuple[Stamp, ...]) -> None:
    kind, files = extension(path), members(path)
    if kind in _TEXT_HEADERS and _PACKED.search(header := text_header(path)):
        sizes = [_size_after(header, file, attached=file == path) for file in files[1:] or files]
        if (expected := expected_sizes(path)) is not None and sum(sizes) < expected.voxel_bytes:
            raise SubjectError(
                f"{files[-1]} is truncated, or its header is wrong: the header promises {expected.voxel_bytes:,} "
                f"bytes and the file unpacks to {sum(sizes):,}. {COPY_AGAIN}"
            )
    elif any(map(is_gzip, files)):
        for file in filter(is_gzip, files):
            unpacked_size(file, stamps(file))
    elif (picture := picture_in(path)) is not None and picture.format == "PNG":
        require_all_rows(path, version)
    elif kind in (".jpg", ".jpeg") and (data := path.read_bytes()).startswith(b"\xff\xd8") and end_of_jpeg(data) < 0:
        raise SubjectError(f"{path} is truncated: its JPEG stream ends early. {COPY_AGAIN}")
    elif kind in (*_TEXT_HEADERS, ".vtk") and (expected := expected_sizes(path)) and expected.numbers_as_text:
        held = sum(_words(file, expected.start) for file in files[1:] or files)
        if held < expected.numbers_as_text:
            raise SubjectError(
                f"{files[-1]} is truncated, or its header is wrong: the header promises {expected.numbers_as_text:,} "
                f"numbers and the file holds {held:,}. {COPY_AGAIN}"
            )


def _words(file: Path, start: int) -> int:
    text = np.fromfile(file, np.uint8, offset=start)
    is_in_a_word = (text > ord(" ")) & (text != ord(","))
    return int(np.count_nonzero(is_in_a_word[1:] > is_in_a_word[:-1]) + is_in_a_word[:1].sum())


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
        stated = re.search(rb"CompressedDataSize *= *(\d+)", header)
        if stated and 0 < int(stated[1]) < file.stat().st_size - start:  # ITK unpacks only so many bytes.
            stream.seek(start)
            return len(zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(stream.read(int(stated[1]))))
    if not is_gzipped and header.startswith(b"NRRD"):  # Its reader takes such data as it is.
        return file.stat().st_size - start
    return sum(map(len, unpacked(file, start) if is_gzipped else unpacked_zlib(file, start)))
