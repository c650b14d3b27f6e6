"""A queue's arguments after their checks. They stay fixed until the user replaces one."""

from __future__ import annotations

import copy
import dataclasses
import functools
from typing import Any

import numpy as np

from patchq.core import system
from patchq.core.errors import ArgumentError, error_like
from patchq.core.refusals import allowed_kinds
from patchq.data.datasets.catalogue import Catalogue
from patchq.patches.maker import PatchMaker
from patchq.patches.sampling.torchio_samplers import fault_of
from patchq.plan.planner import Planner
from patchq.plan.position import Position
from patchq.plan.schedule import Schedule
from patchq.plan.shuffle import key_of
from patchq.plan.subject_order import SubjectOrder
from patchq.plan.world import World
from patchq.serving.arguments import Arguments, buffer_length, validate, validate_weights
from patchq.serving.budget import Budget
from patchq.transforms.monai_steps import misplaced_objects
from patchq.volumes.source import VolumeSource
from patchq.workers.pool import WorkerOptions


class Setup:
    """The objects that are built from a queue's arguments: its catalogue, its planner and its patch maker."""

    is_split_by_framework = False
    """Whether the user has left it to a training framework to split the epoch over the ranks."""

    def __init__(self, arguments: Arguments, order: SubjectOrder | None, world: World) -> None:
        validate(arguments, order)
        self.arguments = given = arguments
        self.max_length = buffer_length(given.max_length)
        self.workers = int(given.num_workers) if system.HAS_WORKERS else 0
        self.skips = given.on_error == "skip"
        worker_seed = key_of("workers", int(given.seed), world.rank) >> 2
        self.options = WorkerOptions(
            given.multiprocessing_context, given.timeout, given.worker_init_fn, worker_seed, given.subjects_dataset
        )
        self.catalogue = Catalogue(given.subjects_dataset, given.samples_per_volume)
        transforms = [given.patch_transform, *(base.transform for base in self.catalogue.bases.values() if base.stock)]
        for fault in misplaced_objects(given.sampler, transforms):
            raise ArgumentError(fault)
        self.planner = self._planner(order, world)
        source = VolumeSource(
            self.catalogue,
            given.cache_dir,
            bool(given.cache_compression),
            allowed_kinds(given.allow),
            cache_limit=given.cache_limit,
        )
        self.maker = PatchMaker(source, given.sampler, given.patch_transform, world.rank)
        self._latest: tuple[Any, Schedule] | None = None

    def replanned(self, **shares: Any) -> Setup:
        """Return a setup with other arguments that decide only the plan. It keeps the maker, and so the workers."""
        new = copy.copy(self)
        new.arguments, new._latest = dataclasses.replace(self.arguments, **shares), None
        validate(new.arguments, self.planner.order)
        new.planner = new._planner(self.planner.order, self.planner.world)
        return new

    def schedule(self, position: Position) -> Schedule:
        """Return the schedule of a position's epoch.

        The latest one is remembered, so a second `len()` costs nothing.
        """
        position, order = self.planner.fitted(position), self.planner.order
        key = position.keyed_epoch, position.earlier, position.shift, None if order is None else order.contents()
        if self._latest is None or self._latest[0] != key:
            self._latest = key, self.planner.schedule(position)
        return self._latest[1]

    def begin(self) -> None:
        """Get ready to load this rank's subjects."""
        self.maker.source.begin(lambda: self.planner.own_subjects.tolist())

    def reserve(self) -> None:
        self.maker.source.reserve(lambda: self.planner.own_subjects.tolist())

    def forget_schedule(self) -> None:
        self._latest = None

    @functools.cached_property
    def remedies(self) -> dict[str, str]:
        return self.maker.source.plans.remedies()

    def require_working_sampler(self) -> None:
        """Raise an error if the sampler can give no patch. The constructor does not, since lengths need no sampler."""
        if (fault := fault_of(self.arguments.sampler)) is not None:
            raise error_like(ArgumentError, *fault)

    def budget(self) -> Budget:
        return Budget(self.max_length, self.workers, self.arguments.prefetch_factor, int(self.catalogue.counts.max()))

    def settings(self) -> dict[str, Any]:
        """Return the settings that a saved state must match."""
        sampler, count = self.arguments.sampler, self.arguments.samples_per_volume
        return {
            "max_length": self.max_length,
            "samples_per_volume": int(count) if hasattr(count, "__index__") else None,
            "shuffle_patches": bool(self.arguments.shuffle_patches),
            "sampler": type(sampler).__name__,
            "patch_size": np.asarray(getattr(sampler, "patch_size", None)).tolist(),
            **self.planner.describe(),
        }

    def _planner(self, order: SubjectOrder | None, world: World) -> Planner:
        given = self.arguments
        if given.subject_weights is not None:
            validate_weights(given.subject_weights, self.catalogue, given.patches_per_epoch)
        return Planner(
            self.catalogue.counts,
            world,
            order,
            shard=bool(given.shard),
            shuffle_subjects=bool(given.shuffle_subjects) and not given.evaluation,
            window=self.max_length if given.shuffle_patches and not given.evaluation else 1,
            uneven=given.uneven or "keep",
            seed=int(given.seed),
            order_seed=int(given.order_seed),
            patches_per_epoch=None if given.patches_per_epoch is None else int(given.patches_per_epoch),
            weights=given.subject_weights,
            evaluation=bool(given.evaluation),
            static=bool(given.static),
        )
