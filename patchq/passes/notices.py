"""The warnings and log messages that a queue gives about its passes."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Container, Iterator
from typing import Any

import numpy as np

from patchq.adapter.augment.draw import can_be_fused
from patchq.adapter.augment.forms import version_warnings
from patchq.adapter.augment.placement import late_step_warnings, with_first_unfused_step
from patchq.adapter.steps import faults_on_patches, leaf_steps, steps_of
from patchq.cache.prefix import CachedPrefix
from patchq.config.setup import Setup
from patchq.errors import first_few
from patchq.passes import callers
from patchq.passes.clock import Clock
from patchq.plan.position import Position
from patchq.visits.source import VolumeSource

ON_A_THREAD = (
    "A queue without workers is being read on a thread other than the main one. Its transforms share the process's "
    "random generators, so any draw on another thread changes the patches, and is itself repeated. Set num_workers to "
    "1 or more, which also prefetches."
)


class Notices:
    """Gives each warning and log message once in a queue's life."""

    def __init__(self) -> None:
        self.verbose = False
        """Whether a pass prints its figures when it ends."""
        self._said: set[object] = set()
        self._setup: Setup | None = None
        self._lengths: set[int] = set()
        """The lengths of this rank's epochs under the current setup."""

    def warn(self, message: str, topic: object = None) -> None:
        """Warn once for each topic. By default the topic is the message itself."""
        if (topic := topic or message) not in self._said:
            self._said.add(topic)
            warnings.warn(message, stacklevel=2)

    def log_cache(self, setup: Setup) -> None:
        for level, message in about_cache(setup.maker.source):
            if message not in self._said:
                self._said.add(message)
                logging.getLogger("patchq").log(level, "%s", message)

    def before_pass(self, setup: Setup, start: Position, length: int, delivering: int) -> None:
        """Give the warnings that are due before a pass.

        It is `delivering` this many of its epoch's `length` patches.
        """
        if self._setup is not setup:
            self._setup, self._lengths = setup, set()
            self.log_cache(setup)
            for fault in faults_on_patches(setup.arguments.patch_transform):
                self.warn(fault)
            for message in late_step_warnings(setup.arguments.patch_transform):
                self.warn(message, "late")
            for message in about_torchio(setup.maker.source, setup.arguments.patch_transform):
                self.warn(message)
        self._lengths.add(length)
        for topic, message in _about_epoch(setup, start.keyed_epoch, self._lengths, self._said):
            self.warn(message, topic)
        if setup.planner.evaluation and (dropped := length - start.delivered - delivering) > 0:
            self.warn(
                f"drop_last leaves out {dropped} of this rank's patches, so the evaluation depends on the batch size "
                "and the number of ranks. Pass drop_last=False.",
                "drop_last",
            )
        if start.at_start and not start.keyed_epoch and (step := callers.lightnings_training_step()):
            self.warn(
                f"Lightning is at step {step}, and this queue is at the start of epoch 0, so training will repeat its "
                "first epochs. A stock loader passes on neither the epoch nor the position: use patchq.SubjectsLoader.",
                "Lightning",
            )

    def about_clock(self, setup: Setup, clock: Clock) -> None:
        """Warn if the passes so far have skipped subjects or repeated an epoch."""
        if setup.planner.evaluation:  # Its epochs are all alike.
            return
        if clock.abandoned >= 2 and not setup.planner.shuffles:
            self.warn(
                "Passes keep ending early and the subjects are not shuffled, so the later ones are never served. "
                "Shuffle the subjects, or finish each pass."
            )
        if (epoch := clock.repeated_epoch) is not None:
            self.warn(
                f"Epoch {epoch} is being served again: after set_epoch({epoch - 1}), a second pass had gone on to it. "
                "Call set_epoch with a new number before every pass, or not at all.",
                "repeated",
            )


def out_of_step(rank: int, epoch: int) -> str:
    return (
        f"Rank {rank} has gone on to epoch {epoch} after a pass that it did not finish. If the other ranks made no "
        "such pass, they are in another epoch, and subjects are repeated and missed. Call set_epoch before each epoch."
    )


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


def _about_epoch(setup: Setup, epoch: int, lengths: set[int], said: Container[object]) -> Iterator[tuple[str, str]]:
    """Yield the topic and the text of each warning about an epoch. `lengths` has this rank's epoch lengths so far."""
    planner, total = setup.planner, setup.planner.length
    if planner.order is None and setup.arguments.shard is None and planner.world.size > 1:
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
    if "uneven" not in said and not planner.evaluation:
        fix = 'Use shard=True in place of the subject sampler, or pass uneven="pad" or uneven="drop".'
        if len(set(ranks := planner.rank_lengths(epoch))) > 1:
            shown = first_few((f"rank {rank}: {length}" for rank, length in enumerate(ranks)), 64)
            yield (
                "uneven",
                f"In epoch {epoch} the ranks have from {min(ranks)} to {max(ranks)} patches ({shown}). "
                f"DistributedDataParallel hangs on uneven steps. {fix}",
            )
        elif len(lengths) > 1 and not (planner.shard or planner.is_resampled):
            yield (
                "varying",
                f"The epoch's length varies, from {min(lengths)} to {max(lengths)} patches. Lightning keeps the "
                "first epoch's, so it cuts longer epochs and skips validation after shorter ones."
                + (f" {fix}" if planner.splits else ""),
            )
    if setup.options.timeout is not None and not setup.arguments.num_workers:
        yield "timeout", "timeout has no effect without workers. Set num_workers to 1 or more."
