"""The last stage: a batch is handed to the caller, and only then does its position count."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any

from patchq.pipeline.chain import Batch, Request
from patchq.pipeline.notices import ON_A_THREAD, Notices
from patchq.pipeline.setup import Setup
from patchq.plan.clock import Clock
from patchq.stats import Stats, Tally


class Progress:
    """What outlasts a pass on the trainer's side: the clock, the latest figures, and the warnings already given."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.stats = Stats()
        self.notices = Notices()


class Delivery:
    """Hands over one pass's batches. Making one begins the pass."""

    def __init__(self, progress: Progress, setup: Setup, request: Request, *, is_cursor: bool, verbose: bool) -> None:
        self._progress, self._setup, self._verbose = progress, setup, verbose
        start, clock = request.start, progress.clock
        self._pass = clock.begin(start, request.length, None if is_cursor else request.batching.size)
        self._tally = Tally(start.epoch, setup.workers, cached=setup.maker.source.cache is not None)
        self._stats = progress.stats = Stats(self._tally)
        progress.notices.before_pass(setup, start.epoch, request.schedule.length, clock.abandoned)

    def is_under_way(self, setup: Setup, clock: Clock) -> bool:
        """Whether the pass is unfinished, and nothing has happened to the queue since its last patch."""
        return setup is self._setup and clock.continues(self._pass)

    def hand_over(self, batches: Iterable[Batch]) -> Iterator[Any]:
        """Yield each batch's content, or raise its error."""
        try:
            asked_at = time.perf_counter()
            for batch in batches:
                self._commit(batch, asked_at)
                yield batch.content
                asked_at = time.perf_counter()
            self._pass.exhausted = True
        finally:
            self._pass.closed = True

    def _commit(self, batch: Batch, asked_at: float) -> None:
        progress, served = self._progress, self._pass.served
        if batch.metrics is not None:
            self._tally.metrics.add(batch.metrics)
            while self._tally.metrics.warnings:
                progress.notices.warn(self._tally.metrics.warnings.pop(0))
            for subject, warning in batch.metrics.skipped.items():
                progress.notices.warn(warning, ("skipped", subject))
        if not self._setup.workers and threading.current_thread() is not threading.main_thread():
            progress.notices.warn(ON_A_THREAD)
        if batch.error is not None:
            raise batch.error
        progress.clock.commit(self._pass, batch.position)
        progress.stats = self._stats
        self._tally.record(self._pass.served - served, asked_at, min(1.0, batch.ready / self._setup.max_length))
        if self._verbose and self._pass.complete:  # Lightning stops at len(), so nothing after the last yield runs.
            print(self._stats)


def one_by_one(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Split lists of subjects, so that each subject is delivered with a position of its own."""
    for batch in batches:
        if batch.error is not None:
            yield batch
            return
        subjects, metrics = batch.content[::-1], batch.metrics
        while subjects:
            yield batch._replace(content=subjects.pop(), position=batch.position.after(-len(subjects)), metrics=metrics)
            metrics = None
