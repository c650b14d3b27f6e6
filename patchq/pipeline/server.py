"""Where a queue's chain runs: in the trainer's process, or with workers in a process of its own."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Protocol

from patchq.pipeline.allocation import in_bytes, pinned_for, private_bytes
from patchq.pipeline.background import BackgroundRunner
from patchq.pipeline.batcher import Batcher
from patchq.pipeline.chain import Batch, Chain, Request
from patchq.pipeline.feed import LocalFeed
from patchq.pipeline.setup import Setup
from patchq.plan.clock import Position


class Runner(Protocol):
    """Runs one set-up's chain."""

    def batches(self, request: Request, following: Request | None) -> Iterator[Batch]:
        """Turn to `request`, and be ready for the one that is likely to follow. Only the latest iterator works."""

    def close(self) -> None: ...


class LocalRunner:
    """Runs the chain in the trainer's process, a batch at a time as each is asked for."""

    def __init__(self, setup: Setup) -> None:
        self._feed = LocalFeed(setup.maker)
        self._chain = Chain(self._feed, Batcher(), setup.budget(), skips=setup.skips)

    def batches(self, request: Request, following: Request | None) -> Iterator[Batch]:
        device = request.batching.pinned_for
        return self._chain.batches(request, in_bytes(private_bytes) if device is None else pinned_for(device))

    def close(self) -> None:
        self._feed.close()


class Server:
    """Owns a queue's one runner, which outlasts the passes that share it.

    The stream is a function of the position, so a pass that loses the runner, to a peek or to `close()`, takes
    it back where it was.
    """

    def __init__(self) -> None:
        self.buffered = 0
        """Patches in the shuffle buffer when the latest batch was made."""
        self._runner: Runner | None = None
        self._made_for: tuple[Setup, int] | None = None
        self._batches: Iterator[Batch] = iter(())
        self._reader: object = None
        """Stands for the pass that `_batches` belongs to."""

    def batches(self, setup: Setup, request: Request) -> Iterator[Batch]:
        """One pass's batches. An error comes as the last of them, once the workers have been ended."""
        reader = object()
        while request.length:
            try:
                if self._reader is not reader or self._made_for != (setup, os.getpid()):
                    self._batches = iter(())  # Frees the other pass's buffer first.
                    self._batches = self._runner_for(setup).batches(request, _following(setup, request))
                    self._reader = reader
                batch = next(self._batches)
            except BaseException:
                self.close()  # It may have been interrupted anywhere.
                raise
            if batch.error is not None:
                self.close()
                yield batch
                return
            self.buffered, request = batch.buffered, request.after(batch)
            yield batch

    def close(self) -> None:
        if self._runner is not None:
            self._runner.close()
        self._runner = self._made_for = self._reader = None
        self._batches, self.buffered = iter(()), 0

    def _runner_for(self, setup: Setup) -> Runner:
        # A fork of the trainer inherits the pipes, but the workers are not its own.
        if self._runner is None or self._made_for != (setup, os.getpid()):
            self.close()
            self._runner = BackgroundRunner(setup) if setup.workers else LocalRunner(setup)
            self._made_for = setup, os.getpid()
        return self._runner


def _following(setup: Setup, request: Request) -> Request | None:
    """The next epoch in the same form, if it can be planned now and there are workers to begin on it."""
    if not (setup.workers and setup.planner.predictable):
        return None
    start = Position(request.start.epoch + 1).on(setup.planner.world.size)
    return Request(setup.planner.schedule(start), start, request.batching)
