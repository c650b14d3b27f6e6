"""The settings that an epoch began with, which hold until the epoch ends."""

from __future__ import annotations

import copy
import dataclasses
import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np

from patchq.config.setup import Setup
from patchq.errors import StateError
from patchq.plan.position import Position
from patchq.plan.state import State
from patchq.plan.world import World

_START_AGAIN = "Load the state after making that change, or call set_epoch() with another epoch to start again."


class EpochSettings:
    """The settings and the schedule of one epoch. They stay as they are when the user changes an argument."""

    def __init__(self, setup: Setup, position: Position) -> None:
        self.setup = setup
        """The latest setup that these settings were compared with. It makes the patches."""
        self.planner, self.schedule = setup.planner, setup.schedule(position)
        self._catalogue, self._described = setup.catalogue, setup.settings()

    def state_at(self, position: Position) -> State:
        planner = self.planner
        subjects = None if planner.predictable else self.schedule.plan().subjects
        rank, weights = planner.world.rank, planner.listed_weights
        return State(position, planner.seed, rank, self.dataset(), self._described, subjects, weights=weights)

    def unfinished_on_any_rank(self, position: Position) -> bool:
        """Tell whether this is an evaluation in which some rank has patches left at `position`."""
        planner = self.planner
        if not (planner.evaluation and planner.splits):
            return False
        first_rank = dataclasses.replace(planner, world=World(0, planner.world.size))  # With shard, it has the most.
        if planner.shard:
            return position.delivered < first_rank.schedule(position).length
        return position.delivered < max(planner.rank_lengths(position.keyed_epoch))

    def dataset(self) -> dict[str, Any]:
        """Return the facts about the dataset that a state must match. A fixed list of indices is one of them."""
        if self.planner.order is None or not self.planner.order.constant:
            return self._catalogue.identity
        indices = np.array(self.schedule.plan().subjects, "<i8")
        return {**self._catalogue.identity, "indices (hash)": hashlib.sha256(indices.data).hexdigest()[:16]}

    def under(self, setup: Setup, position: Position, warn: Callable[[str], None]) -> EpochSettings:
        """Return the settings to continue with under new arguments. A change of the order waits for the next epoch."""
        if setup is self.setup:
            return self
        before, now = self._catalogue.identity, setup.catalogue.identity
        if before["dataset size"] != now["dataset size"]:
            raise StateError(f"The dataset has changed its size since a state in mid-epoch was loaded. {_START_AGAIN}")
        if before["dataset files (hash)"] != now["dataset files (hash)"]:
            warn(
                f"The dataset was replaced after a state was loaded, so this epoch may repeat subjects. {_START_AGAIN}"
            )
        kept, world = copy.copy(self), setup.planner.world
        kept.setup = setup
        if world != self.planner.world:
            if not self.planner.shard:
                raise StateError(f"The rank or the world size has changed since a state was loaded. {_START_AGAIN}")
            kept.planner = dataclasses.replace(self.planner, world=world)
            kept.schedule = kept.planner.schedule(position.on(world.size))
        new = EpochSettings(setup, position)
        return new if new.planner.has_same_shares(kept.planner) and new.schedule.has_same_order(kept.schedule) else kept
