"""Save a queue's position as a state, and check and load a state."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from patchq.config.setup import Setup
from patchq.errors import ArgumentError, StateError
from patchq.passes.clock import Clock
from patchq.passes.epoch_settings import EpochSettings
from patchq.plan.planner import Planner
from patchq.plan.position import Position
from patchq.plan.state import State, require_same


class Resumer:
    """Saves a queue's position as a state, and loads one. It keeps the settings of a loaded position."""

    def __init__(self, clock: Clock, warn: Callable[[str], None], copied_state: dict[str, Any] | None) -> None:
        self._clock, self._warn = clock, warn
        self._loaded: EpochSettings | None = None
        self._copied_state = copied_state
        """In a copy of a queue, the original's state. It stands for the settings of the position that was copied."""

    def state(self, setup: Setup) -> dict[str, Any]:
        """Return the position that has been reached, with the settings that it was reached under."""
        position, progress = self._clock.reached, self._clock.under_way
        settings = self._loaded if progress is None else progress.settings
        if settings and progress and progress.is_on_last_batch:
            last_step = progress.start.after(progress.served + -progress.served % (progress.batch_size or 1))
            position = last_step if settings.unfinished_on_any_rank(last_step) else position
        if position.at_start:  # Nothing of the epoch has been served, so the state has the present arguments.
            planner, dataset, rounds = setup.planner, setup.catalogue.identity, self._clock.rounds_before
            position, rank, weights = position.on(planner.world.size), planner.world.rank, planner.listed_weights
            return State(position, planner.seed, rank, dataset, setup.settings(), None, rounds, weights).to_dict()
        if settings is None and self._copied_state is not None:
            return copy.deepcopy(self._copied_state)
        return (settings or EpochSettings(setup, position)).state_at(position).to_dict()

    def load(self, setup: Setup, state: State) -> None:
        """Continue from a state that `check_state` has accepted. Its epoch keeps the weights that it began with."""
        self._clock.load(state.position, state.rounds_before)
        position = state.position
        self._loaded = None if position.at_start else EpochSettings(_with_weights_of(setup, state), position)

    def settings_at(self, setup: Setup, position: Position) -> EpochSettings:
        """Return the settings for a pass from `position`. Only a loaded position lies in the middle of an epoch."""
        if position.at_start:
            return EpochSettings(setup, position)
        if self._loaded is None:
            saved = setup
            if self._copied_state is not None:
                check_state(setup, state := State.from_dict(self._copied_state), self._warn)
                saved = _with_weights_of(setup, state)
            self._loaded = EpochSettings(saved, position)
        self._loaded = self._loaded.under(setup, position, self._warn)
        return self._loaded


def check_state(setup: Setup, state: State, warn: Callable[[str], None]) -> None:
    """Raise an error unless the queue can continue from `state`. Warn if it cannot continue exactly."""
    planner, position, order = setup.planner, state.position, setup.planner.order
    own = _is_own(planner, state)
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
        _require_within_epoch(setup, state)
    if not _with_weights_of(setup, state).planner.has_same_shares(planner):
        warn(
            "The state was saved under other subject_weights. An unfinished epoch keeps the saved weights, and later "
            'epochs use the queue\'s. To keep the saved weights, set subject_weights to state["subject_weights"].'
        )
    if order is not None:
        recorded = own and state.subjects is not None
        order.drawn = {position.keyed_epoch: np.array(state.subjects, np.int64)} if recorded else {}
        order.drawn_for = state.seed, planner.world.rank
        if (position.epoch or not position.at_start) and (generators := order.own_generators()):
            warn(
                f"A state does not hold {', '.join(generators)}, so the epochs that begin from here will differ "
                "from an uninterrupted run, and may repeat the first epochs. Give the subject sampler no generator of "
                "its own, or save and restore that generator too."
            )
    # Lists, and orders that come from one seed for all, are the same as when the state was saved.
    if not (own or position.at_start or (planner.predictable and (order is not None or state.seed == planner.seed))):
        warn(
            f"Rank {planner.world.rank} loaded the state of rank {state.rank}, which does not hold this rank's order, "
            "so the rest of this epoch may repeat some subjects and miss others. Use shard=True, or save each rank's "
            "state."
        )


def _is_own(planner: Planner, state: State) -> bool:
    """Tell whether a state describes this rank's dataset and order."""
    return planner.splits or state.rank == planner.world.rank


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
