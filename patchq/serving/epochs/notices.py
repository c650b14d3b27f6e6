"""The warnings and log messages that a queue gives about its passes."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Container, Iterator

import numpy as np

from patchq.core.errors import ArgumentError, printable
from patchq.core.refusals import allowing, refuse
from patchq.serving.batches.chain import Request
from patchq.serving.epochs.epoch_settings import EpochSettings
from patchq.serving.epochs.peers import EVEN_LENGTHS, is_live, unequal_lengths
from patchq.serving.setup import Setup
from patchq.transforms.steps import faults_on_patches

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
        for level, message in setup.maker.source.plans.about_cache():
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
            for message in setup.maker.patch_plan.late_step_warnings():
                self.warn(message, "late")
            for message in setup.maker.source.plans.about_torchio():
                self.warn(message)
        for topic, message in _about_epoch(setup, request, self._said):
            self.warn(message, topic)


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
