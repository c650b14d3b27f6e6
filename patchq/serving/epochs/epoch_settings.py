"""The settings that an epoch began with, which hold until the epoch ends."""

from __future__ import annotations

import copy
import dataclasses
import hashlib
from typing import Any

from patchq.core.errors import ArgumentError, StateError
from patchq.plan.position import Position
from patchq.plan.world import World
from patchq.serving.batches.chain import Batching, Request
from patchq.serving.setup import Setup

_START_AGAIN = "Load the state after making that change, or call set_epoch() with another epoch to start again."


class EpochSettings:
    """The settings and the schedule of one epoch. They stay as they are when the user changes an argument."""

    def __init__(self, setup: Setup, position: Position) -> None:
        self.setup = setup
        """The latest setup that these settings were compared with. It makes the patches."""
        self.planner, self.schedule = setup.planner, setup.schedule(position)
        self._catalogue, self.described = setup.catalogue, setup.settings()
        order, size = self.planner.order, len(self.planner.counts)
        self._listed = order.draw(0, 0, 0, size).astype("<i8") if order is not None and order.constant else None
        self.drawn = None if order is None else order.drawn.get(position.keyed_epoch)
        """The epoch's subject indices, if they come from a sampler that cannot repeat its draw."""

    def request(self, start: Position, batching: Batching) -> Request:
        return Request(self.planner.redrawn(self.schedule, start), start, batching)

    def refuse_dropped_evaluation(self, request: Request) -> None:
        if self.planner.evaluation and (dropped := self.schedule.length - request.start.delivered - request.length) > 0:
            raise ArgumentError(
                f"evaluation=True serves each subject's patches exactly once, and drop_last would leave out {dropped} "
                "of this rank's. Pass drop_last=False to the loader."
            )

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
        if self._listed is None:
            return self._catalogue.identity
        return {**self._catalogue.identity, "indices (hash)": hashlib.sha256(self._listed.data).hexdigest()[:16]}

    def under(self, setup: Setup, position: Position) -> EpochSettings:
        """Return the settings to continue with under new arguments. A change of the order waits for the next epoch."""
        if setup is self.setup:
            return self
        before, now = self._catalogue.identity, setup.catalogue.identity
        if any(before[name] != now[name] for name in ("dataset size", "dataset files (hash)")):
            raise StateError(f"The dataset has changed since a state in mid-epoch was loaded. {_START_AGAIN}")
        kept, world = copy.copy(self), setup.planner.world
        kept.setup = setup
        if world != self.planner.world:
            if not self.planner.shard:
                raise StateError(f"The rank or the world size has changed since a state was loaded. {_START_AGAIN}")
            kept.planner = dataclasses.replace(self.planner, world=world)
            kept.schedule = kept.planner.schedule(position.on(world.size))
        new = EpochSettings(setup, position)
        is_alike = new.planner.has_same_shares(kept.planner) and new.schedule.has_same_order(kept.schedule)
        return new if is_alike else kept
