"""The last stage: a batch is handed to the caller, and only then does its position count."""

from __future__ import annotations

import dataclasses
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from patchq.pipeline import notices
from patchq.pipeline.chain import Batch, Batching, Request
from patchq.pipeline.passes import Passes
from patchq.pipeline.resume import Terms
from patchq.pipeline.setup import Setup
from patchq.plan.clock import Clock
from patchq.plan.position import Position
from patchq.stats import Stats, Tally

Stages = Callable[[Iterator[Batch]], Iterator[Batch]]
"""What a caller does to batches in the trainer's process before they are delivered."""


class Delivery:
    """Hands over one pass's batches. Making one begins the pass."""

    def __init__(
        self, passes: Passes, setup: Setup, start: Position, batching: Batching, *, is_cursor: bool, verbose: bool
    ) -> None:
        self._passes, self._setup, self._verbose = passes, setup, verbose
        setup.require_working_sampler()
        start = start.on(setup.planner.world.size)
        if setup.planner.order is not None:
            setup.planner.order.announce(start.keyed_epoch)
        terms = Terms(setup, start) if start.at_start else passes.loaded_terms(setup, start)
        self._request = Request(terms.schedule, start, batching)
        passes.notices.before_pass(setup, start, terms.schedule.length, self._request.length)
        self._pass = passes.clock.begin(start, self._request.length, None if is_cursor else batching.size)
        self._pass.terms = terms
        self._tally = Tally(
            start.epoch, setup.workers, cached=setup.maker.source.cache is not None, remedies=setup.remedies
        )
        self._stats = passes.stats = Stats(self._tally)
        passes.notices.about_clock(setup, passes.clock)

    def is_under_way(self, setup: Setup, clock: Clock) -> bool:
        """Whether this cursor can go on. New weights, or a new length, wait for its next epoch."""
        return setup.maker is self._setup.maker and clock.continues(self._pass)

    def hand_over(self, stages: Stages) -> Iterator[Any]:
        """Yield each batch's content, or raise its error."""
        passes, pass_ = self._passes, self._pass
        batches = stages(passes.server.batches(self._setup, self._request))
        try:
            while True:
                asked_at = time.perf_counter()
                with passes.lock:
                    if self._outgrows_a_peek() and not self.claim():
                        batches = stages(passes.server.batches(self._setup, self._request))
                    if (batch := next(batches, None)) is None:
                        return self.finish()
                    self._commit(batch, asked_at)
                yield batch.content
        finally:
            pass_.closed = True

    def claim(self) -> bool:
        """Make the pass more than a peek. False if that has moved it to another round."""
        pass_, planner = self._pass, self._setup.planner
        if pass_.follows_unfinished_pass and planner.ranks_need_one_epoch:
            self._passes.notices.warn(notices.out_of_step(planner.world.rank, pass_.start.epoch), "out of step")
        if self._passes.clock.claim(pass_):
            return True
        pass_.terms = Terms(self._setup, pass_.start)
        start = pass_.start.after(pass_.served)
        self._request = dataclasses.replace(self._request, schedule=pass_.terms.schedule, start=start)
        pass_.length = pass_.served + self._request.length
        return False

    def finish(self) -> None:
        """Note that the caller has had all that it is due."""
        self._pass.exhausted = True

    def _outgrows_a_peek(self) -> bool:
        pass_ = self._pass
        is_due = pass_.batch_size is not None and pass_.served >= pass_.batch_size
        return is_due and not (pass_.has_claim or pass_.complete)

    def _commit(self, batch: Batch, asked_at: float) -> None:
        passes, served = self._passes, self._pass.served
        if batch.metrics is not None:
            self._tally.metrics.add(batch.metrics)
            while self._tally.metrics.warnings:
                passes.notices.warn(self._tally.metrics.warnings.pop(0))
            for subject, warning in batch.metrics.skipped.items():
                passes.notices.warn(warning, ("skipped", subject))
        if not self._setup.workers and threading.current_thread() is not threading.main_thread():
            passes.notices.warn(notices.ON_A_THREAD)
        if batch.error is not None:
            raise batch.error
        passes.clock.commit(self._pass, batch.position)
        passes.stats = self._stats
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
