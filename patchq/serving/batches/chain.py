"""The chain itself: schedule -> feed -> shuffle buffer -> batcher -> batches, each with its position."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from patchq.core.errors import SubjectError
from patchq.core.records import Patch
from patchq.core.visit_log import VisitLog
from patchq.plan.position import Position
from patchq.plan.schedule import Schedule
from patchq.serving.batches.allocation import Allocate
from patchq.serving.batches.batcher import Batcher
from patchq.serving.batches.buffer import ShuffleBuffer
from patchq.serving.batches.feed import Feed
from patchq.serving.batches.skipping import Skipper
from patchq.serving.budget import Budget


class Batching(NamedTuple):
    """The form in which a caller takes patches."""

    size: int = 1
    drop_last: bool = False
    stacked: bool = False
    """Whether a batch is in TorchIO's layout. Otherwise it is a list of subjects."""
    pinned_for: torch.device | None = None
    """The device that the caller will pin the batch for. The batch can then be made in pinned memory at once."""
    offset: int | None = None
    """For batches that run on from epoch to epoch: the rows of the first batch that lie before the epoch's start."""

    def size_at(self, delivered: int) -> int:
        """Return the rows that the batch at this place still takes."""
        return self.size if self.offset is None else self.size - (self.offset + delivered) % self.size

    def moved(self, patches: int) -> Batching:
        """Return the same batches, for an epoch that begins so many patches later."""
        return self if self.offset is None else self._replace(offset=(self.offset + patches) % self.size)


@dataclass(frozen=True)
class Request:
    """The batches of one schedule, from one position to its end."""

    schedule: Schedule
    start: Position
    batching: Batching
    skipped: frozenset[int] = frozenset()
    """The subjects that have failed earlier in the same pass."""

    @property
    def length(self) -> int:
        """The number of patches that the request asks for."""
        length = max(0, self.schedule.length - self.start.delivered)
        if self.batching.drop_last:
            length -= length % self.batching.size
        return length

    def after(self, batch: Batch) -> Request:
        """Return the part of the request that remains after `batch`."""
        skipped = self.skipped if batch.log is None else self.skipped.union(batch.log.skipped)
        return Request(self.schedule, batch.position, self.batching, skipped)


class Batch(NamedTuple):
    """The caller's batch, and the information that travels with it."""

    content: Any
    position: Position
    """The position of the stream after this batch is delivered."""
    subjects: tuple[int, ...]
    """The dataset indices of the batch's patches."""
    log: VisitLog | None
    """The work that was done since the previous batch, or None if there was none."""
    buffered: int
    """The number of patches in the shuffle buffer."""
    ready: int
    """The number of patches that are in the buffer, or are made and waiting to enter it."""
    error: Exception | None = None
    """The error that kept the batch from being made. It ends the stream."""

    def converted(self, convert: Callable[[Any], Any]) -> Batch:
        return self if self.error is not None else self._replace(content=convert(self.content))


class Chain:
    """Runs the stages in one process: the trainer, or the batch process if there are workers."""

    def __init__(self, feed: Feed, batcher: Batcher, budget: Budget, *, skips: bool) -> None:
        self._feed, self._batcher, self._budget, self._skips = feed, batcher, budget, skips

    def batches(self, request: Request, allocate: Allocate) -> Iterator[Batch]:
        """Start on `request` now, and return its batches. Only the latest iterator may be used."""
        # A replacement starts at the first patch that fails, and that patch's place may have been delivered.
        remainder, log = request.schedule.after(request.start.delivered, whole_visits=self._skips), VisitLog()
        self._feed.start(remainder.visits)
        skipper = Skipper(request.schedule, request.skipped) if self._skips else None
        patches = _patches(self._feed, skipper, self._budget, request, log)
        return self._batches(request, ShuffleBuffer(patches, remainder, self._feed.release), allocate, log)

    def _batches(self, request: Request, buffer: ShuffleBuffer, allocate: Allocate, log: VisitLog) -> Iterator[Batch]:
        put_together = self._batcher.stack if request.batching.stacked else self._batcher.separate
        position, end = request.start, request.start.delivered + request.length
        while size := min(request.batching.size_at(position.delivered), end - position.delivered):
            try:
                patches = [buffer.pop() for _ in range(size)]
                content, subjects = put_together(patches, allocate), tuple({patch.subject for patch in patches})
            except Exception as error:
                yield Batch(None, position, (), log.take(), buffered=0, ready=0, error=error)
                return
            del patches  # This frees their memory.
            position = position.after(size)
            yield Batch(content, position, subjects, log.take(), len(buffer), self._feed.ready)


def _patches(feed: Feed, skipper: Skipper | None, budget: Budget, request: Request, log: VisitLog) -> Iterator[Patch]:
    """Yield the feed's patches, and replace visits that fail. The first patch shows whether the buffer fits."""
    while True:
        try:
            patch = feed.take(log)
        except SubjectError as error:
            if skipper is None:
                raise
            feed.replace(skipper.stand_in(feed.unfinished(), error, log))
            continue
        if not budget.is_checked:
            budget.require_room(request.schedule, request.batching.size, patch)
            feed.fill_buffer()
        yield patch
