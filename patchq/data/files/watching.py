"""Record which files a piece of work has read, so that work done ahead can be dropped if those files change."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from patchq.core.errors import SubjectError
from patchq.data.files import trees
from patchq.data.files.members import stamps
from patchq.data.files.remote import scratch, versions
from patchq.data.files.remote.downloads import look_of
from patchq.data.files.remote.urls import Url, is_url
from patchq.data.files.stores.arrays import is_zarr

Reads = dict[str | Url, tuple[float, int | str | None, bool]]
"""For each file: the monotonic time before it was read, a digest of its stamps, and whether it is temporary.

A file is temporary if it did not exist before the work, or did not exist after it. Its removal is not a change.
"""

_NOT_DATA = (".py", ".pyc", ".nbi", ".nbc", ".patchq", ".patchq.source", ".patchq.inputs", ".gitignore")
"""The endings of files that are not watched: code, and the cache's own files, whose times change with use."""

_FOR_WRITING = os.O_WRONLY | os.O_RDWR
_CLOCK_TICK = 20_000_000  # Nanoseconds by which a file's time may lag.

_reads: Reads | None = None
_began = 0


@contextlib.contextmanager
def watching(reads: Reads) -> Iterator[None]:
    """Record the files that Python opens for reading in this block, and those passed to `note`. Only workers use it."""
    global _reads, _began
    _watch_opens()
    _reads, _began = reads, time.time_ns() - _CLOCK_TICK
    try:
        yield
    finally:
        _reads = None
        gone = [name for name in reads if isinstance(name, str) and not os.path.lexists(name)]
        reads.update({name: (*reads[name][:2], True) for name in gone})


def note(path: str | Path) -> None:
    """Record that an image's file is about to be read. Python does not see a read by a C library."""
    if _reads is None:
        return
    if isinstance(path, Url):
        with contextlib.suppress(SubjectError):  # Reading it raises that again.
            look = look_of(path)
            _reads.setdefault(path, (look.time, look.digest, False))
    elif (name := os.path.abspath(path)) not in _reads and scratch.ENDING not in name and not is_url(str(path)):
        _reads[name] = 0, None, False  # Stamping may open the file, and come back here.
        _reads[name] = time.monotonic(), _digest(name), _is_new(name)


def changed_since(reads: Reads, before: float) -> list[str | Url]:
    """Return the files that were read `before` this time, and have changed since."""
    early = {name: read for name, read in reads.items() if read[0] < before}
    looks = {name: versions.begin_look(name) for name in early if isinstance(name, Url)}

    def digest_now(name: str | Url) -> int | str | None:
        if isinstance(name, str):
            return _digest(name)
        return None if looks[name].exception() else looks[name].result().digest

    return [
        name
        for name, (_, digest, is_temporary) in early.items()
        if digest_now(name) not in (digest, None if is_temporary else digest)
    ]


def _digest(name: str) -> int | None:
    try:
        if is_zarr(Path(name)):
            return hash(tuple(trees.store_stamps(Path(name))))
        if os.path.isdir(name):
            files = [stat for _, stat in trees.walk(Path(name)) if trees.is_file(stat)]
            return hash(tuple((stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in files))
        return hash(tuple(stamp[1:] for stamp in stamps(Path(name))))  # Integers hash alike in every process.
    except (OSError, ValueError):
        return None


def _is_new(name: str) -> bool:
    try:
        return os.lstat(name).st_ctime_ns >= _began
    except (OSError, ValueError):
        return False


@functools.cache
def _watch_opens() -> None:
    def hear(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or _reads is None or isinstance(arguments[0], int) or arguments[2] & _FOR_WRITING:
            return
        name = os.fsdecode(arguments[0])
        is_special = name.startswith(("/proc/", "/sys/")) or (os.path.exists(name) and not os.path.isfile(name))
        if not (is_special or name.endswith(_NOT_DATA)):
            note(name)

    sys.addaudithook(hear)
