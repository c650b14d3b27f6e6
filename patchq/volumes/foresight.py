"""Download the files of the visits that come next, while the present one is worked on."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from patchq.core.errors import SubjectError
from patchq.core.visit_log import VisitLog
from patchq.data.datasets.catalogue import Catalogue
from patchq.data.files import watching
from patchq.data.files.remote import storage
from patchq.data.files.remote.downloads import Download, is_downloaded, using
from patchq.data.files.remote.urls import Url
from patchq.plan.visits import Visit
from patchq.volumes.entries import EntryStore

VISITS_AHEAD = 6
BYTES_AHEAD = 512 << 20
"""The most that one process downloads for later visits. The next visit is downloaded whatever its size."""
_ENOUGH_VISITS, _ENOUGH_BYTES = 3, 32 << 20
"""Many small files must be under way to hide their latency. A few large ones fill the network."""
_STARTED_AT_ONCE = 8 << 20  # Otherwise a pass's first visit would share the network with all that follow it.


@dataclass
class _Coming:
    """The downloads of one subject that is about to be visited."""

    visit: Visit
    downloads: dict[Url, Download]
    started: int | None = None
    """The bytes that are being downloaded, or None until it is known whether they are needed."""

    @property
    def size(self) -> int | None:
        """The bytes of its files, or None if it has no URLs or their sizes are not known."""
        sizes = [download.size for download in self.downloads.values()]
        return None if None in sizes or not sizes else sum(filter(None, sizes))

    def close(self, *, waits: bool = True) -> None:
        for download in self.downloads.values():
            download.close(waits=waits)


class Foresight:
    """Holds one process's downloads. A subject that has a cache entry is only asked for its version."""

    def __init__(self, catalogue: Catalogue, entries: EntryStore | None) -> None:
        self._catalogue, self._entries = catalogue, entries
        self._of_processes: dict[int, dict[int, _Coming]] = {}
        self._present: int | None = None
        self._was_cached: set[int] = set()

    def __reduce__(self) -> tuple[object, ...]:
        return Foresight, (self._catalogue, self._entries)

    @property
    def has_downloads(self) -> bool:
        paths = (path for index in range(len(self._catalogue.subjects)) for path in self._catalogue.paths(index))
        return bool(storage.known) and any(map(is_downloaded, paths))

    @property
    def _coming(self) -> dict[int, _Coming]:
        """This process's downloads, by subject. Those that a fork has inherited would never end."""
        if (process := os.getpid()) not in self._of_processes:
            weakref.finalize(self, _drop, self._of_processes.setdefault(process, {}), ())
        return self._of_processes[process]

    def expect(self, visits: Iterable[Visit]) -> None:
        """Take note of the visits that this process makes next, in order, and forget any others."""
        if not storage.known:
            return
        wanted: dict[int, Visit] = {}
        for visit in islice(visits, 1 + VISITS_AHEAD):
            wanted.setdefault(visit.subject, visit)
        _drop(self._coming, wanted)
        for subject, visit in wanted.items():
            with contextlib.suppress(Exception):  # The visit itself will raise the error.
                self._coming[subject] = self._taken(visit)

    @contextlib.contextmanager
    def files_of(self, visit: Visit, log: VisitLog | None = None) -> Iterator[None]:
        """Keep a visit's downloads for a block, which may be inside another such block."""
        if not storage.known or self._present == visit.subject:
            yield
            return
        own = self._taken(visit)
        if any(download.has_failed for download in own.downloads.values()):
            own.close()  # That may have been long ago, while the trainer did something else.
            own = self._taken(visit)
        self._present = visit.subject
        try:
            with using(own.downloads):
                with (log or VisitLog()).timing("read"):
                    for url, download in own.downloads.items():
                        watching.note(url)  # A cache entry may stand for it.
                        with contextlib.suppress(SubjectError):  # Reading it raises that again.
                            download.look()
                    self._advance(own)
                yield
        finally:
            self._present = None
            own.close(waits=not self._coming)
        self._advance(None)

    def _taken(self, visit: Visit) -> _Coming:
        """Take a subject's downloads from those that are coming, or else ask for them now."""
        if visit.subject in self._coming:
            return self._coming.pop(visit.subject)
        urls = dict.fromkeys(filter(is_downloaded, self._catalogue.paths(visit.subject)))
        return _Coming(visit, {url: Download(url) for url in urls})

    def _advance(self, present: _Coming | None) -> None:
        """Start the downloads that are known to be needed and have room, the earliest first."""
        if present is not None and present.started is None and present.size is not None:
            self._start(present)
        waiting = list(self._coming.values())  # A signal handler may close the queue.
        before = taken = sum(coming.started or 0 for coming in waiting)
        for coming in (one for one in waiting if one.started is None and one.size is not None):
            if taken - before >= _STARTED_AT_ONCE or (taken and taken + (coming.size or 0) > BYTES_AHEAD):
                return
            if taken >= _ENOUGH_BYTES and sum(bool(one.started) for one in waiting) >= _ENOUGH_VISITS:
                return
            taken += self._start(coming)

    def _start(self, coming: _Coming) -> int:
        """Start a subject's downloads unless it is cached. Return their bytes."""
        coming.started = 0
        with contextlib.suppress(Exception), using(coming.downloads):  # The visit itself will raise the error.
            if not self._is_cached(coming.visit):
                for download in coming.downloads.values():
                    download.start()
                coming.started = coming.size or 0
        return coming.started

    def _is_cached(self, visit: Visit) -> bool:
        """Tell whether a subject has an entry. If the entry has gone since it was seen, its visit downloads it."""
        if visit.subject not in self._was_cached and self._entries is not None and self._entries.has(visit):
            self._was_cached.add(visit.subject)
        return visit.subject in self._was_cached


def _drop(coming: dict[int, _Coming], kept: Iterable[int]) -> None:
    for subject in coming.keys() - kept:
        coming.pop(subject).close()
