"""Read a subject and run its transform's steps, each as it would run whatever was cached."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any

from patchq.adapter import Image, Subject, subjects
from patchq.adapter.augment.run import Run
from patchq.adapter.datasets import Origin
from patchq.adapter.reader_hook import checked_reads
from patchq.adapter.restoring import restored_afterwards, transforms_in
from patchq.adapter.steps import Vouched, is_fixed
from patchq.cache.head import Head
from patchq.datasets.catalogue import Catalogue
from patchq.isolation.generators import GeneratorFinder
from patchq.isolation.scope import isolated, reseed
from patchq.plan.seeds import Use, sequence
from patchq.plan.visits import Visit
from patchq.stats import Metrics
from patchq.transforms.deferred import Demand
from patchq.visits.warned import Said, noting


class Loader:
    """Runs a catalogue's datasets and transforms in isolation."""

    def __init__(self, catalogue: Catalogue) -> None:
        self.catalogue = catalogue
        self._finders: dict[int, GeneratorFinder] = {}
        self._transforms: dict[int, list[Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Loader, (self.catalogue,)

    def stock_subject(self, visit: Visit) -> Subject | None:
        """The unloaded subject, if the queue may load and transform it in its dataset's place."""
        origin, _ = self.catalogue.locate(visit.subject)
        return self.catalogue.subjects[visit.subject] if origin.stock else None

    @contextlib.contextmanager
    def loading(self, visit: Visit, metrics: Metrics, thorough: bool) -> Iterator[None]:
        """The block that a dataset and its transform run in."""
        origin, _ = self.catalogue.locate(visit.subject)
        if id(origin) not in self._finders:
            root = ("transform", origin.transform) if origin.stock else ("dataset", origin.dataset)
            self._finders[id(origin)] = GeneratorFinder(*root, opaque=(Subject, Image))
            self._transforms[id(origin)] = transforms_in(root[1])
        generators = self._finders[id(origin)].find(metrics.warnings)
        with (
            isolated(sequence(visit, Use.LOAD), generators),
            restored_afterwards(self._transforms[id(origin)]),
            checked_reads(metrics, thorough),
        ):
            yield

    def after_head(self, visit: Visit, head: Head, metrics: Metrics, *, thorough: bool) -> tuple[Subject, Said]:
        """The loaded subject as a cache keeps it, and the warnings about it."""
        (origin, _), source = self.catalogue.locate(visit.subject), self.catalogue.subjects[visit.subject]
        # A stock transform may load an image that it holds, which would change its own fingerprint.
        steps = [
            step if isinstance(step, Vouched) or head.sees_attributes else copy.deepcopy(step) for step in head.steps
        ]
        with self.loading(visit, metrics, thorough), noting(metrics) as said:
            subject = run(read(source, origin, metrics, private=True), steps, visit, metrics).subject()
            subjects.load(subject)
        subjects.make_contiguous(subject)
        return subject, said


def read(source: Subject, origin: Origin, metrics: Metrics, *, private: bool) -> Subject:
    with metrics.timing("read"):
        subject = copy.deepcopy(source) if private else subjects.shallow_copy(source)
        if origin.preloads:
            subjects.load(subject)
    return subject


def run(
    subject: Subject, steps: list[Any], visit: Visit, metrics: Metrics, demand: Demand | None = None, first: int = 0
) -> Run:
    """Run the steps from `first` on. Each has its own seed and sees the same memory order, whatever was cached."""
    running = Run(subject, functools.partial(metrics.timing, "transform"), demand)
    with metrics.timing("transform"):
        for number in range(first, len(steps)):
            if all(map(is_fixed, steps[:number])):
                subjects.make_contiguous(running.subject())
            reseed(sequence(visit, Use.TRANSFORM, number))
            running.apply(steps[number])
    return running
