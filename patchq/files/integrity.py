"""Refuse the damaged files that TorchIO would read as if they were whole."""

from __future__ import annotations

import functools
import os
import re
from pathlib import Path

import SimpleITK as sitk

from patchq.errors import SubjectError, error_like
from patchq.files.gzipped import COPY_AGAIN, DEFLATE_AT_BEST, MAGIC, is_gzip, unpacked
from patchq.files.headers import promise
from patchq.files.members import Stamp, extension, members, stamps, text_header
from patchq.machine import memory_limit, pretty_size

_SOP_CLASS = re.compile(rb"DICM.*?\x02\x00\x02\x00UI..([\d.]+)", re.DOTALL)


def verify(path: Path) -> list[str]:
    """Raise if `path` holds less than it should, or more than fits in memory, and return any warnings."""
    if path.is_dir():
        return list(_verify_dicom(path, stamps(path)))
    files = members(path)
    if (promised := promise(files[0])) is None:
        return []
    data = files[1:] or files
    held = sum(_size(file, promised.file_bytes) for file in data)
    if held < promised.file_bytes:
        raise SubjectError(
            f"{data[0]} is truncated, or its header is wrong: the header promises {promised.file_bytes:,} bytes "
            f"and the file holds {held:,}. {COPY_AGAIN}"
        )
    if promised.voxel_bytes > memory_limit():
        raise error_like(
            SubjectError,
            MemoryError,
            f"{path} holds {pretty_size(promised.voxel_bytes)} of voxels, more than the "
            f"{pretty_size(memory_limit())} of memory here. Split or downsample the file.",
        )
    return []


def verify_checksums(path: Path) -> None:
    """Raise if a gzip stream of this image is damaged. A file that has passed is not unpacked again."""
    for file in [] if path.is_dir() else members(path):
        if (start := _gzip_start(file)) is not None:
            _unpacked_size(file, start, stamps(file))


def _size(file: Path, expected: int) -> int:
    if not is_gzip(file):
        return file.stat().st_size
    with open(file, "rb") as stream:
        stream.seek(max(0, (packed := stream.seek(0, os.SEEK_END)) - 4))
        trailer = int.from_bytes(stream.read(4), "little")
    # A whole gzip member ends with its length modulo 4 GiB. Anything else takes a count, which is remembered.
    if trailer == expected % (1 << 32) and expected < packed * DEFLATE_AT_BEST:
        return expected
    return _unpacked_size(file, 0, stamps(file))


def _gzip_start(file: Path) -> int | None:
    if is_gzip(file):
        return 0
    if extension(file) == ".nrrd":
        header = text_header(file)
        with open(file, "rb") as stream:
            stream.seek(len(header))
            if re.search(rb"encoding: *gz", header) and stream.read(2) == MAGIC:
                return len(header)
    return None


@functools.lru_cache(maxsize=16384)
def _unpacked_size(file: Path, start: int, _version: tuple[Stamp, ...]) -> int:
    return sum(map(len, unpacked(file, start)))


@functools.lru_cache(maxsize=1024)
def _verify_dicom(folder: Path, _version: tuple[Stamp, ...]) -> tuple[str, ...]:
    reader = sitk.ImageSeriesReader
    series = {uid: reader.GetGDCMSeriesFileNames(str(folder), uid) for uid in reader.GetGDCMSeriesIDs(str(folder))}
    if not series:
        return ()
    listed = {Path(name).name for names in series.values() for name in names}
    kinds = {_sop_class(Path(names[0])) for names in series.values()} - {None}
    for file in members(folder):
        # ITK leaves out a slice that it cannot parse. Reports and structure sets are of another class.
        if file.name not in listed and not file.name.startswith("."):
            kind = _sop_class(file)
            if kind in kinds or (kind is None and file.suffix.lower() == ".dcm"):
                raise SubjectError(
                    f"{file} is damaged: it is truncated or unreadable, and the volume would lack this slice. "
                    + COPY_AGAIN
                )
    if len(series) == 1:
        return ()
    names = ", ".join(f"{uid} ({len(files)} files)" for uid, files in series.items())
    return (
        f"{folder} holds {len(series)} DICOM series, and only the first is read: {names}. "
        "Give each series its own folder.",
    )


def _sop_class(file: Path) -> bytes | None:
    with open(file, "rb") as stream:
        match = _SOP_CLASS.match(stream.read(512), 128)
    return match[1] if match else None
