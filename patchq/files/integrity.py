"""Refuse the damaged files that TorchIO would read as if they were whole."""

from __future__ import annotations

import functools
import os
import re
import zlib
from pathlib import Path

import SimpleITK as sitk

from patchq.errors import SubjectError, error_like
from patchq.files.headers import is_gzip, promise
from patchq.files.members import Stamp, extension, members, stamps, text_header
from patchq.machine import memory_limit, pretty_size

_FIX = "Copy or export it again."
_BLOCK = 1 << 20
_SOP_CLASS = re.compile(rb"DICM.*?\x02\x00\x02\x00UI..([\d.]+)", re.DOTALL)


def verify(path: Path, thorough: bool) -> list[str]:
    """Raise if `path` is damaged, and return any warnings. `thorough` checks gzip's checksums too."""
    if path.is_dir():
        return list(_verify_dicom(path, stamps(path)))
    files = members(path)
    try:
        promised = promise(files[0])
    except (EOFError, zlib.error) as error:
        raise _damaged(files[0], f"its header does not unpack ({error})") from None
    if thorough:
        for file in files:
            if (start := _gzip_start(file)) is not None:
                _unpacked_size(file, start, stamps(file))
    if promised is None:
        return []
    data = files[1:] or files
    held = sum(_size(file, promised.file_bytes) for file in data)
    if held < promised.file_bytes:
        raise SubjectError(
            f"{data[0]} is truncated, or its header is wrong: the header promises {promised.file_bytes:,} bytes "
            f"and the file holds {held:,}. {_FIX}"
        )
    if promised.voxel_bytes > memory_limit():
        raise error_like(
            SubjectError,
            MemoryError,
            f"{path} holds {pretty_size(promised.voxel_bytes)} of voxels, more than the "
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
    if trailer == expected % (1 << 32) and expected < packed * 1032:
        return expected
    return _unpacked_size(file, 0, stamps(file))


def _gzip_start(file: Path) -> int | None:
    if is_gzip(file):
        return 0
    if extension(file) == ".nrrd":
        header = text_header(file)
        with open(file, "rb") as stream:
            stream.seek(len(header))
            if re.search(rb"encoding: *gz", header) and stream.read(2) == b"\x1f\x8b":
                return len(header)
    return None


@functools.lru_cache(maxsize=16384)
def _unpacked_size(file: Path, start: int, _version: tuple[Stamp, ...]) -> int:
    """Unpack every member in bounded memory, which checks each one's CRC."""
    total = 0
    with open(file, "rb") as stream:
        stream.seek(start)
        pending = b""
        # Like zlib, ignore whatever follows the last member.
        while (pending := pending + stream.read(2)).startswith(b"\x1f\x8b"):
            member = zlib.decompressobj(zlib.MAX_WBITS | 16)
            while not member.eof:
                pending = pending or stream.read(_BLOCK)
                try:
                    unpacked = len(member.decompress(pending, 4 * _BLOCK))
                except zlib.error as error:
                    raise _damaged(file, f"it fails gzip's checks ({error})") from None
                if not (pending or unpacked or member.eof):
                    raise SubjectError(f"{file} is truncated: its gzip stream ends early. {_FIX}")
                total += unpacked
                pending = member.unused_data if member.eof else member.unconsumed_tail
    return total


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
                raise _damaged(file, "it is truncated or unreadable, and the volume would lack this slice")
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


def _damaged(file: Path, how: str) -> SubjectError:
    return SubjectError(f"{file} is damaged: {how}. {_FIX}")
