"""Tell other processes which entries a running job can use, so that none of those is evicted.

A job with a limit keeps a file with a row for each subject: a *mark* of its files and its transform, and the key of its
entry. The key is 0 until the subject has been visited. Before that, any entry with the mark may be the right one.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import time
import weakref
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from patchq.core import system
from patchq.volumes.cache import disk, locks
from patchq.volumes.cache.container import MAGIC

ENDING = ".claims"

_ROW = np.dtype([("mark", "<u8"), ("key", "<u8")])
_HEADER = len(MAGIC) + 8  # The magic, and a hash of the node's name.
_QUIET_FOR = 86_400  # Seconds after which a job on another node counts as ended. Its lock may not show here.


class Claimed(NamedTuple):
    """What the running jobs can use: the entries with these keys, and all entries with these marks."""

    keys: set[int]
    marks: set[int]

    def holds(self, key: str, mark: int | None) -> bool:
        return _number(key) in self.keys or mark in self.marks


class Claims:
    """One job's file of claims. The trainer holds it, and every process notes the keys that it finds."""

    def __init__(self, folder: Path, file: Path | None = None) -> None:
        self._folder, self._file = folder, file
        self._holder: tuple[int, Any] | None = None
        """The process that holds the file, and the function that releases it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Claims, (self._folder, self._file)

    @property
    def are_held(self) -> bool:
        return self._holder is not None and self._holder[0] == os.getpid() and os.path.exists(self._file or "")

    def hold(self, marks: Sequence[int]) -> None:
        """Claim the subjects with these marks, in the dataset's order. A subject that is not visited has 0."""
        if not self.are_held:
            self.release()
            entry, stack = self._folder / f"{secrets.token_hex(20)}.patchq", contextlib.ExitStack()
            stack.enter_context(locks.holding(entry, 0))
            self._file = Path(f"{entry}{ENDING}")
            stack.callback(self._file.unlink, missing_ok=True)
            self._holder = os.getpid(), weakref.finalize(self, _release, os.getpid(), stack)
            disk.create(self._file).close()
        assert self._file is not None
        (rows := np.zeros(len(marks), _ROW))["mark"] = np.array(marks, np.uint64)
        with open(self._file, "r+b") as file:
            file.write(MAGIC + _this_node() + rows.tobytes())

    def note(self, subject: int, key: str) -> None:
        with contextlib.suppress(OSError), open(self._file or "", "r+b", buffering=0) as file:
            file.seek(_HEADER + subject * _ROW.itemsize + 8)
            file.write(_number(key).to_bytes(8, "little"))

    def release(self) -> None:
        if self._holder is not None and self._holder[0] == os.getpid():
            self._holder[1]()
            self._holder = self._file = None


def size_for(subjects: int) -> int:
    return _HEADER + subjects * _ROW.itemsize


def mark_of(digest: str, files: Iterable[str]) -> int:
    """Return the mark of a subject's files, and of the digest of its cached steps."""
    return xxhash.xxh3_64_intdigest(ascii([digest[:8], *files]).encode())


def claimed_in(files: Iterable[Path]) -> Claimed:
    """Read these files of claims, and remove those of jobs that have ended."""
    claimed = Claimed(set(), set())
    for file in files:
        with contextlib.suppress(FileNotFoundError), locks.holding(file.with_suffix(""), 0, or_else=False) as has_ended:
            data = file.read_bytes()
            if data[len(MAGIC) : _HEADER] != _this_node() and time.time() - file.stat().st_mtime < _QUIET_FOR:
                has_ended = False
            if has_ended:
                file.unlink()
            elif len(data) > _HEADER:
                rows = np.frombuffer(data, _ROW, (len(data) - _HEADER) // _ROW.itemsize, _HEADER)
                claimed.keys.update(rows["key"].tolist())
                claimed.marks.update(rows["mark"][rows["key"] == 0].tolist())
    return claimed


def _number(key: str) -> int:
    return int(key[:16], 16)


def _this_node() -> bytes:
    return xxhash.xxh3_64_digest(system.node_name().encode())


def _release(owner: int, stack: contextlib.ExitStack) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(OSError):
            stack.close()
