"""The private side of a queue. It reads the queue's attributes, and begins its passes."""

from __future__ import annotations

import copy
import dataclasses
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
import torch

from patchq import system
from patchq.adapter import Subject
from patchq.chain.chain import Batching, Request
from patchq.config.arguments import Arguments, weights_of
from patchq.config.setup import Setup
from patchq.datasets.catalogue import replaceable_parts
from patchq.errors import ArgumentError
from patchq.passes import callers, overrides
from patchq.passes.clock import Clock
from patchq.passes.epoch_hook import WatchedOrder
from patchq.passes.notices import Notices
from patchq.passes.overrides import Overrides
from patchq.passes.resuming import Resumer, check_state
from patchq.passes.runners import Runners
from patchq.passes.single_pass import Pass, one_by_one
from patchq.plan.position import Position
from patchq.plan.schedule import Schedule
from patchq.plan.state import State
from patchq.plan.weights import Weights
from patchq.plan.world import World
from patchq.stats import Stats

_SHARES = ("patches_per_epoch", "subject_weights")
_OTHER_ARGUMENTS = [field.name for field in dataclasses.fields(Arguments) if field.name not in _SHARES]
_SET_BY_LOADER = ("prefetch_factor", "worker_init_fn")


class QueueAttributes(Protocol):
    """The attributes of a queue that its engine reads one by one. It reads the other `Arguments` by their names."""

    subjects_dataset: Any
    subject_sampler: Any
    subject_weights: Any
    patches_per_epoch: int | None
    shard: bool | World | None
    seed: int
    verbose: bool


