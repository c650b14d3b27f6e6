"""Small files in the cache that only save work. One that is lost, cut short or cannot be written does no harm."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path

from patchq.volumes.cache import disk, room
from patchq.volumes.cache.container import MAGIC

USE_NOTED_EVERY = 3600  # Seconds.


def read(note: Path) -> bytes | None:
    with contextlib.suppress(OSError), open(note, "rb") as file:
        if time.time() - os.fstat(file.fileno()).st_mtime > USE_NOTED_EVERY:
            with contextlib.suppress(OSError):
                os.utime(note)  # So that it is not pruned.
        return text.removeprefix(MAGIC) if (text := file.read()).startswith(MAGIC) else None
    return None


def write(note: Path, text: bytes) -> None:
    limited, size = room.in_use.get(), len(MAGIC + text)
    with contextlib.suppress(OSError, room.NoRoom):
        if limited is None or limited.usable > 0:
            disk.prepare(note.parent)
        if disk.has_room(note.parent):
            note.unlink(missing_ok=True)  # It may be another user's.
            with disk.create(note) if limited is None else limited.create(note, size) as file:
                file.write(MAGIC + text)
