"""A queue's arguments, checked and frozen for as long as none of them is replaced."""

from __future__ import annotations

import functools
import math
import multiprocessing
import os
import sys
from dataclasses import dataclass
from multiprocessing.context import BaseContext
from pathlib import Path
from typing import Any

import numpy as np

from patchq.adapter.samplers import fault_of
from patchq.datasets.catalogue import Catalogue
from patchq.errors import ArgumentError, error_like, one_of, whole_number
from patchq.pipeline.memory import Budget
from patchq.pipeline.remedies import remedies
from patchq.plan.order import SubjectOrder
from patchq.plan.planner import Planner
from patchq.plan.position import Position
from patchq.plan.schedule import Schedule
from patchq.plan.shuffle import key_of
from patchq.plan.world import World
from patchq.visits.maker import PatchMaker
from patchq.visits.source import VolumeSource
from patchq.workers.pool import Options

MOST_WORKERS = 4096


@dataclass(frozen=True, eq=False)
class Arguments:
    """A queue's arguments, as they stood at one moment."""

    subjects_dataset: Any
    max_length: int
    samples_per_volume: int
    sampler: Any
    subject_sampler: Any
    num_workers: int
    shuffle_subjects: bool
    shuffle_patches: bool
    seed: int
    order_seed: int
    shard: bool | World | None
    uneven: str
    cache_dir: str | os.PathLike[str] | None
    patch_transform: Any
    on_error: str
    timeout: float | None
    multiprocessing_context: str | BaseContext | None
    prefetch_factor: int
    worker_init_fn: Any


class Setup:
    """All that follows from a queue's arguments: its catalogue, its planner and its patch maker."""

    def __init__(self, arguments: Arguments, order: SubjectOrder | None, world: World) -> None:
        _validate(arguments, order)
        self.arguments = given = arguments
        self.max_length, self.workers = _buffer_length(given.max_length), int(given.num_workers)
        self.skips = given.on_error == "skip"
        worker_seed = key_of("workers", int(given.seed), world.rank) >> 2
        self.options = Options(
            given.multiprocessing_context, given.timeout, given.worker_init_fn, worker_seed, given.subjects_dataset
        )
        self.catalogue = Catalogue(given.subjects_dataset, given.samples_per_volume)
        self.planner = Planner(
            self.catalogue.counts,
            world,
            order,
            shard=bool(given.shard),
            shuffle_subjects=bool(given.shuffle_subjects),
            window=self.max_length if given.shuffle_patches else 1,
            uneven=given.uneven,
            seed=int(given.seed),
            order_seed=int(given.order_seed),
        )
        folder = None if given.cache_dir is None else Path(given.cache_dir).expanduser().absolute()
        self.maker = PatchMaker(VolumeSource(self.catalogue, folder), given.sampler, given.patch_transform, world.rank)
        self._latest: tuple[Any, Schedule] | None = None

    def schedule(self, position: Position) -> Schedule:
        """Remembered, so that asking for the length again costs nothing."""
        position, order = position.on(self.planner.world.size), self.planner.order
        key = position.keyed_epoch, position.earlier, None if order is None else order.snapshot()
        if self._latest is None or self._latest[0] != key:
            self._latest = key, self.planner.schedule(position)
        return self._latest[1]

    @functools.cached_property
    def remedies(self) -> dict[str, str]:
        return remedies(self.maker)

    def require_working_sampler(self) -> None:
        """Not a part of construction, since a queue with any sampler has its lengths."""
        if (fault := fault_of(self.arguments.sampler)) is not None:
            raise error_like(ArgumentError, *fault)

    def budget(self) -> Budget:
        return Budget(self.max_length, self.workers, self.arguments.prefetch_factor, int(self.catalogue.counts.max()))

    def settings(self) -> dict[str, Any]:
        """What a saved state must agree on."""
        sampler, count = self.arguments.sampler, self.arguments.samples_per_volume
        return {
            "max_length": self.max_length,
            "samples_per_volume": int(count) if hasattr(count, "__index__") else None,
            "shuffle_patches": bool(self.arguments.shuffle_patches),
            "sampler": type(sampler).__name__,
            "patch_size": np.asarray(getattr(sampler, "patch_size", None)).tolist(),
            **self.planner.describe(),
        }


def _validate(given: Arguments, order: SubjectOrder | None) -> None:
    whole_number("num_workers", given.num_workers, 0, MOST_WORKERS)
    for name in ("seed", "order_seed"):
        whole_number(name, getattr(given, name))
    one_of("uneven", given.uneven, "keep", "pad", "drop")
    one_of("on_error", given.on_error, "raise", "skip")
    for name, fits, wanted in (
        ("sampler", callable(given.sampler) and not isinstance(given.sampler, type), "a patch sampler"),
        ("subject_sampler", order is None or _is_iterable(order.sampler), "an iterable of indices"),
        ("patch_transform", given.patch_transform is None or callable(given.patch_transform), "callable"),
        ("shard", isinstance(given.shard, bool | World | None), "True, False, None or a patchq.World"),
        ("cache_dir", isinstance(given.cache_dir, str | os.PathLike | None), "a path"),
        ("timeout", isinstance(given.timeout, int | float | None), "a number of seconds"),
    ):
        if not fits:
            raise error_like(ArgumentError, TypeError, f"{name} must be {wanted}, not {getattr(given, name)!r}.")
    if given.timeout is not None and not 0 < given.timeout <= math.inf:
        raise ArgumentError(f"timeout must be above 0 seconds, or None for no limit, not {given.timeout}.")
    if not isinstance(given.multiprocessing_context, BaseContext | None):
        one_of("multiprocessing_context", given.multiprocessing_context, *multiprocessing.get_all_start_methods())
    if order is None:
        return
    if given.shuffle_subjects:
        raise ArgumentError("shuffle_subjects cannot be True with a subject_sampler, which decides the order.")
    if given.shard:
        raise ArgumentError("shard and subject_sampler would each split the subjects. Pass only one of them.")
    if given.uneven != "keep" and not order.splits:
        raise ArgumentError(
            f"uneven={given.uneven!r} needs every rank's share, which only a DistributedSampler or a ShardSampler "
            f"tells, not a {type(order.sampler).__name__}. Use one of those, or shard=True."
        )


def _buffer_length(value: Any) -> int:
    """TorchIO takes 1e3 and infinity too."""
    if isinstance(value, float) and (value.is_integer() or value == math.inf):
        value = int(min(value, sys.maxsize))
    return whole_number("max_length", value, 1)


def _is_iterable(value: Any) -> bool:
    """Without calling `iter`, which would draw a random sampler."""
    return hasattr(value, "__iter__") or hasattr(value, "__getitem__")
