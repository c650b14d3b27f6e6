"""Locks that only save work. Every write is safe without a lock, so no process waits for one for ever.

They call `flock` directly. Where `flock` does not work, a locking library would wait, or leave a marker file that stays
after its holder has died.
"""

from __future__ import annotations

import contextlib
import glob
import os
import time
from collections.abc import Iterator
from pathlib import Path

from patchq.core import system
from patchq.volumes.cache import disk

PATIENCE = 30.0
"""The seconds that a process waits for a lock."""


@contextlib.contextmanager
def holding(entry: Path, patience: float, *, or_else: bool = True) -> Iterator[bool]:
    """Hold an entry's lock, if that is possible. Yield False if another process kept the lock for all the wait.

    Where no lock can be had at all, yield `or_else`.
    """
    lock, deadline = Path(f"{entry}.lock"), time.monotonic() + patience
    was_left = lock.exists()
    descriptor, is_taken = None, False
    with contextlib.suppress(OSError):  # The file system has no locks, or the folder cannot be written.
        while (descriptor := _locked(lock)) is None and time.monotonic() < deadline:
            time.sleep(0.02)
        is_taken = descriptor is None
    if descriptor is None:
        yield or_else and not is_taken
        return
    try:
        for part in entry.parent.glob(f"{glob.escape(entry.name)}*.part") if was_left else ():  # Of a killed holder.
            with contextlib.suppress(OSError):
                part.unlink()
        yield True
    finally:
        system.remove_lock(lock, descriptor)


def _locked(lock: Path) -> int | None:
    """Return a descriptor that holds the lock, or None if another process holds it or has just removed the file."""
    with contextlib.ExitStack() as unless_held:
        descriptor = system.open_lock(lock)
        unless_held.callback(os.close, descriptor)
        if os.fstat(descriptor).st_nlink == 1:
            disk.share_with_group(descriptor, lock.parent)
        try:
            if system.try_to_lock(descriptor) and os.path.samestat(os.fstat(descriptor), os.stat(lock)):
                unless_held.pop_all()
                return descriptor
        except FileNotFoundError:
            pass
        except OSError:
            lock.unlink(missing_ok=True)
            raise
    return None
