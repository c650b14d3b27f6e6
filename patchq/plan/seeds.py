"""Random numbers that depend only on the seed, the epoch, the visit and the patch."""

from __future__ import annotations

import enum
from collections.abc import Sequence

import numpy as np

from patchq.plan.shuffle import hashed
from patchq.plan.visits import Visit


class Use(enum.IntEnum):
    """The purposes of random draws. Each purpose has its own seeds."""

    LOAD = 0
    TRANSFORM = 1
    PLACE = 2
    PATCH_TRANSFORM = 3
    SUBJECTS = 4


def seeds_for(visit: Visit, use: Use, number: int = 0) -> np.random.SeedSequence:
    """Return the seeds for one use in one visit. `number` is the patch's number, or the transform step's."""
    return np.random.SeedSequence(visit.seed, spawn_key=(int(use), number, *visit.key))


def uniforms(visit: Visit, numbers: Sequence[int], use: Use = Use.PLACE, count: int = 4) -> list[list[float]]:
    """Return `count` numbers in [0, 1) for each patch, by hashing the visit's key with the patch's number."""
    counters = count * np.array(numbers, np.uint64)[:, None] + np.arange(count, dtype=np.uint64)
    words = hashed(counters.astype(np.uint64), int(seeds_for(visit, use).generate_state(1, np.uint64)[0]))
    draws: list[list[float]] = ((words >> np.uint64(11)) * 2.0**-53).tolist()
    return draws
