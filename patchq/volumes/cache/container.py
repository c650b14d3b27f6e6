"""The cache's file format: a JSON header and raw arrays. docs/cache.md describes it."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import struct
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol

import numpy as np
import torch
from isal import isal_zlib as zlib
from numpy.typing import NDArray

from patchq.volumes.cache import disk

VERSION = 2
MAGIC = b"PATCHQ\r\n"

_PREFIX = struct.Struct("<8sIII")  # Magic, version, the header's length and its CRC.
_PAGE = 4096

Bytes = NDArray[np.uint8]
Identity = tuple[int, int, int]

_verified: set[Identity] = set()


class Room(Protocol):
    """A limit on a folder's size, which a new file must pass."""

    def create(self, path: Path, size: int) -> BinaryIO: ...

    def locked(self) -> contextlib.AbstractContextManager[object]: ...


class Container(NamedTuple):
    """A mapped file: the value in its header, and its arrays."""

    value: Any
    blobs: list[Bytes]
    """The arrays. They are views of a private mapping, so writing to them never changes the file."""
    address: int
    """The address of the file's first byte in memory."""
    identity: Identity
    version: int


def identity_of(path: Path) -> Identity | None:
    """Return values that differ for any file that replaces this one, or None if there is no such file."""
    try:
        return _identity(os.stat(path))
    except OSError:
        return None


def write(
    path: Path,
    value: Any,
    blobs: list[Bytes],
    checked_in_use: Collection[int] = (),
    unusable: Identity | None = None,
    room: Room | None = None,
) -> None:
    """Write a file completely or not at all. The blobs whose numbers are in `checked_in_use` get no checksum here.

    An existing file is kept, unless it is the `unusable` one. On NFS, replacing a file that another node has mapped
    ends that node's job with SIGBUS.
    """
    table: list[dict[str, Any]] = []
    end = 0
    for number, blob in enumerate(blobs):
        start = _rounded(end, 64)
        end = start + blob.nbytes
        crc = None if number in checked_in_use else zlib.crc32(blob.data)
        table.append({"offset": start, "size": blob.nbytes, "crc32": crc})
    stamp = int(time.time()) // 2 * 2 - 2  # In the past, and exact on every file system.
    header = json.dumps({"name": path.name, "mtime": stamp, "size": end, "blobs": table, "value": value}).encode()
    base = _rounded(_PREFIX.size + len(header), _PAGE)
    part = path.with_name(f"{path.name}.{secrets.token_hex(4)}.part")  # A writer may have no lock.
    try:
        with disk.create(part) if room is None else room.create(part, base + end) as file:
            file.write(_PREFIX.pack(MAGIC, VERSION, len(header), zlib.crc32(header)) + header)
            for row, blob in zip(table, blobs, strict=True):
                file.write(bytes(base + row["offset"] - file.tell()))
                file.write(blob.data)
            file.write(bytes(base + end - file.tell()))
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(OSError):  # On some mounts only a file's owner may set its time.
            os.utime(part, (stamp, stamp))
        if room is None:
            with contextlib.suppress(OSError):  # It may also be that the file system has no links.
                return os.link(part, path)  # Unlike a rename, this fails if the file exists.
        with contextlib.nullcontext() if room is None else room.locked():  # With two names, it would count twice.
            if identity_of(path) in (None, unusable):
                os.replace(part, path)
    finally:
        with contextlib.suppress(OSError):
            part.unlink()


def read(path: Path, *, verify: bool = True) -> Container | None:
    """Map a file without keeping a descriptor open. Return None if the file is absent, short or broken."""
    try:
        identity = _identity(os.stat(path))
        whole = torch.from_file(str(path), shared=False, size=identity[1], dtype=torch.uint8).numpy()
        magic, version, length, crc = _PREFIX.unpack_from(whole.data)
    except (OSError, RuntimeError, struct.error):
        return None
    text = whole[_PREFIX.size : _PREFIX.size + length].tobytes()
    if (magic, zlib.crc32(text)) != (MAGIC, crc) or not 1 <= version <= VERSION:
        return None
    header, base = json.loads(text), _rounded(_PREFIX.size + length, _PAGE)
    if header["name"] != path.name or base + header["size"] != len(whole):
        return None
    blobs = [whole[base + row["offset"] :][: row["size"]] for row in header["blobs"]]
    sums = [(blob, row["crc32"]) for blob, row in zip(blobs, header["blobs"], strict=True) if row["crc32"] is not None]
    # Reading every voxel would defeat the cache, so plain voxels are checked only in a file that was touched or copied.
    is_touched = identity[2] != header["mtime"] * 10**9 and identity not in _verified
    if verify and (is_touched or len(sums) < len(blobs)):
        if any(zlib.crc32(blob.data) != crc for blob, crc in sums):
            return None
        _verified.add(identity)
    return Container(header["value"], blobs, whole.ctypes.data, identity, version)


def _identity(stat: os.stat_result) -> Identity:
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


def _rounded(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
