"""`static=True`: deal the subjects to the ranks once, so that each rank keeps its own in all epochs.

The subjects are laid end to end in one fixed order, and that row is cut into equal parts. So neighbouring ranks may
share the one subject that a cut goes through.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from patchq.plan.shards import even_part
from patchq.plan.shuffle import Ints
from patchq.plan.visits import SharedSubject
from patchq.plan.weights import Weights
from patchq.plan.world import World

_ROUNDING_ERROR = 1e-13


class Dealt(NamedTuple):
    """One rank's patches of each subject of the dataset. It is 0 for the subjects of other ranks."""

    counts: Ints
    shared: tuple[SharedSubject, ...]


def dealt_counts(counts: Ints, order: Ints, world: World) -> Dealt:
    """Return a rank's equal part of the patches. If there are fewer patches than ranks, it may be the last patch."""
    ends = np.cumsum(counts[order])
    starts, part = ends - counts[order], even_part(int(ends[-1]), world) or range(ends[-1] - 1, ends[-1])
    own, firsts = np.zeros_like(counts), np.zeros_like(counts)
    own[order] = ends.clip(part.start, part.stop) - starts.clip(part.start, part.stop)
    firsts[order] = (part.start - starts).clip(0)
    shared = np.flatnonzero((own > 0) & (own < counts)).tolist()
    return Dealt(own, tuple(SharedSubject(index, int(firsts[index]), int(counts[index])) for index in shared))


def dealt_weights(weights: Weights, order: Ints, world: World) -> Weights:
    """Return a rank's equal part of the weights. Over all ranks, each subject keeps its weight."""
    ends = np.cumsum(weights[order] / weights.max())
    ends = (ends / ends[-1]).clip(world.rank / world.size, (world.rank + 1) / world.size)
    own = np.zeros_like(weights)
    own[order] = np.diff(ends, prepend=world.rank / world.size)
    return np.where(own > _ROUNDING_ERROR, own, 0)
