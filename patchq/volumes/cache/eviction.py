"""Remove the entries that no running job can use, when a cache has reached its limit.

An epoch visits each subject once, in a new order. So keeping what is there gives the best hit rate, and replacing the
least recently used entry would give far less.
"""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections import defaultdict
from pathlib import Path

from patchq.core import system
from patchq.volumes.cache import claims, container, disk, locks

_DIGEST = re.compile(r"\(([0-9a-f]{8})(, compressed)?\)$")
_QUICK, _SEARCHING_SHARE = 0.05, 0.02  # A search that takes over 0.05 s and finds nothing gets 2% of the time.


class Evictor:
    """Frees space in one folder."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._next_search = folder, 0.0
        self._marks: dict[str, int | None] = {}

    def free(self, size: int) -> bool:
        """Try to remove `size` bytes, the longest unused first. Return whether anything was removed."""
        if (began := time.monotonic()) < self._next_search or system.has_shared_lock(self._folder):
            return False  # A job without a limit has no claims, and locks the whole folder instead.
        groups: dict[str, list[Path]] = defaultdict(list)
        for match in filter(None, map(disk.OWN_FILE.fullmatch, os.listdir(self._folder))):
            groups[match[1]].append(self._folder / match[0])
        files = [path for paths in groups.values() for path in paths]
        claimed = claims.claimed_in(path for path in files if path.suffix == claims.ENDING)
        freed = sum(_remove_if_left(path) for path in files if path.suffix == ".part")
        entries = [key for key, paths in groups.items() if any(path.suffix == ".patchq" for path in paths)]
        unclaimed = [key for key in entries if not claimed.holds(key, None) and self._may_go(key, claimed)]
        for key in sorted(unclaimed, key=lambda key: disk.last_use(disk.stats_of(groups[key]))):
            if freed >= size:
                break
            with locks.holding(self._folder / f"{key}.patchq", 0) as is_free:
                freed += sum(_removed(path) for path in groups[key] if is_free and path.suffix in (".patchq", ".used"))
        if not freed and (seconds := time.monotonic() - began) > _QUICK:
            self._next_search = began + seconds / _SEARCHING_SHARE
        return freed > 0

    def _may_go(self, key: str, claimed: claims.Claimed) -> bool:
        if key not in self._marks:
            file = container.read(self._folder / f"{key}.patchq", verify=False)
            value = {} if file is None else file.value
            if "shapes" in value:  # The index of a store is small, and takes long to make.
                return False
            digest = _DIGEST.search(value.get("transform", ""))
            self._marks[key] = digest and claims.mark_of(digest[1], value["sources"])
        return not claimed.holds(key, self._marks[key])


def _remove_if_left(part: Path) -> int:
    """Remove an unfinished file if its writer has been killed."""
    with contextlib.suppress(OSError), open(part, "r+b") as file:
        return _removed(part) if system.try_to_lock(file.fileno()) else 0
    return 0


def _removed(path: Path) -> int:
    with contextlib.suppress(OSError):
        size = path.stat().st_size
        path.unlink()
        return size
    return 0
