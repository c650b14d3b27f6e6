"""The runners of a queue. A runner runs the chain, in the trainer's process or in the batch process."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Iterator

from patchq.core import system
from patchq.patches.maker import PatchMaker
from patchq.plan.position import Position
from patchq.serving.batches.allocation import ReusedBytes, in_bytes, pinned_for
from patchq.serving.batches.background.batch_process import BackgroundRunner
from patchq.serving.batches.batcher import Batcher
from patchq.serving.batches.chain import Batch, Chain, Request
from patchq.serving.batches.feed import LocalFeed
from patchq.serving.epochs.progress import Progress
from patchq.serving.setup import Setup

Following = Callable[[], Request | None]
"""Gives the request that will probably come next, for the workers to begin on."""

_all_runners: weakref.WeakSet[Runners] = weakref.WeakSet()


class LocalRunner:
    """Runs the chain in the trainer's process, and makes each batch when it is requested."""

    def __init__(self, setup: Setup) -> None:
        self._feed = LocalFeed(setup.maker)
        self._chain = Chain(self._feed, Batcher(), setup.budget(), skips=setup.skips)
        self._allocate = in_bytes(ReusedBytes().allocate)

    def batches(self, request: Request, following: Request | None) -> Iterator[Batch]:
        device = request.batching.pinned_for
        return self._chain.batches(request, self._allocate if device is None else pinned_for(device))

    def close(self) -> None:
        self._feed.close()


class _RunnerHolder:
    """Holds one runner, which is started when it is needed, and remembers which pass is reading from it."""

    def __init__(self) -> None:
        self.user: Progress | None = None
        self._start: Position | None = None
        """The start of that pass when the runner began on it. A claim may move the pass to another start."""
        self._runner: LocalRunner | BackgroundRunner | None = None
        self._made_for: tuple[PatchMaker, int] | None = None
        self._batches: Iterator[Batch] = iter(())
        self._is_busy = self._must_close = False

    def next_batch(self, user: Progress, setup: Setup, request: Request, following: Following) -> Batch:
        """Return the first batch of `request`. After an error the runner is closed, since its state is unknown."""
        self._is_busy, has_failed = True, True
        try:
            # A fork of the trainer inherits the pipes, but the workers are not its own.
            if self._runner is None or self._made_for != (setup.maker, os.getpid()):
                self._close()
                self._runner = BackgroundRunner(setup) if setup.workers else LocalRunner(setup)
                self._made_for = setup.maker, os.getpid()
            if self.user is not user or self._start is not user.start:
                self._batches = iter(())  # This frees the other pass's buffer first.
                setup.begin()
                self._batches = self._runner.batches(request, following())
                self.user, self._start = user, user.start
            batch = next(self._batches)
            has_failed = batch.error is not None
            return batch
        finally:
            self._is_busy = False
            if has_failed or self._must_close:
                self._close()

    def close(self) -> None:
        """Close the runner. If a signal handler calls this inside `next_batch`, only the processes end at once."""
        if not self._is_busy:
            return self._close()
        self._must_close = True
        if isinstance(self._runner, BackgroundRunner):
            self._runner.stop()

    def _close(self) -> None:
        runner, self._runner = self._runner, None
        self._made_for = self.user = None
        self._batches, self._must_close = iter(()), False
        if runner is not None:
            runner.close()


class Runners:
    """Lends a queue's runner to its passes. The runner outlasts them, and so do its workers.

    A pass can lose the runner to a peek or to `close()`. The stream depends only on the position, so the pass then
    takes the runner back and continues. From then on it keeps that runner, and other passes get a second one.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        """The lock that a pass holds while it begins or takes a step, since two threads may each have a pass."""
        self.buffered = 0
        """The number of patches in the shuffle buffer when the latest batch was made."""
        self._shared = _RunnerHolder()
        self._kept: dict[Progress, _RunnerHolder] = {}
        _all_runners.add(self)

    def batches(self, user: Progress, setup: Setup, request: Request, following: Following) -> Iterator[Batch]:
        """Yield the batches of a pass's request. A batch with an error is the last one."""
        while request.length:
            if user.served and user not in self._kept and self._shared.user not in (user, None):
                self._kept[user], self._shared = self._shared, _RunnerHolder()
            self.buffered = 0
            batch = self._kept.get(user, self._shared).next_batch(user, setup, request, following)
            self.buffered, request = batch.buffered, request.after(batch)
            if not request.length:  # Lightning stops at len(), so nothing after the last yield runs.
                self.release(user)
            yield batch
            if batch.error is not None:
                return

    def release(self, user: Progress) -> None:
        """Take back the runner that a pass has kept, if it has kept one, and close whichever runner is spare."""
        if (spare := self._kept.pop(user, None)) is not None:
            other = self._shared.user
            if other is None or other.is_complete or not other.is_open:  # The kept runner has read ahead.
                spare, self._shared = self._shared, spare
            spare.close()

    def close(self) -> None:
        with self.lock:
            for holder in (self._shared, *self._kept.values()):
                holder.close()
            self.buffered = 0


def _renew_locks() -> None:
    """Give a forked process new locks, since another thread may have held one at the moment of the fork."""
    for runners in _all_runners:
        runners.lock = threading.RLock()


system.at_fork(after_in_child=_renew_locks)
