"""Refuse the damaged files that TorchIO would read as if they were whole."""

from __future__ import annotations

import os
from pathlib import Path

from patchq.errors import SubjectError, error_like
from patchq.files import dicom
from patchq.files.gzipped import COPY_AGAIN, DEFLATE_AT_BEST, is_gzip
from patchq.files.headers import expected_sizes
from patchq.files.members import extension, members, stamps
from patchq.files.pictures import picture_in
from patchq.files.streams import unpacked_size
from patchq.machine import memory_limit, pretty_size


def verify(path: Path) -> list[str]:
    """Raise an error if a file is shorter than its header says, or too large for memory. Return any warnings."""
    if path.is_dir():
        return list(dicom.series_in(path).warnings)
    if extension(path) == ".dcm":
        return list(dicom.frame_warnings(path, stamps(path)))
    if (picture := picture_in(path)) is not None and not picture.is_whole:
        raise SubjectError(f"{path} is truncated: it lacks a part that its header promises. {COPY_AGAIN}")
    files = members(path)
    if (expected := expected_sizes(files[0])) is None:
        return []
    data = files[1:] or files
    held = sum(_size(file, expected.file_bytes) for file in data)
    if held < expected.file_bytes:
        raise SubjectError(
            f"{data[0]} is truncated, or its header is wrong: the header promises {expected.file_bytes:,} bytes "
            f"and the file holds {held:,}. {COPY_AGAIN}"
        )
    if expected.voxel_bytes > memory_limit():
        raise error_like(
            SubjectError,
            MemoryError,
            f"{path} holds {pretty_size(expected.voxel_bytes)} of voxels, more than the "
            f"{pretty_size(memory_limit())} of memory here. Split or downsample the file.",
        )
    return []


def _size(file: Path, expected: int) -> int:
    if not is_gzip(file):
        return file.stat().st_size
    with open(file, "rb") as stream:
        stream.seek(max(0, (packed := stream.seek(0, os.SEEK_END)) - 4))
        trailer = int.from_bytes(stream.read(4), "little")
    # A whole gzip member ends with its length modulo 4 GiB. Anything else takes a count, which is remembered.
    if trailer == expected % (1 << 32) and expected < packed * DEFLATE_AT_BEST:
        return expected
    return unpacked_size(file, stamps(file))
