"""Unpack gzip and zlib streams with ISA-L, which is twice as fast as zlib and checks their sums on the way."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator
from io import BufferedIOBase
from pathlib import Path

import numpy as np
from isal import igzip_lib

from patchq.core.errors import SubjectError
from patchq.core.voxels import Array

MAGIC = b"\x1f\x8b"
DEFLATE_AT_BEST = 1032
"""The highest compression ratio that a deflate stream can have."""
COPY_AGAIN = "Copy or export it again."
_READ = 1 << 17  # ISA-L needs a gzip header in one piece, and its extra field alone may have 64 KiB.


def is_gzip(path: Path) -> bool:
    with open(path, "rb") as file:
        return path.name.lower().endswith((".gz", ".mgz")) and file.read(2) == MAGIC


def unpacked(path: Path, start: int = 0, block: int = 1 << 18) -> Iterator[bytes]:
    """Yield the gzip stream at `start`, unpacked, in pieces of at most `block` bytes. Data after its end is ignored."""
    with open(path, "rb") as file:
        file.seek(start)
        pending = b""
        while (pending := pending + file.read(max(0, max(block, _READ) - len(pending)))).startswith(MAGIC):
            pending = yield from _member(file, path, "gzip", pending, block)


def unpacked_zlib(path: Path, start: int) -> Iterator[bytes]:
    """Yield the zlib stream at `start`, unpacked, in pieces."""
    with open(path, "rb") as file:
        file.seek(start)
        yield from _member(file, path, "zlib", b"", _READ)


def filled(pieces: Iterable[bytes], count: int) -> Array:
    """Return at most the first `count` bytes. The stream is still read to its end, where its checksum is."""
    raw, held = np.empty(count, np.uint8), 0
    for piece in pieces:
        wanted = piece[: count - held]
        raw.data[held : held + len(wanted)] = wanted
        held += len(wanted)
    return raw[:held]


def _member(file: BufferedIOBase, path: Path, kind: str, pending: bytes, block: int) -> Generator[bytes, None, bytes]:
    """Yield one unpacked stream that begins with `pending`. Return the bytes that were read past its end."""
    member = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_GZIP if kind == "gzip" else igzip_lib.DECOMP_ZLIB)
    while not member.eof:
        if member.needs_input and not (pending := pending or file.read(block)):
            raise SubjectError(f"{path} is truncated: its {kind} stream ends early. {COPY_AGAIN}")
        try:
            yield member.decompress(pending, block)
        except igzip_lib.IsalError as error:  # type: ignore[misc]
            raise SubjectError(f"{path} is damaged: it fails {kind}'s checks ({error}). {COPY_AGAIN}") from None
        pending = b""
    return member.unused_data


def first_bytes(path: Path, size: int) -> bytes:
    """Return the start of a file, unpacked if it is gzipped."""
    if not is_gzip(path):
        with open(path, "rb") as file:
            return file.read(size)
    head = b""
    for piece in unpacked(path, block=size):
        if len(head := head + piece) >= size:
            break
    return head[:size]
