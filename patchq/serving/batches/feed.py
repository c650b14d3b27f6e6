"""The first stage of the chain: a feed turns visits into patches, in the plan's order."""

from __future__ import annotations

import itertools
import time
from collections import deque
from collections.abc import Iterator
from typing import Protocol

from patchq.core.records import Patch
from patchq.core.visit_log import VisitLog
from patchq.patches.maker import PatchMaker
from patchq.patches.modes import CachedCrops, open_visit
from patchq.plan.visits import Visit, Visits
from patchq.serving.budget import LARGEST_JOB
from patchq.volumes.foresight import VISITS_AHEAD


class Feed(Protocol):
    """Makes patches, in this process or in workers. A patch keeps no volume in memory, except a mapped cache entry."""

    @property
    def ready(self) -> int:
        """The number of patches that are made and not yet released."""

    def start(self, visits: Visits) -> None:
        """Start on `visits`, and drop the work on any other visits."""

    def take(self, log: VisitLog) -> Patch:
        """Return the next patch. After a `SubjectError`, call `unfinished` and `replace` to continue."""

    def release(self) -> None:
        """Note that a patch has left the buffer, which makes room for another."""

    def fill_buffer(self) -> None:
        """Work as far ahead as the buffer allows, now that it is known to fit in memory."""

    def unfinished(self) -> Visit:
        """Return the part of the current visit that has not been taken."""

    def replace(self, visit: Visit) -> None:
        """Make the patches of `visit` in place of those of the unfinished visit."""


class LocalFeed:
    """The feed of a queue without workers: it makes each patch when it is taken."""

    def __init__(self, maker: PatchMaker) -> None:
        self._maker = maker
        self.start(Visits(()))

    def start(self, visits: Visits) -> None:
        self._visits = (visit for visit in visits if visit.numbers)
        self._next_visits: deque[Visit] = deque()
        self._visit: Visit | None = None
        self._patches: Iterator[Patch] | None = None
        self._taken = 0
        self.ready = 0

    def take(self, log: VisitLog) -> Patch:
        visit = self._visit = self._visit or self._next_visit()
        if self._patches is None:
            self._patches = self._make(visit, log)
        patch = next(self._patches)
        self._taken += 1
        self.ready += 1
        if self._taken == len(visit.numbers):
            self._visit, self._patches, self._taken = None, None, 0  # This lets the volume go.
        return patch

    def release(self) -> None:
        self.ready -= 1

    def unfinished(self) -> Visit:
        assert self._visit is not None
        return self._visit._replace(numbers=self._visit.numbers[self._taken :])

    def replace(self, visit: Visit) -> None:
        self._visit, self._patches, self._taken = visit, None, 0

    def close(self) -> None:
        self.start(Visits(()))

    def fill_buffer(self) -> None:
        """Do nothing, since this feed makes no patch ahead."""

    def _next_visit(self) -> Visit:
        self._next_visits += itertools.islice(self._visits, 1 + VISITS_AHEAD - len(self._next_visits))
        self._maker.source.foresight.expect(self._next_visits)
        return self._next_visits.popleft()

    def _make(self, visit: Visit, log: VisitLog) -> Iterator[Patch]:
        opened = open_visit(self._maker, visit, log)
        # A patch transform's result has voxels of its own already, and so has a crop that is cut.
        may_be_views = not isinstance(opened, CachedCrops) and self._maker.patch_transform is None
        for first in range(0, len(visit.numbers), LARGEST_JOB):
            for patch in opened.patches(visit.numbers[first : first + LARGEST_JOB], log):
                if may_be_views and not (patch.is_cut and patch.start is not None):
                    began, patch = time.perf_counter(), patch.copy()
                    log.seconds["sample"] += time.perf_counter() - began  # `timing` costs more than a small copy.
                yield patch
