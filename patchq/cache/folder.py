"""A folder of preprocessed volumes, shared by every process that is given it."""

from __future__ import annotations

import contextlib
import os
import re
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from patchq.cache import container
from patchq.cache.container import Bytes, Container
from patchq.records import Volume
from patchq.stats import Metrics

_KEPT_MAPPED = 128
_OWN_FILE = re.compile(r"([0-9a-f]{40})(\.[0-9a-f]{16})?\.patchq(\.part|\.lock)?")


@dataclass(eq=False)
class CacheEntry:
    """One subject after the head, mapped from its file."""

    key: str
    path: Path
    file: Container
    volume: Volume
    indexes: dict[str, Any] = field(default_factory=dict)


class Cache:
    """Opens, locks and stores the entries of one folder, and keeps the latest ones mapped."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.writable = True
        self._mapped: OrderedDict[str, CacheEntry] = OrderedDict()

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, (self.folder,)

    def path(self, name: str) -> Path:
        return self.folder / f"{name}.patchq"

    def open(self, key: str, decode: Callable[[Container], Volume], private: bool) -> CacheEntry | None:
        """A `private` entry has its own copy-on-write mapping, for code that may change voxels in place."""
        if not private and (known := self._mapped.pop(key, None)):
            with contextlib.suppress(OSError):
                if container.identity_of(known.path) == known.file.identity:
                    return self._mapped.setdefault(key, known)
        if (file := container.read(path := self.path(key))) is None:
            return None
        entry = CacheEntry(key, path, file, decode(file))
        if not private:
            self._mapped[key] = entry
            if len(self._mapped) > _KEPT_MAPPED:
                self._mapped.popitem(last=False)
        return entry

    @contextlib.contextmanager
    def locked(self, key: str, metrics: Metrics) -> Iterator[None]:
        """Hold the right to write `key` and its indexes. The system frees a killed holder's lock."""
        with contextlib.ExitStack() as stack:
            if self.writable:
                with self._forgiving(metrics):
                    self.folder.mkdir(parents=True, exist_ok=True)
                    stack.enter_context(FileLock(f"{self.path(key)}.lock").acquire(poll_interval=0.02))
            yield

    def store(self, name: str, value: Any, blobs: list[Bytes], metrics: Metrics) -> None:
        if self.writable:
            # The file is not found if the cache is cleared at this moment, which is no reason to stop writing.
            with self._forgiving(metrics), contextlib.suppress(FileNotFoundError):
                container.write(self.path(name), value, blobs)

    @contextlib.contextmanager
    def _forgiving(self, metrics: Metrics) -> Iterator[None]:
        try:
            yield
        except (OSError, NotImplementedError) as error:
            self.writable = False
            metrics.warnings.append(
                f"Cannot write to the cache in {self.folder} ({getattr(error, 'strerror', None) or error}). "
                "Its entries are still used, and other subjects are preprocessed at every visit. "
                "Free some space, or choose another cache_dir."
            )


def survey(folder: Path) -> list[tuple[str, int, str]]:
    """Each entry's key, its bytes with its indexes, and the files that it was made from."""
    rows = []
    for key, paths in _own_files(folder).items():
        with contextlib.suppress(FileNotFoundError):
            if size := sum(map(os.path.getsize, paths)):
                file = container.read(Cache(folder).path(key))
                source = "(unfinished or broken)" if file is None else ", ".join(file.value["sources"])
                rows.append((key, size, source or "(a subject in memory)"))
    return sorted(rows, key=lambda row: row[2])


def clear(folder: Path) -> tuple[int, int]:
    """Remove all entries but those being written. Returns how many went, and their bytes."""
    entries = freed = 0
    for key, paths in _own_files(folder).items():
        entry = Cache(folder).path(key)
        lock = Path(f"{entry}.lock")
        with contextlib.suppress(Timeout), FileLock(lock, timeout=0):
            for path in [*paths, lock]:
                with contextlib.suppress(FileNotFoundError):
                    size = os.path.getsize(path)
                    path.unlink()
                    entries, freed = entries + (path == entry), freed + size
    return entries, freed


def _own_files(folder: Path) -> dict[str, list[Path]]:
    """The files in `folder` that patchq wrote, by their entry's key."""
    found: dict[str, list[Path]] = {}
    for path in sorted(folder.iterdir()):
        if (match := _OWN_FILE.fullmatch(path.name)) and path.is_file() and not path.is_symlink():
            with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
                if match[3] == ".lock" or container.MAGIC.startswith(file.read(len(container.MAGIC))):
                    found.setdefault(match[1], []).append(path)
    return found
