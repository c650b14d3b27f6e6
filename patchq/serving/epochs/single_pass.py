"""One pass over a queue. It fetches the batches, and counts a batch only when the caller receives it."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from patchq.core.stats import Stats, Tally
from patchq.serving.batches.chain import Batch, Request
from patchq.serving.epochs.clock import Clock
from patchq.serving.epochs.epoch_settings import EpochSettings
from patchq.serving.epochs.notices import ON_A_THREAD, Notices
from patchq.serving.epochs.peers import PassCheck
from patchq.serving.epochs.progress import Progress
from patchq.serving.epochs.runners import Runners
from patchq.serving.setup import Setup

Stages = Callable[[Iterator[Batch]], Iterator[Batch]]
"""The steps that a loader applies to the batches in the trainer's process, such as collation and pinning."""


class QueueParts(NamedTuple):
    """The objects that all passes of one queue share."""

    clock: Clock
    runners: Runners
    notices: Notices


class Pass:
    """Owns one pass: its position, its frozen settings, its stats and its use of a runner. It begins when built."""

    def __init__(
        self, parts: QueueParts, settings: EpochSettings, request: Request, check: PassCheck, cursor: bool
    ) -> None:
        self._clock, self._runners, self._notices = parts
        self._settings, self._setup, self._request, self._check = settings, settings.setup, request, check
        setup, start = settings.setup, request.start
        self._notices.before_pass(settings, request)
        self._tally = Tally(start.epoch, setup.workers, setup.maker.source.cache is not None, setup.remedies)
        batch_size, can_redraw = None if cursor else request.batching.size, not settings.planner.evaluation
        self._progress = Progress(
            start, request.length, batch_size, settings, Stats(self._tally), can_redraw=can_redraw
        )
        self._clock.begin(self._progress)

    def can_continue(self, setup: Setup) -> bool:
        """Tell whether this cursor can give another patch. New weights or a new length wait for its next epoch."""
        return setup.maker is self._setup.maker and self._clock.can_continue(self._progress)

    def deliver(self, stages: Stages) -> Iterator[Any]:
        """Yield the content of each batch, or raise the batch's error."""
        batches = stages(self._batches())
        try:
            while True:
                asked_at = time.perf_counter()
                with self._runners.lock:
                    self._check.before_batch()
                    if not self._progress.is_complete and self._clock.steer(self._progress):
                        self._replan()
                        batches = stages(self._batches())
                    if (batch := next(batches, None)) is None:
                        return self.finish()
                    self._commit(batch, asked_at)
                yield batch.content
        finally:
            self._clock.close(self._progress, was_alone=self._check.was_alone)
            self._runners.release(self._progress)

    def claim(self) -> None:
        """Reserve the round for this pass before its first batch."""
        self._clock.claim(self._progress)
        self._replan()

    def finish(self) -> None:
        """Record that the caller's loop has ended."""
        self._clock.finish(self._progress)

    def _batches(self) -> Iterator[Batch]:
        return self._runners.batches(self._progress, self._setup, self._request, self._following)

    def _following(self) -> Request | None:
        """Return the request for the next epoch, if it can be planned now and there are workers to begin on it."""
        planner = self._setup.planner
        if not (self._setup.workers and planner.predictable):
            return None
        start = planner.fitted(self._clock.after(self._progress.start))
        return Request(
            planner.redrawn(planner.schedule(start), start),
            start,
            self._request.batching.moved(self._request.schedule.length),
        )

    def _replan(self) -> None:
        """Continue from the start that the clock has given the pass."""
        progress = self._progress
        if progress.start.keyed_epoch != self._request.start.keyed_epoch:
            self._settings = EpochSettings(self._setup, progress.start)
        self._request = self._settings.request(progress.start.after(progress.served), self._request.batching)
        self._clock.replan(progress, self._settings, self._request.length)

    def _commit(self, batch: Batch, asked_at: float) -> None:
        progress, served = self._progress, self._progress.served
        if batch.log is not None:
            self._tally.log.add(batch.log)
            while self._tally.log.warnings:
                self._notices.warn(self._tally.log.warnings.pop(0))
            for subject, warning in batch.log.skipped.items():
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
        subjects, log = batch.content[::-1], batch.log
        while subjects:
            yield batch._replace(content=subjects.pop(), position=batch.position.after(-len(subjects)), log=log)
            log = None
