"""List the files in a folder, at any depth."""

from __future__ import annotations

import contextlib
import itertools
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from patchq.core import system

SEEN_OF_A_STORE = 500


def walk(folder: Path, leave_out: Path | None = None) -> Iterator[tuple[str, os.stat_result]]:
    """Yield the relative name and the status of each file and folder below `folder`, in a fixed order.

    Links are followed, and no folder is entered twice. A cache may lie inside, so its files and the folder
    `leave_out` are left out.
    """
    entered = set()
    for known in filter(None, (folder, leave_out)):
        with contextlib.suppress(OSError):
            entered.add(_identity(os.stat(known)))
    for parent, folders, files in os.walk(folder, followlinks=True):
        prefix, inner = Path(parent).relative_to(folder), sorted(folders)
        folders.clear()
        for name in (*sorted(name for name in files if ".patchq" not in name), *inner):
            with contextlib.suppress(OSError):  # It has just been removed, or is a link to nothing.
                status = os.stat(os.path.join(parent, name))
                if stat.S_ISDIR(status.st_mode):
                    if _identity(status) in entered:
                        continue
                    entered.add(_identity(status))
                    folders.append(name)
                yield (prefix / name).as_posix(), status


def store_stamps(path: Path) -> list[tuple[int, int, int]]:
    """Return the size and the times of a store, and of its first files and folders from the top down.

    Zarr's libraries write a chunk by renaming a new file, which also changes the time of the chunk's folder.
    """
    seen = [os.fspath(path)]
    for name in seen:
        if len(seen) >= SEEN_OF_A_STORE:
            break
        with contextlib.suppress(OSError), os.scandir(name) as entries:
            names = (entry.path for entry in entries if ".patchq" not in entry.name)
            seen += sorted(itertools.islice(names, SEEN_OF_A_STORE - len(seen)))
    stamps = []
    for name in seen:
        with contextlib.suppress(OSError):
            status = os.stat(name)
            stamps.append((status.st_size, status.st_mtime_ns, system.change_time(status)))
    return stamps


def is_file(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode)


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino
