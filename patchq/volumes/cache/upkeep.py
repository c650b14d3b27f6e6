"""See what a cache's folder holds, and remove what is no longer used."""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from patchq.core import system
from patchq.volumes.cache import container, disk, locks
from patchq.volumes.cache.folder import Cache

_BROKEN: dict[str, Any] = {"transform": "Unfinished or broken", "sources": ["?"]}


class EntryFiles(NamedTuple):
    """The files of one subject in the cache."""

    key: str
    size: int
    """The size in bytes, with the sampler indexes."""
    used: float
    source: str


def survey(folder: Path) -> dict[str, list[EntryFiles]]:
    """Return the entries of each transform, with the most recently used transform last."""
    groups: dict[str, list[EntryFiles]] = defaultdict(list)
    for key, paths in _own_files(folder).items():
        stats = disk.stats_of(
            [path for path in paths if path.suffix not in (".source", ".inputs", ".claims", ".ledger")]
        )
        if size := sum(stat.st_size for stat in stats.values()):
            file = container.read(Cache(folder).path(key), verify=False)
            value = _BROKEN if file is None else file.value
            entry = EntryFiles(key, size, disk.last_use(stats), ", ".join(value["sources"]) or "(a subject in memory)")
            groups[value.get("transform", "Format version 1, which does not name its transform")].append(entry)
    by_use = sorted(groups, key=lambda name: max(entry.used for entry in groups[name]))
    return {name: sorted(groups[name], key=lambda entry: entry.source) for name in by_use}


def remove(folder: Path, unused_since: float = math.inf, *, dry_run: bool = False) -> tuple[int, int]:
    """Remove the entries that were last used before a time, unless they are being built.

    Return their number and size.
    """
    entries = freed = 0
    for key, paths in _own_files(folder).items():
        entry = Cache(folder).path(key)
        if disk.last_use(stats := disk.stats_of([*paths, Path(f"{entry}.used")])) >= unused_since:
            continue
        with contextlib.nullcontext(True) if dry_run else locks.holding(entry, 0) as is_free:
            for path, stat in stats.items() if is_free else ():
                if dry_run or path.suffix == ".lock" or _unlink(path):  # A lock goes when it is released.
                    entries, freed = entries + (path == entry), freed + stat.st_size
    return entries, freed


def _unlink(path: Path) -> bool:
    """Remove a file. Return False if the system keeps it because a job has it mapped."""
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        if not system.is_in_use(error, path):
            raise
        return False
    return True


def _own_files(folder: Path) -> dict[str, list[Path]]:
    """Return the files in `folder` that patchq wrote, by their entry's key."""
    found: dict[str, list[Path]] = {}
    for path in sorted(folder.iterdir()):
        if (match := disk.OWN_FILE.fullmatch(path.name)) and path.is_file() and not path.is_symlink():
            with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
                if path.suffix == ".lock" or container.MAGIC.startswith(file.read(len(container.MAGIC))):
                    found.setdefault(match[1], []).append(path)
    return found
