"""The warnings and log messages that a queue gives about its passes."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Container, Iterator
from typing import Any

import numpy as np

from patchq.core.errors import ArgumentError, printable
from patchq.core.refusals import allowing, refuse
from patchq.serving.batches.chain import Request
from patchq.serving.epochs.epoch_settings import EpochSettings
from patchq.serving.epochs.peers import EVEN_LENGTHS, is_live, unequal_lengths
from patchq.serving.setup import Setup
from patchq.transforms.fast.drawing import can_be_fused
from patchq.transforms.fast.forms import version_warnings
from patchq.transforms.plan import late_step_warnings, with_first_unfused_step
from patchq.transforms.steps import faults_on_patches, leaf_steps, steps_of
from patchq.volumes.cache.keys.prefix import CachedPrefix
from patchq.volumes.source import VolumeSource

ON_A_THREAD = (
    "A queue without workers is being read on a thread other than the main one. Its transforms share the process's "
    "random generators, so if another thread draws at the same time, the run cannot be reproduced bit for bit. Set "
    "num_workers to 1 or more, which also prefetches."
)


class Notices:
    """Gives each warning and log message once in a queue's life."""

    def __init__(self) -> None:
        self.verbose = False
        """Whether a pass prints its figures when it ends."""
        self._said: set[object] = set()
        self._setup: Setup | None = None

    def warn(self, message: str, topic: object = None) -> None:
        """Warn once for each topic. By default the topic is the message itself."""
        if (topic := topic or message) not in self._said:
            self._said.add(topic)
            warnings.warn(printable(message), stacklevel=2)

    def log_cache(self, setup: Setup) -> None:
        for level, message in about_cache(setup.maker.source):
            if message not in self._said:
                self._said.add(message)
                logging.getLogger("patchq").log(level, "%s", message)

    def before_pass(self, settings: EpochSettings, request: Request) -> None:
        """Give the warnings that are due before a pass."""
        if self._setup is not (setup := settings.setup):
            with allowing(setup.maker.source.allow):
                for fault in faults_on_patches(setup.arguments.patch_transform):
                    refuse("patch_transform", fault, error=ArgumentError)
            self._setup = setup
            self.log_cache(setup)
            for message in late_step_warnings(setup.arguments.patch_transform):
                self.warn(message, "late")
            for message in about_torchio(setup.maker.source, setup.arguments.patch_transform):
                self.warn(message)
        for topic, message in _about_epoch(setup, request, self._said):
            self.warn(message, topic)


def about_torchio(source: VolumeSource, patch_transform: Any = None) -> Iterator[str]:
    """Yield a warning if TorchIO's version keeps any step from its fast form."""
    transforms = [base.transform for base in source.catalogue.distinct_bases() if base.stock]
    on_patches = with_first_unfused_step(patch_transform)
    unfused = [part for part, end in on_patches if end is not None or not can_be_fused(part)]
    return version_warnings([part for transform in transforms for part in leaf_steps(transform)], unfused)


def about_cache(source: VolumeSource) -> Iterator[tuple[int, str]]:
    """Yield a log level and a message about what is cached for each dataset."""
    if source.cache is None:
        return
    for base in source.catalogue.bases.values():
        if base.stock:
            prefix = CachedPrefix.of(steps_of(base.transform))
            yield logging.WARNING if prefix.could_be_marked else logging.INFO, str(prefix)
        else:
            yield (
                logging.WARNING,
                f"Nothing is cached: {type(base.dataset).__name__} has its own __getitem__, which the cache would "
                "bypass. Move its work into the transform of a tio.SubjectsDataset, wrapped in patchq.cacheable().",
            )


def _about_epoch(setup: Setup, request: Request, said: Container[object]) -> Iterator[tuple[str, str]]:
    """Yield the topic and the text of each warning about an epoch."""
    planner, total = setup.planner, setup.planner.length
    if (
        planner.order is None
        and setup.arguments.shard is None
        and planner.world.size > 1
        and not setup.is_split_by_framework
    ):
        what = "a whole epoch" if planner.is_resampled else "every subject"
        yield (
            "unsharded",
            f"Each of the {planner.world.size} ranks is serving {what}: {total} patches an epoch. Pass "
            f"shard=True to split them, which gives each rank {-(-total // planner.world.size)}, or shard=False if "
            "every rank already has its own subjects.",
        )
    if planner.weights is not None and len(idle := np.flatnonzero((planner.weights > 0) & (planner.counts == 0))):
        yield (
            "idle",
            f"{setup.catalogue.name(int(idle[0]))} has a weight and 0 patches a visit, so the other subjects take its "
            "share. Raise its num_samples, or give it the weight 0.",
        )
    is_unchecked = setup.arguments.uneven is None and not planner.evaluation and not is_live(planner)
    if is_unchecked and "uneven" not in said and (lengths := unequal_lengths(planner, request)):
        yield "uneven", f"{lengths} That is refused in a live process group, where it would hang. {EVEN_LENGTHS}"
    if setup.options.timeout is not None and not setup.arguments.num_workers:
        yield "timeout", "timeout has no effect without workers. Set num_workers to 1 or more."
