"""Save a queue's position as a state, and load one. A state that cannot be resumed exactly is refused."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from patchq.core.errors import ArgumentError, StateError
from patchq.plan import sampler_state
from patchq.plan.planner import Planner
from patchq.plan.position import EPOCHS_END, Position
from patchq.plan.state import Past, State, reading_a_state, require_same
from patchq.serving.epochs.clock import Clock
from patchq.serving.epochs.epoch_settings import EpochSettings
from patchq.serving.epochs.peers import digest_of
from patchq.serving.setup import Setup

Extras = Callable[[Planner, Position], dict[str, Any]]
"""Gives the keys that the queue adds to a state at this position."""


class Resumer:
    """Saves a queue's position as a state, and loads one. It keeps the settings of a loaded position."""

    def __init__(self, clock: Clock, copied_state: dict[str, Any] | None) -> None:
        self._clock = clock
        self._loaded: EpochSettings | None = None
        self._copied_state = copied_state
        """In a copy of a queue, the original's state. It stands for the settings of the position that was copied."""

    def state(self, setup: Setup, extras: Extras) -> dict[str, Any]:
        """Return the position that has been reached, with the settings that it was reached under."""
        position, progress = self._clock.reached, self._clock.under_way
        settings = self._loaded if progress is None else progress.settings
        if settings and progress and progress.is_on_last_batch:
            last_step = progress.start.after(progress.served + -progress.served % (progress.batch_size or 1))
            position = last_step if settings.unfinished_on_any_rank(last_step) else position
        if position.at_start:  # Nothing of the epoch has been served, so the state has the present arguments.
            planner, dataset, described = setup.planner, setup.catalogue.identity, setup.settings()
            position = planner.fitted(position)
            drawn = None if planner.order is None else planner.order.drawn.get(position.keyed_epoch)
        elif settings is None and self._copied_state is not None:
            return copy.deepcopy(self._copied_state)
        else:
            settings = settings or EpochSettings(setup, position)
            planner, dataset, described, drawn = (
                settings.planner,
                settings.dataset(),
                settings.described,
                settings.drawn,
            )
        subjects, rank = None if drawn is None else drawn.tolist(), planner.world.rank
        more = {"subject_sampler": sampler_state.saved(planner.order), **extras(planner, position)}
        weights, past = planner.listed_weights, self._clock.past
        return State(position, planner.seed, rank, dataset, described, subjects, weights, past, more).to_dict()

    def load(self, setup: Setup, state: State) -> None:
        """Continue from a state that `check_state` has accepted. Its epoch keeps the settings that it began with."""
        position, past = state.position, state.past
        if past.furthest is not None and position.world_size != setup.planner.world.size:
            past = replace(past, furthest=(*past.furthest[:3], EPOCHS_END))  # Its ranks counted their own patches.
        self._clock.load(position, past)
        self._loaded = None if position.at_start else EpochSettings(_as_saved(setup, state), position)

    def skip_to(self, setup: Setup, position: Position) -> None:
        """Make the next pass start later in its epoch."""
        self._loaded = self.settings_at(setup, self._clock.upcoming.on(setup.planner.world.size))
        self._clock.load(position, self._clock.past)

    def seek(self, setup: Setup, position: Position) -> None:
        self._loaded = None if position.at_start else EpochSettings(setup, position)
        self._clock.load(position, Past())

    def settings_at(self, setup: Setup, position: Position) -> EpochSettings:
        """Return the settings for a pass from `position`. Only a loaded position lies in the middle of an epoch."""
        if position.at_start:
            return EpochSettings(setup, position)
        if self._loaded is None:
            saved = setup
            if self._copied_state is not None:
                check_state(setup, state := State.from_dict(self._copied_state))
                restore_draws(setup, state)
                saved = _as_saved(setup, state)
            self._loaded = EpochSettings(saved, position)
        self._loaded = self._loaded.under(setup, position)
        return self._loaded


