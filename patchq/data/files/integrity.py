"""Refuse the damaged files that TorchIO would read as if they were whole."""

from __future__ import annotations

import os
from pathlib import Path

from patchq.core.errors import SubjectError, error_like
from patchq.core.machine import memory_for_one_process, pretty_size
from patchq.data.files.gzipped import COPY_AGAIN, DEFLATE_AT_BEST, is_gzip
from patchq.data.files.headers import expected_sizes
from patchq.data.files.members import extension, members, stamps
from patchq.data.files.pictures.reading import picture_in
from patchq.data.files.streams import unpacked_size


def verify(path: Path) -> None:
    """Raise an error if a file is shorter than its header says, or too large for memory."""
    if (picture := picture_in(path)) is not None and not picture.is_whole:
        raise SubjectError(f"{path} is truncated: it lacks a part that its header promises. {COPY_AGAIN}")
    files = [path] if extension(path) == ".rec" else members(path)  # It may be an MRC file.
    if (expected := expected_sizes(files[0])) is None:
        return
    data = files[1:] or files
    held = sum(_size(file, expected.file_bytes) for file in data)
    if held < expected.file_bytes:
        raise SubjectError(
            f"{data[0]} is truncated, or its header is wrong: the header promises {expected.file_bytes:,} bytes "
            f"and the file holds {held:,}. {COPY_AGAIN}"
        )
    require_room(path, expected.voxel_bytes)


def require_room(path: Path, voxel_bytes: int) -> None:
    """Raise an error if the voxels that a header promises would not fit in memory."""
    if voxel_bytes > (room := memory_for_one_process()):
        raise error_like(
            SubjectError,
            MemoryError,
            f"{path} holds {pretty_size(voxel_bytes)} of voxels by its header, more than the {pretty_size(room)} of "
            "memory that this process may use. Split or downsample the file. If the header is wrong, export it again.",
        )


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
