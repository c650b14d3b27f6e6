"""Read a subject and run its transform's steps. Each step gives the same result, however many steps are cached."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from patchq.adapter import Image, Subject, subjects
from patchq.adapter.augment.step_runner import StepRunner
from patchq.adapter.datasets import BaseDataset
from patchq.adapter.reader_hook import checked_reads
from patchq.adapter.restoring import restored_afterwards, transforms_in
from patchq.adapter.steps import MarkedDeterministic, is_deterministic
from patchq.cache.prefix import CachedPrefix
from patchq.datasets.catalogue import Catalogue
from patchq.isolation.generators import GeneratorFinder
from patchq.isolation.scope import isolated, reseed
from patchq.isolation.tracing import Trace, tracing
from patchq.plan.seeds import Use, seeds_for
from patchq.plan.visits import Visit
from patchq.stats import Metrics
from patchq.transforms.deferred import PatchDemand
from patchq.visits.stored_warnings import StoredWarnings, noting


class PrefixResult(NamedTuple):
    """A subject after the cached steps, the warnings that it gave, and what users' code has used to make it."""

    subject: Subject
    warnings: StoredWarnings
    trace: Trace | None


class SubjectReader:
    """Runs a catalogue's datasets and transforms, isolated from the trainer's state."""

    def __init__(self, catalogue: Catalogue) -> None:
        self.catalogue = catalogue
        self._finders: dict[int, GeneratorFinder] = {}
        self._transforms: dict[int, list[Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return SubjectReader, (self.catalogue,)

    def reread(self) -> None:
        self._finders, self._transforms = {}, {}

    def stock_subject(self, visit: Visit) -> Subject | None:
        """Return the unloaded subject, or None if its dataset has its own `__getitem__`, which must be called."""
        base, _ = self.catalogue.locate(visit.subject)
        return self.catalogue.subjects[visit.subject] if base.stock else None

    @contextlib.contextmanager
    def loading(self, visit: Visit, metrics: Metrics, thorough: bool) -> Iterator[None]:
        """Set up the block that a dataset and its transform run in: seeded, and with every file checked."""
        base, _ = self.catalogue.locate(visit.subject)
        if id(base) not in self._finders:
            root = ("transform", base.transform) if base.stock else ("dataset", base.dataset)
            self._finders[id(base)] = GeneratorFinder(*root, opaque=(Subject, Image))
            self._transforms[id(base)] = transforms_in(root[1])
        generators = self._finders[id(base)].find(metrics.warnings)
        with (
            isolated(seeds_for(visit, Use.LOAD), generators),
            restored_afterwards(self._transforms[id(base)]),
            checked_reads(metrics, thorough),
        ):
            yield

    def run_prefix(
        self, visit: Visit, prefix: CachedPrefix, metrics: Metrics, *, thorough: bool, traced: bool
    ) -> PrefixResult:
        """Load a subject and run the cached steps."""
        (base, _), source = self.catalogue.locate(visit.subject), self.catalogue.subjects[visit.subject]
        # A stock transform may load an image that it holds, which would change its own fingerprint.
        steps = [
            step if isinstance(step, MarkedDeterministic) or prefix.sees_attributes else copy.deepcopy(step)
            for step in prefix.steps
        ]
        tracer = tracing(self.catalogue.files(visit.subject)) if traced else contextlib.nullcontext()
        with self.loading(visit, metrics, thorough), noting(metrics) as stored, tracer as trace:
            subject = read_subject(source, base, metrics, private=True)
            subject = run_steps(subject, steps, visit, metrics, demand=None).subject()
            subjects.load(subject)
        subjects.make_contiguous(subject)
        return PrefixResult(subject, stored, trace)


def read_subject(source: Subject, base: BaseDataset, metrics: Metrics, *, private: bool) -> Subject:
    with metrics.timing("read"):
        subject = copy.deepcopy(source) if private else subjects.shallow_copy(source)
        if base.preloads:
            subjects.load(subject)
    return subject


def run_steps(
    subject: Subject, steps: list[Any], visit: Visit, metrics: Metrics, demand: PatchDemand | None, first: int = 0
) -> StepRunner:
    """Run the steps from `first` on. Each has its own seed and sees the same memory order, cached or not."""
    running = StepRunner(subject, functools.partial(metrics.timing, "transform"), demand)
    with metrics.timing("transform"):
        for number in range(first, len(steps)):
            if all(map(is_deterministic, steps[:number])):
                subjects.make_contiguous(running.subject())
            reseed(seeds_for(visit, Use.TRANSFORM, number))
            running.apply(steps[number])
    return running
