"""Unpack gzip streams with ISA-L, which is twice as fast as zlib and checks each member's CRC on the way."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from isal import igzip_lib

from patchq.errors import SubjectError

MAGIC = b"\x1f\x8b"
DEFLATE_AT_BEST = 1032
"""No deflate stream unpacks to more than this many times its size."""
COPY_AGAIN = "Copy or export it again."


def is_gzip(path: Path) -> bool:
    with open(path, "rb") as file:
        return path.name.lower().endswith((".gz", ".mgz")) and file.read(2) == MAGIC


def unpacked(path: Path, start: int = 0, block: int = 1 << 18) -> Iterator[bytes]:
    """The stream at `start`, in pieces of at most `block` bytes. Like zlib, it ignores what follows the last member."""
    with open(path, "rb") as file:
        file.seek(start)
        pending = b""
        while (pending := pending + file.read(max(0, block - len(pending)))).startswith(MAGIC):
            member = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_GZIP)
            while not member.eof:
                if member.needs_input and not (pending := pending or file.read(block)):
                    raise SubjectError(f"{path} is truncated: its gzip stream ends early. {COPY_AGAIN}")
                try:
                    yield member.decompress(pending, block)
                except igzip_lib.IsalError as error:  # type: ignore[misc]
                    raise SubjectError(f"{path} is damaged: it fails gzip's checks ({error}). {COPY_AGAIN}") from None
                pending = b""
            pending = member.unused_data


def first_bytes(path: Path, size: int) -> bytes:
    """The start of a file, unpacked if it is gzipped."""
    if not is_gzip(path):
        with open(path, "rb") as file:
            return file.read(size)
    head = b""
    for piece in unpacked(path, block=size):
        if len(head := head + piece) >= size:
            break
    return head[:size]
