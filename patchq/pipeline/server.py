"""Passes over a queue, and the one feed that they share."""

from __future__ import annotations

import logging
import os
import time
import warnings
from collections.abc import Callable, Iterator
from typing import TypeVar

import torchio as tio

from patchq.errors import SubjectError
from patchq.pipeline import notices
from patchq.pipeline.feed import LocalFeed
from patchq.pipeline.memory import require_room
from patchq.pipeline.setup import Setup
from patchq.pipeline.stream import Feed, Skipper, Stream
from patchq.pipeline.worker_feed import Held, WorkerFeed
from patchq.plan.clock import Clock, Position
from patchq.stats import Stats

T = TypeVar("T")


class Server:
    """What outlasts a pass: the clock, the workers, and the warnings already given."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.stats = Stats()
        self.stream: Stream | None = None
        self.sized = False
        """Whether a patch from the present feed has shown that the buffer fits."""
        self._lengths: set[int] = set()
        self._noticed: Setup | None = None
        self._feed: tuple[Setup, Feed] | None = None
        self._owner = os.getpid()
        self._said: set[object] = set()

    def feed(self, setup: Setup) -> Feed:
        # A fork of the trainer inherits the pipes, but the workers are not its own.
        if self._feed is None or self._feed[0] is not setup or self._owner != os.getpid():
            self.close()
            if setup.workers:
                feed: Feed = WorkerFeed(setup.maker, setup.workers, setup.max_length, setup.prefetch, setup.options)
            else:
                feed = LocalFeed(setup.maker)
            self._feed, self._owner = (setup, feed), os.getpid()
        return self._feed[1]

    def close(self) -> None:
        if self._feed is not None:
            self._feed[1].close()
        self._feed, self.stream, self.sized = None, None, False

    def warn(self, message: str, topic: object = None) -> None:
        """Warn once for each topic, which is the message unless it is given."""
        if (topic := topic or message) not in self._said:
            self._said.add(topic)
            warnings.warn(message, stacklevel=2)

    def log_cache(self, setup: Setup) -> None:
        for level, message in notices.about_cache(setup):
            if message not in self._said:
                self._said.add(message)
                logging.getLogger("patchq").log(level, "%s", message)

    def give_notices(self, setup: Setup, epoch: int, length: int) -> None:
        """Say what the user should know before a pass's first patch."""
        if self._noticed is not setup:
            self._noticed, self._lengths = setup, set()
            self.log_cache(setup)
        self._lengths.add(length)
        for topic, message in notices.about_epoch(setup, epoch, self._lengths, self.clock.abandoned, self._said):
            self.warn(message, topic)


class Pass:
    """One walk through an epoch.

    The stream is a function of the position, so a pass that loses the feed, to a peek or to `close()`, takes
    it back where it was.
    """

    def __init__(
        self,
        server: Server,
        setup: Setup,
        start: Position,
        batch_size: int | None,
        drop_last: bool,
        verbose: bool,
    ) -> None:
        self._server, self.setup, self._verbose = server, setup, verbose
        start = start.on(setup.planner.world.size)
        if setup.planner.order is not None:
            setup.planner.order.announce(start.epoch)
        self._schedule = setup.schedule(start)
        length = max(0, self._schedule.length - start.delivered)
        self.lap = server.clock.begin(start, length - length % (batch_size or 1) * drop_last, batch_size)
        self._taken = 0
        self._stream: Stream | None = None
        self._stats = server.stats = Stats(start.epoch, setup.workers, setup.maker.source.cache is not None)
        skips = setup.arguments.on_error == "skip"
        self._skipper = Skipper(self._schedule, self._stats, server.warn) if skips else None
        server.give_notices(setup, start.epoch, self._schedule.length)

    def serve(self, count: int, gather: Callable[[Iterator[tio.Subject], int], T], early: bool = False) -> Iterator[T]:
        """Yield what `gather` makes of each `count` borrowed patches. `early` gathers one step ahead."""
        steps = self._gathered(count, gather)
        try:
            asked_at = time.perf_counter()
            upcoming = next(steps, None) if early else None
            while step := upcoming if early else next(steps, None):
                upcoming = next(steps, None) if early else None
                self._deliver(step[0], asked_at)
                yield step[1]
                asked_at = time.perf_counter()
            self.lap.exhausted = True
        finally:
            self.lap.closed = True

    def _gathered(self, count: int, gather: Callable[[Iterator[tio.Subject], int], T]) -> Iterator[tuple[int, T]]:
        while size := min(count, self.lap.length - self._taken):
            try:
                gathered = gather(self._borrow(size), size)
            except BaseException:
                self._server.close()  # It may have been interrupted anywhere.
                raise
            yield size, gathered
            del gathered

    def _borrow(self, count: int) -> Iterator[tio.Subject]:
        server, start = self._server, self.lap.start
        self._feed = feed = server.feed(self.setup)
        if self._stream is None or server.stream is not self._stream:
            planner = self.setup.planner
            ahead = feed.reads_ahead and planner.predictable
            visits = planner.schedule(Position(start.epoch + 1)).after(0).visits if ahead else []
            if server.stream is not None:
                server.stream.buffer.clear()
            server.stream = self._stream = Stream(feed, self._schedule, start.delivered + self._taken, visits)
        for _ in range(count):
            held = self._stream.pop(self._take)
            yield held.patch
            feed.release(held)
            self._taken += 1

    def _take(self) -> Held:
        metrics = self._stats._metrics
        while True:
            try:
                held = self._feed.take(metrics)
                break
            except SubjectError as error:
                if self._skipper is None:
                    raise
                self._feed.replace(self._skipper.stand_in(self._feed.unfinished(), error))
        while metrics.warnings:
            self._server.warn(metrics.warnings.pop(0))
        if not self._server.sized:
            if not held.mapped:
                require_room(self.setup, self._schedule, held.patch)
            self._server.sized = True
            self._feed.widen()
        return held

    def _deliver(self, count: int, asked_at: float) -> None:
        self._server.clock.count(self.lap, count)
        self._server.stats = self._stats
        self._stats._record(count, asked_at, min(1.0, self._feed.ready / self.setup.max_length))
        if self._verbose and self.lap.complete:  # Lightning stops at len(), so nothing after the last yield runs.
            print(self._stats)
