"""Randomness that depends on the seed, the epoch, the visit and the patch, and on nothing else."""

from __future__ import annotations

import enum
from collections.abc import Sequence

import numpy as np

from patchq.plan.shuffle import hashed
from patchq.plan.visits import Visit


class Use(enum.IntEnum):
    """What a draw is for. No two uses share a key."""

    LOAD = 0
    TRANSFORM = 1
    PLACE = 2
    PATCH_TRANSFORM = 3
    SUBJECTS = 4


def seeds_for(visit: Visit, use: Use, number: int = 0) -> np.random.SeedSequence:
    """The key of one use in one visit. `number` is the patch's, or the transform step's."""
    return np.random.SeedSequence(visit.seed, spawn_key=(int(use), number, *visit.key))


def uniforms(visit: Visit, numbers: Sequence[int]) -> list[list[float]]:
    """Four draws from [0, 1) for each patch: the visit's key, hashed with the patch's number."""
    counters = 4 * np.array(numbers, np.uint64)[:, None] + np.arange(4, dtype=np.uint64)
    words = hashed(counters.astype(np.uint64), int(seeds_for(visit, Use.PLACE).generate_state(1, np.uint64)[0]))
    draws: list[list[float]] = ((words >> np.uint64(11)) * 2.0**-53).tolist()
    return draws