class Engine:
    """Holds all of a queue's private state, so that the names in a user's subclass cannot clash with patchq's."""

    def __init__(self, queue: QueueAttributes, changed: Overrides, saved: dict[str, Any] | None = None) -> None:
        """Serve `queue`. For a copy of a queue, `saved` is the result of the original engine's `for_a_copy`."""
        saved = saved or {}
        self._queue: QueueAttributes = weakref.proxy(queue)  # With no cycle, dropping the queue ends the workers.
        self.overrides = changed
        self.runners, self.notices = Runners(), Notices()
        self._clock: Clock = saved.get("clock") or Clock()
        self._resumer = Resumer(self._clock, self.notices.warn, saved.get("state"))
        self.prefetch_factor: int = saved.get("prefetch_factor", 2)
        self.worker_init_fn: Callable[[int], None] | None = saved.get("worker_init_fn")
        self.batch_size: int = saved.get("batch_size", 1)
        """The largest batch size that the queue has been asked for. `get_max_memory` uses it."""
        self._order: WatchedOrder | None = saved.get("order")
        self._frozen: tuple[list[Any], Setup] | None = None
        self._cursor: tuple[Pass, Iterator[Subject]] | None = None

    @property
    def stats(self) -> Stats:
        return self._clock.latest.stats

    def for_a_copy(self) -> dict[str, Any]:
        """Return the state that a copy or a pickle of the queue keeps."""
        state = None if self._clock.reached.at_start else self._resumer.state(self.setup())
        plain = {name: getattr(self, name) for name in (*_SET_BY_LOADER, "batch_size")}
        return {**plain, "order": self._order, "clock": copy.copy(self._clock), "state": state}

    def setup(self) -> Setup:
        """Return the setup for the current arguments.

        The rank is looked up each time, as a process group may come later.
        """
        order, shard = self._subject_order(), self._queue.shard
        world = shard if isinstance(shard, World) else World.detect() if order is None else order.world()
        values = {name: getattr(self if name in _SET_BY_LOADER else self._queue, name) for name in _OTHER_ARGUMENTS}
        parts = [*values.values(), world, torch.get_default_dtype(), *replaceable_parts(self._queue.subjects_dataset)]
        length, weights = self._queue.patches_per_epoch, weights_of(self._queue.subject_weights)
        shares: dict[str, Any] = {"patches_per_epoch": length, "subject_weights": weights}
        if self._frozen is None or not _same(parts, self._frozen[0]):
            self._frozen = parts, Setup(Arguments(**values, **shares), order, world)
            if values["num_workers"] and not system.HAS_WORKERS:
                self.notices.warn(system.NO_WORKERS)
        elif not _has_shares(self._frozen[1].arguments, length, weights):
            self._frozen = parts, self._frozen[1].replanned(**shares)
        return self._frozen[1]

    def clock(self) -> Clock:
        """Return the clock, after telling it of any `set_epoch` call on the subject sampler."""
        order = self._subject_order()
        if order is not None and (epoch := order.requested_epoch()) is not None:
            self._clock.set_epoch(epoch)
        return self._clock

    def schedule(self) -> Schedule:
        """Return the current epoch's schedule."""
        setup, current = self.setup(), self.clock().current
        return setup.schedule(current) if current.at_start else self._resumer.settings_at(setup, current).schedule

    def set_epoch(self, epoch: int) -> None:
        self.clock().set_epoch(epoch)
        if self._order is not None:
            self._order.tell_epoch(epoch)

    def state(self) -> dict[str, Any]:
        self.clock()
        return self._resumer.state(self.setup())

    def load(self, state: State) -> None:
        self.clock()
        check_state(self.setup(), state, self.notices.warn)
        self._queue.seed, self._frozen = state.seed, None
        if self._order is not None:
            self._order.tell_epoch(state.position.keyed_epoch)
        self._resumer.load(self.setup(), state)

    def forget(self) -> None:
        """Drop everything that was worked out from the arguments."""
        self._frozen = None
        if self._order is not None:
            self._order.drawn = {}

    def begin_pass(self, batching: Batching, *, is_cursor: bool = False, again: bool = False) -> Pass:
        """Begin the next pass. With `again`, begin a further round of the latest epoch."""
        with self.runners.lock:
            setup = self.setup()
            if setup.planner.splits and setup.planner.world.size > 1:
                callers.refuse_second_split()
            for warning in self.overrides.never_called():
                self.notices.warn(warning)
            self.batch_size, self._cursor = max(self.batch_size, batching.size), None
            start = (self.clock().next_round if again else self.clock().upcoming).on(setup.planner.world.size)
            setup.require_working_sampler()
            if self._order is not None:
                self._order.tell_epoch(start.keyed_epoch)
            settings, self.notices.verbose = self._resumer.settings_at(setup, start), self._queue.verbose
            request = Request(settings.schedule, start, batching)
            new_pass = Pass(self._clock, self.runners, self.notices, settings, request, is_cursor)
            if again:
                new_pass.claim()
            return new_pass

    def patches(self, queue: Any) -> Iterator[Subject]:
        """Yield the patches of one pass, one at a time. The generator keeps `queue` alive."""
        batching = Batching(*callers.outer_batching(queue))
        if not self.overrides.by_index or callers.called_by_getitem(queue):
            yield from self.begin_pass(batching).deliver(one_by_one)
            return
        for warning in self.overrides.doubled():
            self.notices.warn(warning)
        start = self.clock().upcoming
        yield from overrides.by_index(
            queue,
            lambda: self._indices(len(queue), start, batching),
            lambda again: self.begin_pass(batching, again=again),
        )

    def next_patch(self) -> Subject:
        """Return the next patch of the cursor behind `queue[i]`."""
        with self.runners.lock:
            self.clock()  # The cursor ends if the subject sampler has been given another epoch.
            cursor, self._cursor = self._cursor, None
            if cursor is None or not cursor[0].can_continue(self.setup()):
                # A state of a longer rank may lie past this rank's end. The next epoch follows then.
                while not (new_pass := self.begin_pass(Batching(), is_cursor=True)).can_continue(self.setup()):
                    if (start := self._clock.current).at_start:
                        raise ArgumentError(f"Epoch {start.epoch} has no patches on this rank, so none can be served.")
                cursor = new_pass, new_pass.deliver(one_by_one)
            patch = next(cursor[1])
            self._cursor = cursor
        return patch

    def _indices(self, length: int, start: Position, batching: Batching) -> range:
        """Return the indices that a loader would ask a queue of this `length` for, without those already delivered."""
        setup, done = self.setup(), 0
        if not start.at_start:
            start = start.on(setup.planner.world.size)
            settings = self._resumer.settings_at(setup, start)
            whole = settings.planner.full_length(settings.schedule)
            done = whole - settings.schedule.length + start.delivered
            if length > whole:
                done = (done + start.round * whole) % length
        if batching.drop_last:
            length -= (length - done) % batching.size
        return range(done, length)

    def _subject_order(self) -> WatchedOrder | None:
        if (sampler := self._queue.subject_sampler) is None:
            self._order = None
        elif self._order is None or self._order.sampler is not sampler:
            self._order = WatchedOrder(sampler)
        return self._order


def _has_shares(arguments: Arguments, length: Any, weights: Weights | None) -> bool:
    """Tell whether the arguments have this length and these weights. Weights may change in place, so values count."""
    before = arguments.subject_weights
    same_weights = before is weights if before is None or weights is None else np.array_equal(before, weights)
    return same_weights and _same([length], [arguments.patches_per_epoch])


def _same(now: list[Any], before: list[Any]) -> bool:
    return len(now) == len(before) and all(
        a is b or (type(a) is type(b) and isinstance(a, int | float | str | World) and a == b)
        for a, b in zip(now, before, strict=True)
    )
