"""Where a queue's chain runs: in the trainer's process, or with workers in a process of its own."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Protocol

from patchq.pipeline.allocation import ReusedBytes, in_bytes, pinned_for
from patchq.pipeline.background import BackgroundRunner
from patchq.pipeline.batcher import Batcher
from patchq.pipeline.chain import Batch, Chain, Request
from patchq.pipeline.feed import LocalFeed
from patchq.pipeline.setup import Setup
from patchq.plan.position import Position
from patchq.visits.maker import PatchMaker


class Runner(Protocol):
    """Runs one set-up's chain."""

    def batches(self, request: Request, following: Request | None) -> Iterator[Batch]:
        """Turn to `request`, and be ready for the one that is likely to follow. Only the latest iterator works."""

    def stop(self) -> None:
        """End the runner's processes. This is safe at any moment, and the runner starts others if it is read again."""

    def close(self) -> None: ...


class LocalRunner:
    """Runs the chain in the trainer's process, a batch at a time as each is asked for."""

    def __init__(self, setup: Setup) -> None:
        self._feed = LocalFeed(setup.maker)
        self._chain = Chain(self._feed, Batcher(), setup.budget(), skips=setup.skips)
        self._allocate = in_bytes(ReusedBytes().allocate)

    def batches(self, request: Request, following: Request | None) -> Iterator[Batch]:
        device = request.batching.pinned_for
        return self._chain.batches(request, self._allocate if device is None else pinned_for(device))

    def stop(self) -> None:
        """There is no process to end."""

    def close(self) -> None:
        self._feed.close()


class _HeldRunner:
    """A runner, and the pass that it is turned to."""

    def __init__(self) -> None:
        self.reader: object = None
        self._runner: Runner | None = None
        self._made_for: tuple[PatchMaker, int] | None = None
        self._batches: Iterator[Batch] = iter(())
        self._is_busy = self._must_close = False

    def next_batch(self, reader: object, setup: Setup, request: Request) -> Batch:
        self._is_busy = True
        try:
            # A fork of the trainer inherits the pipes, but the workers are not its own.
            if self._runner is None or self._made_for != (setup.maker, os.getpid()):
                self._release()
                self._runner = BackgroundRunner(setup) if setup.workers else LocalRunner(setup)
                self._made_for = setup.maker, os.getpid()
            if self.reader is not reader:
                self._batches = iter(())  # Frees the other pass's buffer first.
                self._batches, self.reader = self._runner.batches(request, _following(setup, request)), reader
            return next(self._batches)
        finally:
            self._is_busy = False
            if self._must_close:
                self._release()

    def close(self) -> None:
        """Close the runner. If a signal handler calls this inside `next_batch`, only the processes end at once."""
        if not self._is_busy:
            return self._release()
        self._must_close = True
        if self._runner is not None:
            self._runner.stop()

    def _release(self) -> None:
        runner, self._runner = self._runner, None
        self._made_for = self.reader = None
        self._batches, self._must_close = iter(()), False
        if runner is not None:
            runner.close()


class Server:
    """Owns a queue's runner, which outlasts the passes that share it.

    The stream is a function of the position, so a pass that loses the runner, to a peek or to `close()`, takes it
    back where it was. It then keeps it to its end, and any other pass meanwhile has a second one.
    """

    def __init__(self) -> None:
        self.buffered = 0
        """Patches in the shuffle buffer when the latest batch was made."""
        self._shared = _HeldRunner()
        self._kept: dict[object, _HeldRunner] = {}
        self._readers: set[object] = set()
        """One for each pass that has had a batch, and has more to come."""

    def batches(self, setup: Setup, request: Request) -> Iterator[Batch]:
        """One pass's batches. An error comes as the last of them, once the workers have been ended."""
        reader = object()
        try:
            while request.length:
                runner = self._runner_for(reader)
                try:
                    batch = runner.next_batch(reader, setup, request)
                except BaseException:
                    self._close(runner)  # It may have been interrupted anywhere.
                    raise
                if batch.error is not None:
                    self._close(runner)
                    yield batch
                    return
                self.buffered, request = batch.buffered, request.after(batch)
                if not request.length:  # Lightning stops at len(), so nothing after the last yield runs.
                    self._let_go(reader)
                yield batch
        finally:
            self._let_go(reader)

    def close(self) -> None:
        for runner in (self._shared, *self._kept.values()):
            self._close(runner)

    def _close(self, runner: _HeldRunner) -> None:
        runner.close()
        self.buffered = 0

    def _runner_for(self, reader: object) -> _HeldRunner:
        if reader in self._readers and reader not in self._kept and self._shared.reader not in (reader, None):
            self._kept[reader], self._shared = self._shared, _HeldRunner()
        self._readers.add(reader)
        return self._kept.get(reader, self._shared)

    def _let_go(self, reader: object) -> None:
        self._readers.discard(reader)
        if (runner := self._kept.pop(reader, None)) is not None:
            if self._shared.reader not in self._readers:  # The kept one has read into the next epoch.
                runner, self._shared = self._shared, runner
            runner.close()


def _following(setup: Setup, request: Request) -> Request | None:
    """The next epoch in the same form, if it can be planned now and there are workers to begin on it."""
    if not (setup.workers and setup.planner.predictable):
        return None
    start = Position(request.start.epoch + 1).on(setup.planner.world.size)
    return Request(setup.planner.schedule(start), start, request.batching)
