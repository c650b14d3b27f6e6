"""Between a queue's position and its saved state."""

from __future__ import annotations

import copy
import dataclasses
import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np

from patchq.errors import ArgumentError, StateError
from patchq.pipeline.setup import Setup
from patchq.plan.planner import Planner
from patchq.plan.position import Position
from patchq.plan.state import State, require_same
from patchq.plan.world import World

Warn = Callable[[str], None]

_AFRESH = "Load the state after making that change, or call set_epoch() with another epoch to start afresh."


class Terms:
    """The settings and the schedule that a position in mid-epoch counts in. They outlast a change of argument."""

    def __init__(self, setup: Setup, position: Position) -> None:
        self.planner, self.schedule = setup.planner, setup.schedule(position)
        self._catalogue, self._settings = setup.catalogue, setup.settings()
        self._setup = setup
        """The latest that they have been held against."""

    def state_at(self, position: Position) -> State:
        planner = self.planner
        subjects = None if planner.predictable else self.schedule.plan().subjects
        rank, weights = planner.world.rank, _weights_in(planner)
        return State(position, planner.seed, rank, self.dataset(), self._settings, subjects, weights=weights)

    def job_position(self, start: Position, steps: int, batch_size: int) -> Position | None:
        """Return where an evaluation stands after so many steps, if any rank has patches left then."""
        planner, position = self.planner, start.after(steps * batch_size)
        if not (planner.evaluation and planner.splits):
            return None
        first_rank = dataclasses.replace(planner, world=World(0, planner.world.size))  # Under shard it has the most.
        lengths = [first_rank.schedule(start).length] if planner.shard else planner.rank_lengths(start.keyed_epoch)
        return position if position.delivered < max(lengths) else None

    def dataset(self) -> dict[str, Any]:
        """What a state must agree on about the dataset. A fixed list of indices is part of it."""
        if self.planner.order is None or not self.planner.order.constant:
            return self._catalogue.identity
        indices = np.array(self.schedule.plan().subjects, "<i8")
        return {**self._catalogue.identity, "indices (hash)": hashlib.sha256(indices.data).hexdigest()[:16]}

    def under(self, setup: Setup, position: Position, warn: Warn) -> Terms:
        """Those to go on by under new arguments. Any that would reorder the epoch wait for the next one."""
        if setup is self._setup:
            return self
        before, now = self._catalogue.identity, setup.catalogue.identity
        if before["dataset size"] != now["dataset size"]:
            raise StateError(f"The dataset has changed its size since a state in mid-epoch was loaded. {_AFRESH}")
        if before["dataset files (hash)"] != now["dataset files (hash)"]:
            warn(f"The dataset was replaced after a state was loaded, so this epoch may repeat subjects. {_AFRESH}")
        kept, world = copy.copy(self), setup.planner.world
        kept._setup = setup
        if world != self.planner.world:
            if not self.planner.shard:
                raise StateError(f"The rank or the world size has changed since a state was loaded. {_AFRESH}")
            kept.planner = dataclasses.replace(self.planner, world=world)
            kept.schedule = kept.planner.schedule(position.on(world.size))
        new = Terms(setup, position)
        return new if new.planner.has_shares_of(kept.planner) and new.schedule.has_order_of(kept.schedule) else kept


def state_at_start(setup: Setup, position: Position, rounds_before: int) -> State:
    """Nothing of the epoch has been served, so the state is that of the arguments as they are now."""
    planner, dataset = setup.planner, setup.catalogue.identity
    position, weights = position.on(planner.world.size), _weights_in(planner)
    return State(position, planner.seed, planner.world.rank, dataset, setup.settings(), None, rounds_before, weights)


def terms_of(setup: Setup, state: State) -> Terms:
    """Those of a state in mid-epoch that has been admitted. Its epoch keeps the weights that it began with."""
    return Terms(_with_weights_of(setup, state), state.position)


def admit(setup: Setup, state: State, warn: Warn) -> None:
    """Raise unless the queue can go on from `state`, and warn if it can only come close."""
    planner, position, order = setup.planner, state.position, setup.planner.order
    own = _is_own(planner, state)
    saved, here = dict(state.settings), setup.settings()
    if own:  # Ranks that were split by hand have datasets of their own.
        has_indices = order is not None and order.constant and not position.at_start
        dataset = Terms(setup, position).dataset() if has_indices else setup.catalogue.identity
        saved, here = {**state.dataset, **saved}, {**dataset, **here}
    if not (planner.shard or position.at_start):
        saved["world size (only shard=True resumes on another)"] = position.world_size
        here["world size (only shard=True resumes on another)"] = planner.world.size
    require_same(saved, here)
    if own:
        _require_within_epoch(setup, state)
    if not _with_weights_of(setup, state).planner.has_shares_of(planner):
        warn(
            "The state was saved under other subject_weights. An epoch that it has begun keeps those, and any later "
            'one takes the queue\'s. To go on with the saved ones, set subject_weights to its "subject_weights".'
        )
    if order is not None:
        recorded = own and state.subjects is not None
        order.drawn = {position.keyed_epoch: np.array(state.subjects, np.int64)} if recorded else {}
        order.drawn_for = state.seed, planner.world.rank
        if (position.epoch or not position.at_start) and (generators := order.own_generators()):
            warn(
                f"A state does not hold {', '.join(generators)}, so the epochs that begin from here will not be the "
                "unbroken run's, and may repeat its first ones. Leave the subject sampler without a generator of its "
                "own, or save and restore that too."
            )
    # Lists, and orders that come from one seed for all, are the same as when the state was saved.
    if not (own or position.at_start or (planner.predictable and (order is not None or state.seed == planner.seed))):
        warn(
            f"Rank {planner.world.rank} loaded the state of rank {state.rank}, which does not hold this rank's order, "
            "so the rest of this epoch may repeat some subjects and miss others. Use shard=True, or save each rank's "
            "state."
        )


def _is_own(planner: Planner, state: State) -> bool:
    """Whether a state describes this rank's dataset and order."""
    return planner.splits or state.rank == planner.world.rank


def _weights_in(planner: Planner) -> list[float] | None:
    return None if planner.weights is None else list(planner.weights.tolist())


def _with_weights_of(setup: Setup, state: State) -> Setup:
    if state.weights is None or not _is_own(setup.planner, state):
        return setup
    try:
        return setup.replanned(subject_weights=np.array(state.weights))
    except ArgumentError as error:
        raise StateError("The state is damaged: its weights do not fit. Load an earlier checkpoint.") from error


def _require_within_epoch(setup: Setup, state: State) -> None:
    planner, position, counts = setup.planner, state.position, setup.planner.counts
    if position.at_start:
        return
    if planner.shard:
        worlds = [*position.earlier, (position.world_size, position.delivered)]
        is_within = all(delivered <= -(-planner.length // size) for size, delivered in worlds)
    elif position.earlier:
        is_within = False
    elif planner.predictable:
        lengths = planner.rank_lengths(position.keyed_epoch) or [setup.schedule(position).length]
        is_within = position.delivered <= max(lengths)
    else:
        subjects = state.subjects or []
        is_within = all(0 <= index < len(counts) for index in subjects) and position.delivered <= counts[subjects].sum()
    if not is_within:
        raise StateError("The state is damaged: its position lies outside its epoch. Load an earlier checkpoint.")