def check_state(setup: Setup, state: State) -> None:
    """Raise an error unless the queue can continue from `state` exactly."""
    setup = _split_as_saved(setup, state)
    planner, position, order = setup.planner, state.position, setup.planner.order
    own = is_own(planner, state)
    saved, here = dict(state.settings), setup.settings()
    if own:  # Ranks that were split by hand have datasets of their own.
        has_indices = order is not None and order.constant and not position.at_start
        dataset = EpochSettings(setup, position).dataset() if has_indices else setup.catalogue.identity
        saved, here = {**state.dataset, **saved}, {**dataset, **here}
    if not (planner.shard or position.at_start):
        saved["world size (only shard=True resumes on another)"] = position.world_size
        here["world size (only shard=True resumes on another)"] = planner.world.size
    require_same(saved, here)
    if own:
        _require_within_epoch(_as_saved(setup, state), state)
    elif not (position.at_start or _knows_this_ranks_order(planner, state)):
        raise _another_ranks(planner, state)


def seed_for(planner: Planner, state: State) -> int:
    """Return the seed that this rank had when the state was saved."""
    seeds = state.extras.get("seeds", ())
    with reading_a_state():
        return int(seeds[planner.world.rank]) if len(seeds) == planner.world.size else state.seed


def restore_draws(setup: Setup, state: State) -> None:
    """Bring a subject sampler that is not predictable to where it was when the state was saved."""
    planner, position, order = setup.planner, state.position, setup.planner.order
    if order is None or order.predictable:
        return
    own, rank = is_own(planner, state), planner.world.rank
    with reading_a_state():
        sampler_state.restore(order, state.extras.get("subject_sampler"), planner.seed, rank, is_own=own)
    if own and state.subjects is not None:
        order.drawn[position.keyed_epoch] = np.array(state.subjects, np.int64)
    elif not own and (draws := state.extras.get("draws", ())) and not position.at_start:
        drawn = order.draw(position.keyed_epoch, planner.seed, rank, len(planner.counts))
        if draws[rank : rank + 1] != [digest_of(drawn)]:
            raise _another_ranks(planner, state)


def is_own(planner: Planner, state: State) -> bool:
    """Tell whether a state describes this rank's dataset and order."""
    return planner.splits or state.rank == planner.world.rank


def _knows_this_ranks_order(planner: Planner, state: State) -> bool:
    """Tell whether this rank can work out its own order again, from a state that another rank has saved."""
    if not planner.predictable and "draws" in state.extras:  # `restore_draws` compares the result.
        return True
    if planner.order is not None and planner.order.constant:
        return True
    has_seed = planner.seed == state.seed or "seeds" in state.extras
    return has_seed and "subject_sampler" not in state.extras


def _another_ranks(planner: Planner, state: State) -> StateError:
    return StateError(
        f"Rank {planner.world.rank} cannot work out its own order of subjects from the state of rank {state.rank}, so "
        "the rest of the epoch would repeat some subjects and miss others. Save and load each rank's own state, or "
        "use shard=True. To go on without the state, call set_epoch() with the next epoch."
    )


def _split_as_saved(setup: Setup, state: State) -> Setup:
    """Return the setup with the state's `shard`, if a framework decides it. That depends on the number of ranks."""
    was_sharded = bool(state.settings.get("shard"))
    if not setup.is_split_by_framework or was_sharded == setup.planner.shard:
        return setup
    return setup.replanned(shard=was_sharded)


def _as_saved(setup: Setup, state: State) -> Setup:
    """Return the setup that the state's epoch began with."""
    setup = _split_as_saved(setup, state)
    return setup if state.weights is None or not is_own(setup.planner, state) else with_weights(setup, state.weights)


def with_weights(setup: Setup, saved: Any) -> Setup:
    try:
        return setup.replanned(subject_weights=np.array(saved))
    except ArgumentError as error:
        raise StateError("The state is damaged: its weights do not fit. Load an earlier checkpoint.") from error


def _require_within_epoch(setup: Setup, state: State) -> None:
    planner, position, counts = setup.planner, state.position, setup.planner.counts
    subjects = state.subjects or []
    if not all(-len(counts) <= index < len(counts) for index in subjects):
        is_within = False
    elif position.at_start:
        is_within = True
    elif planner.shard:
        worlds = [*position.earlier, (position.world_size, position.delivered)]
        is_within = all(delivered <= -(-planner.length // size) for size, delivered in worlds)
    elif position.earlier:
        is_within = False
    elif planner.predictable:
        lengths = planner.rank_lengths(position.keyed_epoch) or [setup.schedule(position).length]
        is_within = position.delivered <= max(lengths)
    else:
        is_within = position.delivered <= counts[subjects].sum()
    if not is_within:
        raise StateError("The state is damaged: its position lies outside its epoch. Load an earlier checkpoint.")
