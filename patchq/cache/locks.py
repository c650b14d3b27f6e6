"""Locks that only save work: every write is safe without one, so nobody waits for one without end.

They call `flock` themselves. Where it is missing, a locking library waits, or leaves a marker that outlives its holder.
"""

from __future__ import annotations

import contextlib
import glob
import os
import time
from collections.abc import Iterator
from pathlib import Path

from patchq import system

PATIENCE = 30.0
"""Seconds."""


@contextlib.contextmanager
def holding(entry: Path, patience: float) -> Iterator[bool]:
    """Hold an entry's lock, if there can be one. Gives False if another process had it all that time."""
    lock, deadline = Path(f"{entry}.lock"), time.monotonic() + patience
    was_left = lock.exists()
    descriptor, is_taken = None, False
    with contextlib.suppress(OSError):  # The file system has no locks, or the folder cannot be written.
        while (descriptor := _locked(lock)) is None and time.monotonic() < deadline:
            time.sleep(0.02)
        is_taken = descriptor is None
    if descriptor is None:
        yield not is_taken
        return
    try:
        for part in entry.parent.glob(f"{glob.escape(entry.name)}*.part") if was_left else ():  # A killed holder's.
            with contextlib.suppress(OSError):
                part.unlink()
        yield True
    finally:
        system.remove_lock(lock, descriptor)


def _locked(lock: Path) -> int | None:
    """A descriptor that holds the lock. None if another does, or has just removed the file."""
    with contextlib.ExitStack() as unless_held:
        descriptor = system.open_lock(lock)
        unless_held.callback(os.close, descriptor)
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
