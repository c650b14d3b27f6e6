"""The private side of a queue. It reads the queue's attributes, and begins its passes."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch

from patchq.core import system
from patchq.core.errors import ArgumentError
from patchq.core.stats import Stats
from patchq.data.datasets.catalogue import replaceable_parts
from patchq.data.subjects import Subject
from patchq.plan.planner import Planner
from patchq.plan.position import EPOCHS_END, Position
from patchq.plan.schedule import Schedule
from patchq.plan.state import State
from patchq.plan.weights import Weights
from patchq.plan.world import World
from patchq.serving.arguments import Arguments, weights_of
from patchq.serving.batches.chain import Batching, Request
from patchq.serving.epochs import overrides
from patchq.serving.epochs.changed_weights import ChangedWeights
from patchq.serving.epochs.clock import Clock
from patchq.serving.epochs.epoch_hook import WatchedOrder
from patchq.serving.epochs.notices import Notices
from patchq.serving.epochs.overrides import Overrides
from patchq.serving.epochs.peers import PassCheck, Peers, name_in_job
from patchq.serving.epochs.resuming import Resumer, check_state, is_own, restore_draws, seed_for, with_weights
from patchq.serving.epochs.runners import Runners
from patchq.serving.epochs.single_pass import Pass, QueueParts, one_by_one
from patchq.serving.frameworks import callers, recognising
from patchq.serving.frameworks.base import Framework, running
from patchq.serving.setup import Setup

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

    def __len__(self) -> int: ...


class Engine:
    """Holds all of a queue's private state, so that the names in a user's subclass cannot clash with patchq's."""

    def __init__(self, queue: QueueAttributes, changed: Overrides, saved: dict[str, Any] | None = None) -> None:
        """Serve `queue`. For a copy of a queue, `saved` is the result of the original engine's `for_a_copy`."""
        saved = saved or {}
        self._queue: QueueAttributes = weakref.proxy(queue)  # With no cycle, dropping the queue ends the workers.
        self.overrides = changed
        self.runners, self.notices = Runners(), Notices()
        self.framework: Framework | None = None
        """The training framework that has taken a loader over the queue."""
        self._clock = Clock()
        self._resumer = Resumer(self._clock, saved.get("state"))
        self._peers = Peers(saved.get("name") or name_in_job())
        self._weights = ChangedWeights(saved.get("first_weights", []))
        if not saved:
            self._weights.note_first(queue)
        self.prefetch_factor: int = saved.get("prefetch_factor", 2)
        self.worker_init_fn: Callable[[int], None] | None = saved.get("worker_init_fn")
        self.batch_size: int = saved.get("batch_size", 1)
        """The largest batch size that the queue has been asked for. `get_max_memory` uses it."""
        self._order: WatchedOrder | None = None
        self._frozen: tuple[list[Any], Setup] | None = None
        self._places: int | None = saved.get("places")
        self._is_new = False
        """Whether an argument has changed since the last pass began."""
        self._cursor: tuple[Pass, Iterator[Subject]] | None = None
        if saved:
            self._clock.restore(saved["clock"])
        if saved.get("order") and (order := self._subject_order()) is not None:
            order.restore(saved["order"])

    @property
    def stats(self) -> Stats:
        return self._clock.latest.stats

    @property
    def is_split_by_user(self) -> bool:
        return self._queue.shard is not None or self._queue.subject_sampler is not None

    def for_a_copy(self) -> dict[str, Any]:
        """Return what a copy or a pickle of the queue keeps besides its arguments. It names no class of patchq's."""
        state = None if self._clock.reached.at_start else self._resumer.state(self.setup(), self._extras)
        plain = {name: getattr(self, name) for name in (*_SET_BY_LOADER, "batch_size")}
        plain |= {"name": self._peers.name, "first_weights": self._weights.first, "places": self._places}
        order = None if (known := self._subject_order()) is None else known.saved()
        return {**plain, "order": order, "clock": self._clock.saved(), "state": state}

    def setup(self) -> Setup:
        """Return the setup for the current arguments.

        The rank is looked up each time, as a process group may come later.
        """
        values = {name: getattr(self if name in _SET_BY_LOADER else self._queue, name) for name in _OTHER_ARGUMENTS}
        framework = None if self.is_split_by_user else running(self.framework)
        if framework is not None and (framework.splits_evaluation or not values["evaluation"]):
            values["shard"] = framework.world
        order, shard = self._subject_order(), values["shard"]
        world = shard if isinstance(shard, World) else World.detect() if order is None else order.world()
        parts = [*values.values(), world, torch.get_default_dtype(), *replaceable_parts(self._queue.subjects_dataset)]
        parts.append(repr(values["allow"]))  # A list may change in place.
        length, weights = self._queue.patches_per_epoch, weights_of(self._queue.subject_weights)
        shares: dict[str, Any] = {"patches_per_epoch": length, "subject_weights": weights}
        before = self._frozen
        if before is None or not _same(parts, before[0]):
            self._frozen = parts, Setup(Arguments(**values, **shares), order, world)
            if values["num_workers"] and not system.HAS_WORKERS:
                self.notices.warn(system.NO_WORKERS)
        elif not _has_shares(before[1].arguments, length, weights):
            self._frozen = parts, before[1].replanned(**shares)
        assert self._frozen is not None
        self._is_new |= before is not None and self._frozen is not before
        if self._places not in (None, places := self._frozen[1].planner.places):
            self._clock.forget_places()
        self._places = places
        self._frozen[1].is_split_by_framework = framework is not None
        return self._frozen[1]

    def fresh_setup(self) -> Setup:
        """Return the setup, after looking for everything that the user may have changed in place."""
        setup = self._replanned()
        setup.maker.reread()
        return setup

    def clock(self) -> Clock:
        """Return the clock, after telling it of any `set_epoch` call on the subject sampler."""
        order = self._subject_order()
        if order is not None and (epoch := order.requested_epoch()) is not None:
            self._clock.set_epoch(epoch)
        return self._clock

    def schedule(self) -> Schedule:
        """Return the current epoch's schedule. It stays as it is while a pass is serving it."""
        progress = self.clock().under_way
        is_serving = progress is not None and progress.is_open and not (progress.is_over or progress.is_cursor)
        setup, current = self.setup() if is_serving else self._replanned(), self._clock.current
        return setup.schedule(current) if current.at_start else self._resumer.settings_at(setup, current).schedule

    def set_epoch(self, epoch: int) -> None:
        if recognising.is_counting_its_own_passes():
            return
        framework = running(self.framework)
        is_set_by_framework = framework is not None and framework.before_set_epoch()
        self.clock().set_epoch(epoch, may_replay=not is_set_by_framework)
        if self._order is not None:
            self._order.tell_epoch(epoch)
        if framework is not None and is_set_by_framework:
            framework.after_set_epoch(self)

    def state(self) -> dict[str, Any]:
        self.clock()
        return self._resumer.state(self._replanned() if self._clock.reached.at_start else self.setup(), self._extras)

    def check(self, state: State) -> Weights | None:
        """Raise an error unless the queue can continue from a state. Return the weights that it would restore."""
        self.clock()
        setup = self._replanned()
        weights = self._weights.to_restore(self._queue, state)
        if weights is not None and self._order is None:
            weights = weights if is_own(setup.planner, state) else None
            setup = setup if weights is None else with_weights(setup, weights)
        check_state(setup, state)
        return weights

    def load(self, state: State) -> None:
        weights, setup = self.check(state), self.setup()
        if weights is not None:
            self._weights.restore(self._queue, state, weights)
        self._queue.seed, self._frozen = seed_for(setup.planner, state), None
        restore_draws(self.setup(), state)
        if self._order is not None:
            self._order.tell_epoch(state.position.keyed_epoch)
        self._resumer.load(self.setup(), state)

    def seek(self, epoch: int, delivered: int) -> None:
        """Make the next pass start at a place, with the patches that an unbroken run has there."""
        self.clock()
        self._resumer.seek(setup := self._replanned(), Position(epoch, delivered, setup.planner.world.size))

    def batches_left(self, batching: Batching) -> int | None:
        """Return the next pass's batches if it starts in the middle of its epoch, and otherwise None."""
        if (start := self.clock().upcoming).at_start:
            return None
        start = (setup := self.setup()).planner.fitted(start)
        if self.overrides.by_index:
            return -(-len(self._indices(len(self._queue), start, batching)) // batching.size)
        return -(-Request(self._resumer.settings_at(setup, start).schedule, start, batching).length // batching.size)

    def skip_batches(self, count: int, batching: Batching) -> None:
        """Make the next pass start after its epoch's first `count` batches, unless it starts later already."""
        setup = self._replanned()
        start = setup.planner.fitted(self.clock().upcoming)
        if not start.earlier and count * batching.size > start.delivered:
            self._resumer.skip_to(setup, start.after(count * batching.size - start.delivered).settled())

    def close(self) -> None:
        self.runners.close()
        if self._frozen is not None:
            self._frozen[1].maker.source.close()

    def forget(self) -> None:
        """Drop everything that was worked out from the arguments."""
        self._frozen = None
        if self._order is not None:
            self._order.forget_draws()

    def begin_pass(
        self, batching: Batching, *, is_cursor: bool = False, again: bool = False, is_known: bool = False
    ) -> Pass:
        """Begin the next pass. With `again`, begin a further round of the latest epoch.

        The pass `is_known` to agree with the other ranks' if it follows straight on from one that did.
        """
        with self.runners.lock:
            self._let_frameworks_prepare(batching)
            setup = self.fresh_setup()
            self.overrides.refuse_lost_overrides()
            setup.require_working_sampler()
            self.batch_size, self._cursor = max(self.batch_size, batching.size), None
            start = setup.planner.fitted(self.clock().next_round if again else self.clock().upcoming)
            if self._order is not None:
                self._order.tell_epoch(start.keyed_epoch)
            settings, self.notices.verbose = self._resumer.settings_at(setup, start), self._queue.verbose
            if start.redraw and self._order is not None and self._order.was_drawn_twice(start.keyed_epoch):
                start = replace(start, redraw_until=EPOCHS_END) if start.at_start else start
            request = settings.request(start, batching.moved(-start.delivered))
            settings.refuse_dropped_evaluation(request)
            self._weights.note_first(self._queue)
            check = PassCheck()
            is_known = is_known and setup.planner.predictable and not self._is_new
            if not (
                again or is_known or self._clock.is_between_peeks
            ):  # Many short passes would fill the ranks' store.
                check = self._peers.check(settings, request, is_new=self._is_new, in_steps=not is_cursor)
            self._is_new = False
            new_pass = Pass(QueueParts(self._clock, self.runners, self.notices), settings, request, check, is_cursor)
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

    def _replanned(self) -> Setup:
        """Return the setup, after looking for changes in place that change the plan."""
        known, setup = self._frozen, self.setup()
        if known is not None and setup.catalogue is known[1].catalogue and setup.catalogue.is_outdated():
            self._frozen = [], setup
            setup = self.setup()
        start = self.clock().upcoming
        if self._order is not None and start.at_start and self._order.forget_if_changed(start.keyed_epoch):
            setup.forget_schedule()
            self._clock.forget_places()
        return setup

    def _extras(self, planner: Planner, position: Position) -> dict[str, Any]:
        return {"changed_weights": self._weights.saved(self._queue), **self._peers.of_all_ranks(planner, position)}

    def _let_frameworks_prepare(self, batching: Batching) -> None:
        """Refuse a loader that a framework has split wrongly or not at all. Then let the queue's framework prepare."""
        planner, framework = self.setup().planner, running(self.framework)
        has_peers, is_decided = planner.world.size > 1, framework or self.is_split_by_user or planner.evaluation
        recognising.refuse_stock_loaders(
            is_split=has_peers and planner.splits, could_be_split=has_peers and not is_decided
        )
        if framework is not None:
            framework.before_pass(self, batching)

    def _subject_order(self) -> WatchedOrder | None:
        if (sampler := self._queue.subject_sampler) is None:
            self._order = None
        elif self._order is None or self._order.sampler is not sampler:
            self._order = WatchedOrder(sampler)
        return self._order


def engine_of(queue: Any) -> Engine:
    """Return a queue's engine. This is not a method, because a queue's methods must stay public for ever."""
    engine: Engine = queue._patchq
    return engine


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
