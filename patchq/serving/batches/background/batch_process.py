"""With workers, the whole chain runs in a *batch process* between them and the trainer.

It gives the workers their jobs, holds the shuffle buffer, and puts each batch together in shared memory before it
is asked for. No transform or sampler runs in it, so a slow subject never holds up a batch that is ready.
"""

from __future__ import annotations

import logging
import pickle
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch

from patchq.core.errors import PatchqError, WorkerError, error_like, with_traceback
from patchq.data.files.remote.urls import Url
from patchq.data.files.watching import changed_since
from patchq.serving.batches.allocation import in_bytes
from patchq.serving.batches.background.changes import WorkersCopies
from patchq.serving.batches.background.jobs import JobHandler
from patchq.serving.batches.background.pickling import Packer, Parcel
from patchq.serving.batches.background.worker_feed import WorkerFeed
from patchq.serving.batches.batcher import Batcher
from patchq.serving.batches.chain import Batch, Chain, Request
from patchq.serving.budget import BATCHES_AHEAD
from patchq.serving.setup import Setup
from patchq.workers.prefetch import Prefetcher, ProducerDied, ProducerLost, ProducerStalled
from patchq.workers.producing import Services
from patchq.workers.starting import MOST_DEATHS, MOST_TIMEOUTS, describe_exit, died_starting

_MOST_THREADS = 4  # More do not copy faster: memory is the limit.


class BackgroundRunner:
    """The trainer's side of the batch process.

    It replaces a process that dies, stalls or has old copies of the user's objects. The stream goes on where it was.
    """

    def __init__(self, setup: Setup) -> None:
        self._setup, self._timeout = setup, setup.options.timeout
        self._prefetcher: Prefetcher | None = None
        self._copies: WorkersCopies | None = None
        self._under_way: Request | None = None
        """The request that the process has begun by itself, if the previous request was read to its end."""

    def batches(self, request: Request, following: Request | None) -> Iterator[Batch]:
        began, losses = time.monotonic(), Counter[type]()
        if self._copies is None or self._copies.begin_pass():
            self._start(request, following)
        else:
            self._switch_to(request, following)
        while request.length:
            try:
                batch = self._receive()
            except ProducerLost as loss:
                losses[type(loss)] += 1
                self._report(loss, losses[type(loss)])
                batch = None
            if batch is None:
                self._start(request, following)
                continue
            if batch.log is not None:
                reads, batch.log.reads = batch.log.reads, {}
                if changed := changed_since(reads, before=began):  # It was read ahead, and has been rewritten since.
                    has_old_versions = any(isinstance(file, Url) for file in changed)
                    (self._start if has_old_versions else self._switch_to)(request, following)
                    continue
            request = request.after(batch)
            losses.clear()
            if not request.length:
                self._under_way = following
            yield batch

    def stop(self) -> None:
        if self._prefetcher is not None:
            self._prefetcher.stop()

    def close(self) -> None:
        if self._prefetcher is not None:
            self._prefetcher.close()

    def _start(self, request: Request, following: Request | None) -> None:
        """Start a new batch process. Its workers get the user's objects as they are now."""
        self.close()
        setup, options = self._setup, self._setup.options
        setup.maker.source.plans.review(request.start.epoch)
        self._prefetcher = Prefetcher(BatchProducer(setup), BATCHES_AHEAD, options.context, options.timeout)
        self._under_way = None
        self._switch_to(request, following)
        self._copies = WorkersCopies(setup.maker)  # The workers begin meanwhile.

    def _receive(self) -> Batch | None:
        """Return the next batch, or None if it was made from a subject that the user has changed since."""
        assert self._prefetcher is not None and self._copies is not None
        try:
            batch: Batch = self._prefetcher.receive()
        except WorkerError:  # A batch may name a class or a function that a subject no longer has.
            if self._copies.are_stale_in(None):
                return None
            raise
        return None if self._copies.are_stale_in(batch) else batch

    def _switch_to(self, request: Request, following: Request | None) -> None:
        assert self._prefetcher is not None
        if request != self._under_way:
            self._prefetcher.start(request)
        self._under_way = None
        if following is not None:
            self._prefetcher.follow_with(following)

    def _report(self, loss: ProducerLost, times: int) -> None:
        """Log why the batch process was lost, or raise if that has happened too many times in a row."""
        if isinstance(loss, ProducerDied):
            cause = f"The process that makes the batches ended with {describe_exit(loss.code)}"
            if times >= MOST_DEATHS:
                fix = "The system may be out of memory, or cache_dir may have been cleared from another node."
                error = WorkerError(f"{cause}, {times} times. {fix}") if loss.started else died_starting(loss.code)
                raise error from None
        elif isinstance(loss, ProducerStalled):
            cause = f"The process that makes the batches exceeded the timeout of {self._timeout:g} s for one batch"
            if times >= MOST_TIMEOUTS:
                fix = "It reads the patches that are in cache_dir. Check that storage, or raise timeout."
                raise error_like(WorkerError, TimeoutError, f"{cause}, {times} times. {fix}") from None
        else:  # It was stopped by `close()`.
            return
        logging.getLogger("patchq").warning("%s. Trying again in a new one.", cause)


class BatchProducer:
    """The batch process's own side: a `Producer` whose tasks are requests, and whose items are batches."""

    def __init__(self, setup: Setup) -> None:
        self._packer = Packer(setup.maker)
        self._handler = JobHandler(setup.maker, self._packer)
        self._budget, self._options, self._skips = setup.budget(), setup.options, setup.skips
        self._default_dtype = torch.get_default_dtype()
        self._feed: WorkerFeed | None = None
        self._keys_sent: set[str] = set()
        self._arrays_received: list[Any] = []
        """The shared arrays of the last batch, which need not be sent again with the next."""

    def open(self, services: Services) -> None:
        torch.set_default_dtype(self._default_dtype)  # Floats are stacked in it, and only a fork inherits it.
        self._allocate = in_bytes(services.allocate)
        self._feed = WorkerFeed(self._handler, self._budget, self._options, services)
        batcher = Batcher(min(self._budget.workers, _MOST_THREADS))
        self._chain = Chain(self._feed, batcher, self._budget, skips=self._skips)

    def items(self, task: Request) -> Iterator[Batch]:
        return self._chain.batches(task, self._allocate)

    def expect(self, task: Request) -> None:
        assert self._feed is not None
        self._feed.expect(task.schedule.visits)

    def keep_busy(self) -> bool:
        return self._feed is not None and self._feed.keep_busy()

    def close(self) -> None:
        if self._feed is not None:
            self._feed.close()

    def dumps(self, item: Batch, buffer_callback: Callable[[pickle.PickleBuffer], bool]) -> tuple[Any, ...]:
        if item.error is not None and not isinstance(item.error, PatchqError):
            item = item._replace(error=with_traceback(item.error, WorkerError))
        parcel = self._packer.pack(tuple(item), item.subjects, self._keys_sent, buffer_callback)
        self._keys_sent = set(parcel.arrays)
        return tuple(parcel)

    def loads(self, pickled: tuple[Any, ...], buffers: list[memoryview]) -> Batch:
        fields, self._arrays_received = self._packer.unpack(Parcel(*pickled), buffers)
        return Batch(*fields)

    def user_objects(self) -> list[tuple[str, Any]]:
        return self._handler.user_objects()
