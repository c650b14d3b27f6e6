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


@dataclass
class _Coming:
    """The downloads of one subject that is about to be visited."""

    visit: Visit
    downloads: dict[Url, Download]
    started: int | None = None
    """The bytes that are being downloaded, or None until it is known whether they are needed."""

    def close(self) -> None:
        for download in self.downloads.values():
            download.close()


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
            own.close()
        self._advance(None)

    def _taken(self, visit: Visit) -> _Coming:
        """Take a subject's downloads from those that are coming, or else ask for them now."""
        if visit.subject in self._coming:
            return self._coming.pop(visit.subject)
        urls = dict.fromkeys(filter(is_downloaded, self._catalogue.paths(visit.subject)))
        return _Coming(visit, {url: Download(url) for url in urls})

    def _advance(self, present: _Coming | None) -> None:
        """Start the downloads that are known to be needed and have room, the earliest first."""
        if present is not None:
            self._start(present, room=float("inf"))
        taken = 0
        for coming in list(self._coming.values()):  # A signal handler may close the queue.
            if not self._start(coming, BYTES_AHEAD - taken if taken else float("inf")):
                return
            taken += coming.started or 0

    def _start(self, coming: _Coming, room: float) -> bool:
        """Start a subject's downloads unless it is cached. Return False if they must wait for room."""
        sizes = [download.size for download in coming.downloads.values()]
        if coming.started is not None or None in sizes or not sizes:
            return True
        if (size := sum(filter(None, sizes))) > room:
            return False
        coming.started = 0
        with contextlib.suppress(Exception), using(coming.downloads):
            if not self._is_cached(coming.visit):
                for download in coming.downloads.values():
                    download.start()
                coming.started = size
        return True

    def _is_cached(self, visit: Visit) -> bool:
        """Tell whether a subject has an entry. If the entry has gone since it was seen, its visit downloads it."""
        if visit.subject not in self._was_cached and self._entries is not None and self._entries.has(visit):
            self._was_cached.add(visit.subject)
        return visit.subject in self._was_cached


def _drop(coming: dict[int, _Coming], kept: Iterable[int]) -> None:
    for subject in coming.keys() - kept:
        coming.pop(subject).close()
