"""One pass over a queue. It fetches the batches, and counts a batch only when the caller receives it."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from patchq.chain.chain import Batch, Request
from patchq.config.setup import Setup
from patchq.passes.clock import Clock
from patchq.passes.epoch_settings import EpochSettings
from patchq.passes.notices import ON_A_THREAD, Notices, out_of_step
from patchq.passes.progress import Progress
from patchq.passes.runners import Runners
from patchq.stats import Stats, Tally

Stages = Callable[[Iterator[Batch]], Iterator[Batch]]
"""The steps that a loader applies to the batches in the trainer's process, such as collation and pinning."""


class Pass:
    """Owns one pass: its position, its frozen settings, its stats and its use of a runner. It begins when built."""

    def __init__(
        self, clock: Clock, runners: Runners, notices: Notices, settings: EpochSettings, request: Request, cursor: bool
    ) -> None:
        self._clock, self._runners, self._notices = clock, runners, notices
        self._setup, self._request = settings.setup, request
        setup, start = settings.setup, request.start
        notices.before_pass(setup, start, settings.schedule.length, request.length)
        self._tally = Tally(start.epoch, setup.workers, setup.maker.source.cache is not None, setup.remedies)
        batch_size = None if cursor else request.batching.size
        self._progress = Progress(start, request.length, batch_size, settings, Stats(self._tally))
        clock.begin(self._progress)
        notices.about_clock(setup, clock)

    def can_continue(self, setup: Setup) -> bool:
        """Tell whether this cursor can give another patch. New weights or a new length wait for its next epoch."""
        return setup.maker is self._setup.maker and self._clock.can_continue(self._progress)

    def deliver(self, stages: Stages) -> Iterator[Any]:
        """Yield the content of each batch, or raise the batch's error."""
        batches = stages(self._runners.batches(self._progress, self._setup, self._request))
        try:
            while True:
                asked_at = time.perf_counter()
                with self._runners.lock:
                    if self._progress.must_claim and not self.claim():
                        batches = stages(self._runners.batches(self._progress, self._setup, self._request))
                    if (batch := next(batches, None)) is None:
                        return self.finish()
                    self._commit(batch, asked_at)
                yield batch.content
        finally:
            self._clock.close(self._progress)
            self._runners.release(self._progress)

    def claim(self) -> bool:
        """Reserve the epoch for this pass. Return False if the pass had to move to a further round."""
        progress, planner = self._progress, self._setup.planner
        if progress.follows_unfinished_pass and planner.ranks_need_one_epoch:
            self._notices.warn(out_of_step(planner.world.rank, progress.start.epoch), "out of step")
        if self._clock.claim(progress):
            return True
        settings = EpochSettings(self._setup, progress.start)
        self._request = Request(settings.schedule, progress.start.after(progress.served), self._request.batching)
        self._clock.replan(progress, settings, self._request.length)
        return False

    def finish(self) -> None:
        """Record that the caller's loop has ended."""
        self._clock.finish(self._progress)

    def _commit(self, batch: Batch, asked_at: float) -> None:
        progress, served = self._progress, self._progress.served
        if batch.metrics is not None:
            self._tally.metrics.add(batch.metrics)
            while self._tally.metrics.warnings:
                self._notices.warn(self._tally.metrics.warnings.pop(0))
            for subject, warning in batch.metrics.skipped.items():
                self._notices.warn(warning, ("skipped", subject))
        if not self._setup.workers and threading.current_thread() is not threading.main_thread():
            self._notices.warn(ON_A_THREAD)
        if batch.error is not None:
            raise batch.error
        self._clock.commit(progress, batch.position)
        self._tally.record(progress.served - served, asked_at, min(1.0, batch.ready / self._setup.max_length))
        if progress.is_complete and self._notices.verbose:
            print(progress.stats)


def one_by_one(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Split each list of subjects, so that each subject is delivered with a position of its own."""
    for batch in batches:
        if batch.error is not None:
            yield batch
            return
        subjects, metrics = batch.content[::-1], batch.metrics
        while subjects:
            yield batch._replace(content=subjects.pop(), position=batch.position.after(-len(subjects)), metrics=metrics)
            metrics = None
