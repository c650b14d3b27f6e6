"""The cache's place on its disk. It holds patients' scans, so it is private, and it never fills the disk."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import stat
from pathlib import Path
from typing import BinaryIO

from patchq.core import system

OWN_FILE = re.compile(
    r"([0-9a-f]{40})(\.[0-9a-f]{16})?\.patchq((\.[0-9a-f]{8})?\.part|\.lock|\.used|\.source|\.inputs|\.claims|\.ledger)?"
)
GITIGNORE = ".gitignore"

_IGNORED = b"# patchq's cache holds patient images.\n*.patchq\n*.patchq.*\n"
_MOST_RESERVED = 4 << 30
_prepared: set[Path] = set()


def prepare(folder: Path) -> None:
    """Make the folder if it is missing. Close it and its files to other users, and hide them from git."""
    if folder in _prepared and os.path.exists(folder / GITIGNORE):
        return
    for missing in reversed([one for one in (folder, *folder.parents) if not one.exists()]):
        missing.mkdir(0o700, exist_ok=True)
    ignore = folder / GITIGNORE
    with contextlib.suppress(OSError):
        before = ignore.read_bytes() if ignore.exists() else None
        if before is None or _IGNORED not in before:
            _close_to_others(folder)
            with create(ignore) if before is None else open(ignore, "ab") as file:
                file.write(_IGNORED + b"/.gitignore\n" if before is None else b"\n" + _IGNORED)
    _prepared.add(folder)


def create(path: Path) -> BinaryIO:
    """Open a new file for writing, which is private from its first moment."""
    file = open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0), 0o600), "wb")  # noqa: SIM115
    share_with_group(file.fileno(), path.parent)
    return file


def share_with_group(descriptor: int, folder: Path) -> None:
    """Give a file to the folder's group, if the user has made the folder writable for that group."""
    with contextlib.suppress(OSError):
        if _is_for_a_group(status := os.stat(folder)):
            system.give_to_group(descriptor, status.st_gid)


def has_room(folder: Path, size: int = 0) -> bool:
    """Tell whether `size` more bytes leave the reserve free, for the job's checkpoints and for other programs."""
    try:
        usage = shutil.disk_usage(folder)
    except OSError:
        return True
    return not usage.total or usage.free - size >= reserve(usage.total)  # Some mounts report no size at all.


def reserve(total: int) -> int:
    """Return the bytes that stay free on a disk of this size."""
    return min(total // 20, _MOST_RESERVED)


def stats_of(paths: list[Path]) -> dict[Path, os.stat_result]:
    """Return the status of each of these files that still exists."""
    stats = {}
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            stats[path] = path.stat()
    return stats


def last_use(stats: dict[Path, os.stat_result]) -> float:
    return max((stat.st_mtime for stat in stats.values()), default=0)


def _is_for_a_group(folder: os.stat_result) -> bool:
    is_like_tmp = folder.st_mode & stat.S_ISVTX and folder.st_mode & stat.S_IWOTH
    return bool(folder.st_mode & stat.S_IWGRP and not is_like_tmp)


def _close_to_others(folder: Path) -> None:
    """Close the files of a folder that was there before. Close the folder too, unless it has other uses."""
    status, names = os.stat(folder), os.listdir(folder)
    own = [name for name in names if OWN_FILE.fullmatch(name) and not os.path.islink(folder / name)]
    for name in own:
        with contextlib.suppress(OSError):
            mode = os.stat(folder / name).st_mode
            os.chmod(folder / name, mode & (0o660 if _is_for_a_group(status) else 0o600))
    if not status.st_mode & stat.S_IWGRP and len(own) == len(names):
        with contextlib.suppress(OSError):
            os.chmod(folder, 0o700)
