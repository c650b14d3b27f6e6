"""Randomness that depends on the seed, the epoch, the visit and the patch, and on nothing else."""

from __future__ import annotations

import contextlib
import enum
import functools
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from threadpoolctl import ThreadpoolController

from patchq.plan.schedule import Visit
from patchq.plan.shuffle import hashed


class Use(enum.IntEnum):
    """What a draw is for. No two uses share a key."""

    LOAD = 0
    TRANSFORM = 1
    PLACE = 2
    PATCH_TRANSFORM = 3
    SUBJECTS = 4


def sequence(visit: Visit, use: Use, number: int = 0) -> np.random.SeedSequence:
    """The key of one use in one visit. `number` is the patch's, or the transform step's."""
    return np.random.SeedSequence(visit.seed, spawn_key=(int(use), number, *visit.key))


def uniforms(visit: Visit, numbers: Sequence[int]) -> list[list[float]]:
    """Four draws from [0, 1) for each patch: the visit's key, hashed with the patch's number."""
    counters = 4 * np.array(numbers, np.uint64)[:, None] + np.arange(4, dtype=np.uint64)
    words = hashed(counters.astype(np.uint64), int(sequence(visit, Use.PLACE).generate_state(1, np.uint64)[0]))
    draws: list[list[float]] = ((words >> np.uint64(11)) * 2.0**-53).tolist()
    return draws


def reseed(seeds: np.random.SeedSequence) -> None:
    """Seed the global generators of torch's CPU, NumPy and `random`. CUDA's are the trainer's."""
    words = seeds.generate_state(8)
    torch.default_generator.manual_seed(int(words[0]) | int(words[1]) << 32)
    np.random.seed(words[2:5])
    random.seed(words[5:].tobytes())


@contextlib.contextmanager
def isolated(seeds: np.random.SeedSequence) -> Iterator[None]:
    """Run users' code as a worker would, then give the trainer back its generators and threads.

    One thread matters as much as the seed: a parallel sum rounds differently for each thread count.
    """
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    threads = torch.get_num_threads()
    try:
        if threads > 1:
            torch.set_num_threads(1)
        reseed(seeds)
        with blas().limit(limits=1):
            yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])


@functools.cache
def blas() -> Any:
    """The BLAS libraries of this process. Finding them is slow, so it is done once."""
    return ThreadpoolController().select(user_api="blas")
