"""Which files a piece of work has read, so that work done ahead can be dropped if they change."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from patchq.files.members import stamps

Reads = dict[str, tuple[float, int | None]]
"""For each file, the monotonic time just before it was read, and a digest of its stamps then."""

_NOT_DATA = (".py", ".pyc", ".nbi", ".nbc", ".patchq", ".patchq.source")
"""Code, and the cache's own files, whose times change as they are used."""

_reads: Reads | None = None


@contextlib.contextmanager
def watching(reads: Reads) -> Iterator[None]:
    """Gather what Python opens for reading in this block, and what is passed to `note`. It is for workers alone."""
    global _reads
    _hear_opens()
    _reads = reads
    try:
        yield
    finally:
        _reads = None


def note(path: str | Path) -> None:
    """Say that an image's file is about to be read, which Python may not see."""
    if _reads is not None and (name := os.path.abspath(path)) not in _reads:
        _reads[name] = 0, None  # Stamping may open the file, and come back here.
        _reads[name] = time.monotonic(), _digest(name)


def have_changed(reads: Reads, before: float) -> bool:
    """Whether any file that was read `before` that time is no longer as it was."""
    return any(read_at < before and _digest(name) != digest for name, (read_at, digest) in reads.items())


def _digest(name: str) -> int | None:
    try:
        return hash(tuple(stamp[1:] for stamp in stamps(Path(name))))  # Integers hash alike in every process.
    except (OSError, ValueError):
        return None


@functools.cache
def _hear_opens() -> None:
    def hear(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or _reads is None or isinstance(arguments[0], int) or arguments[2] & os.O_ACCMODE:
            return
        name = os.fsdecode(arguments[0])
        is_special = name.startswith(("/proc/", "/sys/")) or (os.path.exists(name) and not os.path.isfile(name))
        if not (is_special or name.endswith(_NOT_DATA)):
            note(name)

    sys.addaudithook(hear)
