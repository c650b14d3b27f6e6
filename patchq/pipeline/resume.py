"""Between a queue's position and its saved state."""

from __future__ import annotations

import numpy as np

from patchq.errors import StateError
from patchq.pipeline.setup import Setup
from patchq.plan.clock import Position
from patchq.plan.state import State, require_same


def state_at(setup: Setup, position: Position) -> State:
    planner, subjects = setup.planner, None
    if position.at_start:
        position = position.on(planner.world.size)
    elif not planner.predictable:
        subjects = setup.schedule(position).plan().subjects
    return State(position, planner.seed, planner.world.rank, setup.dataset(position), setup.settings(), subjects)


def admit(setup: Setup, state: State) -> str | None:
    """Raise unless the queue can go on from `state`. Returns a warning if it can only come close."""
    planner, position = setup.planner, state.position
    own = planner.splits or state.rank == planner.world.rank
    saved, here = dict(state.settings), setup.settings()
    if own:  # Ranks that were split by hand have datasets of their own.
        saved, here = {**state.dataset, **saved}, {**setup.dataset(position), **here}
    if not (planner.shard or position.at_start):
        saved["world size (only shard=True resumes on another)"] = position.world_size
        here["world size (only shard=True resumes on another)"] = planner.world.size
    require_same(saved, here)
    if planner.shard and position.delivered > -(-int(planner.counts.sum()) // position.world_size):
        raise StateError(f"The state is damaged: its {position.delivered} patches are more than the epoch has.")
    if planner.order is not None:
        recorded = own and state.subjects is not None
        planner.order.drawn = {position.epoch: np.array(state.subjects, np.int64)} if recorded else {}
    # Lists, and orders that come from one seed for all, are the same as when the state was saved.
    if own or position.at_start or (planner.predictable and (planner.order is not None or state.seed == planner.seed)):
        return None
    return (
        f"Rank {planner.world.rank} loaded the state of rank {state.rank}, which does not hold this rank's order, so "
        "the rest of this epoch may repeat some subjects and miss others. Use shard=True, or save each rank's state."
    )
