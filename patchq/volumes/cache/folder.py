"""A folder of preprocessed volumes, shared by every process that is given it."""

from __future__ import annotations

import contextlib
import hashlib
import os
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from patchq.core import system
from patchq.core.machine import pretty_size
from patchq.core.records import Volume
from patchq.core.visit_log import VisitLog
from patchq.volumes.cache import container, disk, locks
from patchq.volumes.cache.container import Bytes, Container, Identity
from patchq.volumes.cache.notes import USE_NOTED_EVERY
from patchq.volumes.cache.room import NoRoom, Room

_KEPT_MAPPED = 128


@dataclass(eq=False)
class CacheEntry:
    """One subject after the cached steps, mapped from its file."""

    key: str
    path: Path
    file: Container
    volume: Volume
    used: float
    """The latest time of use that is recorded in the folder."""
    indexes: dict[str, Any] = field(default_factory=dict)
    was_in_memory: bool = False
    """Whether the latest visit found all its boxes in the page cache."""

    @property
    def is_compressed(self) -> bool:
        return "packed" in self.file.value


class Cache:
    """Opens, locks and stores the entries of one folder, and keeps the latest ones mapped."""

    def __init__(self, folder: Path, compression: bool | None = False, room: Room | None = None) -> None:
        """Use a folder. If `compression` is None, both kinds of entries are read, and plain ones are written."""
        self.folder, self.compression, self.room = folder, compression, room
        self._has_failed = self._is_full = self._was_prepared = False
        self.is_at_limit = False
        """Whether the latest entry did not fit in the `room`."""
        self._locked_key = ""
        self._refused_sizes: dict[str, int] = {}
        self._folder_lock: Callable[[], object] | None = None
        """Releases the lock by which a job without a limit keeps other jobs from evicting."""
        self.damaged: set[Identity] = set()
        """The entries that have a damaged block, and that could not be replaced because they were mapped."""
        self._mapped: OrderedDict[str, CacheEntry] = OrderedDict()

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, (self.folder, self.compression, self.room)

    @property
    def writable(self) -> bool:
        """Whether a new entry can be stored, as far as the latest attempt has shown."""
        return not (self._has_failed or self._is_full or self.is_at_limit)

    def path(self, name: str) -> Path:
        return self.folder / f"{name}.patchq"

    def keys(self, key: str) -> list[str]:
        """Return the names that an entry with this key may have. A new entry gets the first."""
        if self.compression is False:
            return [key]
        compressed = hashlib.sha256(f"{key} compressed".encode()).hexdigest()[:40]
        return [compressed] if self.compression else [key, compressed]

    def open(self, key: str, decode: Callable[[Container], Volume], private: bool) -> CacheEntry | None:
        """Open an entry.

        A `private` one gets its own copy-on-write mapping, for code that may change voxels in place.
        """
        known = None if private else self._mapped.pop(key, None)
        if known and container.identity_of(known.path) == known.file.identity not in self.damaged:
            return self._mapped.setdefault(key, _note_use(known))
        if (file := container.read(path := self.path(key))) is None or file.identity in self.damaged:
            return None
        if not self._was_prepared:  # An earlier release has left its entries open to other users.
            self._was_prepared = True
            disk.prepare(self.folder)
        if self.room is None and self._folder_lock is None and (descriptor := system.shared_lock(self.folder)):
            self._folder_lock = weakref.finalize(self, system.unlock, descriptor, os.getpid())
        entry = _note_use(CacheEntry(key, path, file, decode(file), used=file.identity[2] / 1e9))
        if not private:
            self._mapped[key] = entry
            if len(self._mapped) > _KEPT_MAPPED:
                self._mapped.popitem(last=False)
        return entry

    def close(self) -> None:
        """Let jobs with a limit evict this cache's entries, until the next one is opened."""
        self._mapped.clear()
        release, self._folder_lock = self._folder_lock, None
        if release is not None:
            release()

    @contextlib.contextmanager
    def locked(self, key: str, log: VisitLog) -> Iterator[None]:
        """Keep other processes from building the same entry during this block, if the file system has locks."""
        self._locked_key, self.is_at_limit = key, self.room is not None and self.room.usable <= 0
        if not (self._has_failed or self.is_at_limit):
            with self._warning_if_it_fails(log):
                disk.prepare(self.folder)
                self._check_room(0, log)
                self.is_at_limit = self.room is not None and not self.room.make(self._refused_sizes.get(key, 0))
        with locks.holding(self.path(key), locks.PATIENCE if self.writable else 0) as is_free:
            if self.writable and not is_free:
                log.warnings.append(
                    f"Another process has held a lock in the cache {self.folder} for {locks.PATIENCE:g} s, so the "
                    "entry is built here too. If that is a job which was stopped, resume or end it."
                )
            yield

    def store(
        self,
        name: str,
        value: Any,
        blobs: list[Bytes],
        log: VisitLog,
        unusable: Identity | None,
        checked_in_use: Collection[int] = (),
    ) -> None:
        """Write a file. `unusable` is the identity that the file had before it was found to be missing or broken."""
        if self._has_failed or self._is_full or not self._check_room(sum(blob.nbytes for blob in blobs), log):
            return
        # The file is not found if the cache is cleared at this moment, which is no reason to stop writing.
        with self._warning_if_it_fails(log), contextlib.suppress(FileNotFoundError):
            try:
                container.write(self.path(name), value, blobs, checked_in_use, unusable, self.room)
            except NoRoom as error:
                self._note_refusal(error.args[0], log)
            except OSError as error:
                if unusable is None or not system.is_in_use(error, self.path(name)):
                    raise
                self.damaged.add(unusable)

    def _note_refusal(self, size: int, log: VisitLog) -> None:
        assert self.room is not None
        self._refused_sizes[self._locked_key], self.is_at_limit = size, True
        if size > self.room.usable:
            log.warnings.append(
                f"A subject is larger than the whole cache_limit of {pretty_size(self.room.limit)}, so it is "
                'preprocessed at every visit. The limit is in bytes, or text such as "200GB".'
            )

    def _check_room(self, size: int, log: VisitLog) -> bool:
        self._is_full = not disk.has_room(self.folder, size)
        if self._is_full:
            log.warnings.append(
                f"The disk of the cache in {self.folder} is nearly full, and the cache leaves a reserve free. Its "
                "entries are still used, and other subjects are preprocessed at every visit until there is room. Free "
                "some space, or pass cache_compression=True."
            )
        return not self._is_full

    @contextlib.contextmanager
    def _warning_if_it_fails(self, log: VisitLog) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._has_failed = True
            log.warnings.append(
                f"Cannot write to the cache in {self.folder} ({error.strerror or error}). "
                "Its entries are still used, and other subjects are preprocessed at every visit. "
                "Free some space, or choose another cache_dir."
            )


def _note_use(entry: CacheEntry) -> CacheEntry:
    """Record an entry's use in a separate file.

    The entry's own time must show edits, and access times are unreliable.
    """
    if (now := time.time()) - entry.used > USE_NOTED_EVERY:
        entry.used, mark = now, Path(f"{entry.path}.used")
        with contextlib.suppress(OSError):
            if not mark.exists() or now - mark.stat().st_mtime > USE_NOTED_EVERY:
                mark.unlink(missing_ok=True)  # It may be another user's.
                disk.create(mark).close()
    return entry
