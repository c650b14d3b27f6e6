"""`cache_limit`: keep a folder within a size, however many processes write to it.

A new file gets its full size at once, while the folder is locked. So the sizes of the files always show what is taken,
also after a kill. Adding them up takes long in a large folder, so a *ledger* keeps the sum between two counts.
"""

from __future__ import annotations

import contextlib
import math
import os
import re
import struct
import time
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any, BinaryIO

from patchq.core import system
from patchq.core.errors import ArgumentError
from patchq.volumes.cache import claims, disk, locks
from patchq.volumes.cache.container import MAGIC
from patchq.volumes.cache.eviction import Evictor

_LEDGER = struct.Struct("<8sqdd")  # Magic, the bytes in the folder, the time of the last count, and its seconds.
_COUNTING_SHARE = 0.05  # Of the time.
_SMALL_FILES = 256  # Bytes for the ledger and the .gitignore.
_MOST_JOBS = 32


class NoRoom(Exception):
    """A file does not fit within the limit. Its size is the argument."""


class Room:
    """The space that a limit leaves in a cache's folder."""

    def __init__(self, folder: Path, limit: int, subjects: int) -> None:
        self._folder, self.limit, self._evictor = folder, limit, Evictor(folder)
        self._ledger = folder / f"{'0' * 40}.patchq.ledger"
        self.usable = limit - _SMALL_FILES - min(limit // 100, _MOST_JOBS * claims.size_for(subjects))
        """The most bytes after a new file. The rest is for jobs that start later, which must write their claims."""

    def make(self, size: int) -> bool:
        """Tell whether `size` more bytes fit. If they do not, first remove entries that no running job can use."""
        if size > self.usable:
            return False
        with self.locked():
            lacking = self._add(0) + size - self.usable
        if lacking <= 0:
            return True
        # A search reads the whole folder, so it frees more than one entry needs.
        if not self._evictor.free(max(lacking, self.usable // 50)):
            return False
        with self.locked():
            return self._add(0, recount=True) + size <= self.usable

    def create(self, path: Path, size: int) -> BinaryIO:
        """Open a new file that counts as `size` bytes from now on. Raises `NoRoom`."""
        if self.make(size):
            with self.locked():
                if self._add(0) + size <= self.usable:
                    self._add(size)
                    (file := disk.create(path)).truncate(size)
                    with contextlib.suppress(OSError):
                        system.try_to_lock(file.fileno())  # This shows that its writer is alive.
                    return file
        raise NoRoom(size)

    def locked(self) -> contextlib.AbstractContextManager[object]:
        """Keep other processes from counting. They could miss a file that is being renamed."""
        return locks.holding(self._ledger.with_suffix(""), locks.PATIENCE)

    def _add(self, size: int, *, recount: bool = False) -> int:
        """Add to the ledger, and return its sum. The sum is too high if files have been removed since the count."""
        taken, counted_at, seconds = 0, 0.0, 0.0
        with contextlib.suppress(OSError, struct.error):
            _, taken, counted_at, seconds = _LEDGER.unpack(self._ledger.read_bytes())
        if recount or not 0 <= (time.time() - counted_at) * _COUNTING_SHARE < seconds:
            counted_at = time.time()
            taken, seconds = sum(_sizes_in(self._folder)), time.time() - counted_at
        elif not size:
            return taken
        with open(self._ledger, "r+b") if self._ledger.exists() else disk.create(self._ledger) as file:
            file.write(_LEDGER.pack(MAGIC, taken + size, counted_at, seconds))
        return taken + size


in_use: ContextVar[Room | None] = ContextVar("room", default=None)
"""The room that the cache's small notes must fit in."""


def limit_in_bytes(limit: Any) -> int | None:
    """Check a user's `cache_limit`, and return it as a number."""
    text = re.fullmatch(r"(?i)\s*(\d+(?:\.\d+)?)\s*(?:([kmgtp])(i?))?b?\s*", limit) if isinstance(limit, str) else None
    if text:
        return int(float(text[1]) * (1024 if text[3] else 1000) ** " kmgtp".index((text[2] or " ").lower()))
    if isinstance(limit, bool | str) or not (limit is None or (hasattr(limit, "__float__") and float(limit) >= 0)):
        raise ArgumentError(f'cache_limit must be a number of bytes, or text such as "200GB", not {limit!r}.')
    return None if limit is None or limit == math.inf else int(limit)


def _sizes_in(folder: Path) -> Iterator[int]:
    with os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):
                yield entry.stat(follow_symlinks=False).st_size if entry.is_file(follow_symlinks=False) else 0
