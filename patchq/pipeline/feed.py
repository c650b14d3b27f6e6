"""The feed of a queue without workers: it makes each patch when it is asked for."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

import torchio as tio

from patchq.pipeline.worker_feed import LARGEST_JOB, Held
from patchq.plan.schedule import Visit
from patchq.stats import Metrics
from patchq.visits.maker import Maker


class LocalFeed:
    """Has the methods of `WorkerFeed`, which describes them."""

    reads_ahead = False

    def __init__(self, maker: Maker) -> None:
        self._maker = maker
        self.start([], [])

    def start(self, visits: list[Visit], ahead: list[Visit]) -> None:
        self._visits = deque(visits)
        self._patches: Iterator[tuple[tio.Subject, bool]] | None = None
        self._taken = self.ready = 0

    def widen(self) -> None:
        pass

    def take(self, metrics: Metrics) -> Held:
        self._patches = self._patches or self._cut(self._visits[0], metrics)
        patch, mapped = next(self._patches)
        self._taken, self.ready = self._taken + 1, self.ready + 1
        if self._taken == len(self._visits[0].numbers):
            self._visits.popleft()
            self._patches, self._taken = None, 0  # This lets the volume go.
        return Held(patch, None, mapped)

    def release(self, held: Held) -> None:
        self.ready -= 1

    def unfinished(self) -> Visit:
        return self._visits[0]._replace(numbers=self._visits[0].numbers[self._taken :])

    def replace(self, visit: Visit) -> None:
        self._visits[0], self._patches, self._taken = visit, None, 0

    def close(self) -> None:
        self.start([], [])

    def _cut(self, visit: Visit, metrics: Metrics) -> Iterator[tuple[tio.Subject, bool]]:
        cutter = self._maker.open(visit, metrics)
        for first in range(0, len(visit.numbers), LARGEST_JOB):
            for patch in cutter.patches(visit.numbers[first : first + LARGEST_JOB], metrics, lasting=True):
                yield patch, cutter.direct
