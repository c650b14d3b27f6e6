"""Read a subject and run its transform's steps. Each step gives the same result, however many steps are cached."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from patchq.core.isolation.generators import GeneratorFinder
from patchq.core.isolation.scope import isolated, reseed
from patchq.core.isolation.tracing import Trace, tracing
from patchq.core.records import Volume
from patchq.core.refusals import Finding, allowing, recording
from patchq.core.visit_log import VisitLog
from patchq.data.datasets.catalogue import Catalogue
from patchq.data.subjects import Image, Subject, access
from patchq.data.subjects.convert import volume_of
from patchq.data.subjects.reader_hook import checked_reads
from patchq.plan.seeds import Use, seeds_for
from patchq.plan.visits import Visit
from patchq.transforms.kernels.deferred import PatchDemand
from patchq.transforms.restoring import restored_afterwards, transforms_in
from patchq.transforms.spacing import require_sane_spacing, target_spacings
from patchq.transforms.step_runner import StepRunner
from patchq.transforms.steps import MarkedDeterministic, has_users_code, is_deterministic, may_blur_labels, steps_of
from patchq.volumes import stores
from patchq.volumes.cache.keys.prefix import CachedPrefix
from patchq.volumes.cache.stored_warnings import StoredWarnings, noting
from patchq.volumes.implausible import MASK
from patchq.volumes.judging import FRACTIONAL, Doubt, Judge


class PrefixResult(NamedTuple):
    """A subject after the cached steps, and what its cache entry must hold besides."""

    subject: Subject
    warnings: StoredWarnings
    trace: Trace | None
    doubts: list[Doubt]
    problems: list[Doubt]
    """The doubts that the cached steps have not mended."""
    refusals: list[Finding]
    """The problems that were let through only because they are allowed."""


class SubjectReader:
    """Runs a catalogue's datasets and transforms, isolated from the trainer's state."""

    def __init__(self, catalogue: Catalogue, allow: frozenset[str], judge: Judge | None = None) -> None:
        self.catalogue, self.allow, self.judge = catalogue, allow, judge or Judge(catalogue)
        self._finders: dict[int, GeneratorFinder] = {}
        self._transforms: dict[int, list[Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return SubjectReader, (self.catalogue, self.allow, self.judge)

    def reread(self) -> None:
        self._finders, self._transforms = {}, {}

    def stock_subject(self, visit: Visit) -> Subject | None:
        """Return the unloaded subject, or None if its dataset has its own `__getitem__`, which must be called."""
        base, _ = self.catalogue.locate(visit.subject)
        return self.catalogue.subjects[visit.subject] if base.stock else None

    @contextlib.contextmanager
    def loading(self, visit: Visit, log: VisitLog, thorough: bool) -> Iterator[None]:
        """Set up the block that a dataset and its transform run in: seeded, and with every file checked."""
        base, _ = self.catalogue.locate(visit.subject)
        if id(base) not in self._finders:
            root = ("transform", base.transform) if base.stock else ("dataset", base.dataset)
            self._finders[id(base)] = GeneratorFinder(*root, opaque=(Subject, Image))
            self._transforms[id(base)] = transforms_in(root[1])
        generators = self._finders[id(base)].find(log.warnings)
        with (
            isolated(seeds_for(visit, Use.LOAD), generators),
            restored_afterwards(self._transforms[id(base)]),
            checked_reads(log, thorough),
            allowing(self.allow),
            stores.reading_for(base),
        ):
            yield

    def transformed(self, visit: Visit, log: VisitLog, demand: PatchDemand | None, *, private: bool) -> Volume:
        """Read a subject of a stock dataset, and run its whole transform. Call this inside `loading`."""
        steps = steps_of(self.catalogue.locate(visit.subject)[0].transform)
        subject, doubts = self._read(visit, log, private=private or bool(steps))
        return self.finished(subject, doubts, visit, log, demand, first=0)

    def finished(
        self,
        subject: Subject,
        doubts: list[Doubt],
        visit: Visit,
        log: VisitLog,
        demand: PatchDemand | None,
        first: int,
    ) -> Volume:
        """Run the steps from `first` on, and refuse what they have not mended. Call this inside `loading`."""
        base, _ = self.catalogue.locate(visit.subject)
        running = self._run(subject, steps_of(base.transform), doubts, visit, log, demand, first)
        if any(doubt.message for doubt in doubts):
            self.judge.refuse(self.judge.still_there(volume_of(running.subject()), doubts, visit.subject))
        return running.volume() if base.preloads else self.judged_late(running.subject(), visit)

    def judged_late(self, subject: Subject, visit: Visit) -> Volume:
        """Judge a subject that was not seen before its transform. Its files are read again only if it has a problem."""
        access.load(subject)
        self.judge.settle_nans(subject, None, after_users_code=True)
        doubts, source = (
            self.judge.as_read(subject, visit.subject, is_source=False),
            self.catalogue.subjects[visit.subject],
        )
        if (doubts := [doubt for doubt in doubts if doubt.message]) and source is not None:
            fractional = {doubt.image for doubt in doubts if doubt.kind == FRACTIONAL}
            try:
                access.load(source := access.shallow_copy(source))
            except Exception:  # Its dataset may load it in another way.
                return volume_of(subject)
            doubts = self.judge.still_there(
                volume_of(subject), self.judge.as_read(source, visit.subject), visit.subject
            )
            self.judge.require_whole_labels(subject, sorted(fractional & source.keys() - {one.image for one in doubts}))
        self.judge.refuse([doubt for doubt in doubts if source is not None or doubt.kind != MASK])
        return volume_of(subject)

    def run_prefix(
        self, visit: Visit, prefix: CachedPrefix, log: VisitLog, *, thorough: bool, traced: bool
    ) -> PrefixResult:
        """Load a subject and run the cached steps."""
        base, _ = self.catalogue.locate(visit.subject)
        # A stock transform may load an image that it holds, which would change its own fingerprint.
        steps = [
            step if isinstance(step, MarkedDeterministic) or prefix.sees_attributes else copy.deepcopy(step)
            for step in prefix.steps
        ]
        tracer = tracing(self.catalogue.files(visit.subject)) if traced else contextlib.nullcontext()
        with self.loading(visit, log, thorough), noting(log) as stored, recording() as refusals:
            with tracer as trace:
                subject, doubts = self._read(visit, log, private=True)
                subject = self._run(subject, steps, doubts, visit, log, None, 0).subject()
                access.load(subject)
            if not base.preloads and len(steps) == len(steps_of(base.transform)):
                self.judged_late(subject, visit)
        access.make_contiguous(subject)
        problems = self.judge.still_there(volume_of(subject), doubts, visit.subject)
        return PrefixResult(subject, stored, trace, doubts, problems, refusals)

    def steps_that_see_nans(self, visit: Visit) -> int:
        """Return the number of the transform's steps up to the last one of the user's own."""
        steps = steps_of(self.catalogue.locate(visit.subject)[0].transform)
        return _up_to_the_last(steps, has_users_code)

    def if_sound(self, visit: Visit) -> Subject | None:
        """Read a subject. Return None if anything in it is mended or refused."""
        with self.loading(visit, log := VisitLog(), thorough=False), recording(lets_all_pass=True) as refusals:
            access.load(subject := access.shallow_copy(self.catalogue.subjects[visit.subject]))
            return None if self.judge.as_read(subject, visit.subject) or refusals or log.warnings else subject

    def _read(self, visit: Visit, log: VisitLog, *, private: bool) -> tuple[Subject, list[Doubt]]:
        (base, _), source = self.catalogue.locate(visit.subject), self.catalogue.subjects[visit.subject]
        with log.timing("read"):
            subject = copy.deepcopy(source) if private else access.shallow_copy(source)
            if not base.preloads:
                return subject, []
            access.load(subject)
            return subject, self.judge.as_read(subject, visit.subject)

    def _run(
        self,
        subject: Subject,
        steps: list[Any],
        doubts: list[Doubt],
        visit: Visit,
        log: VisitLog,
        demand: PatchDemand | None,
        first: int,
    ) -> StepRunner:
        """Run the steps from `first` on. Each has its own seed and sees the same memory order, cached or not.

        The user's own steps see any NaNs, since they may be there to replace them. Later steps see none.
        """
        (base, _), seeing_nans = self.catalogue.locate(visit.subject), self.steps_that_see_nans(visit)
        blurring = _up_to_the_last(steps_of(base.transform), may_blur_labels)
        if not (seeing_nans or first):
            self.judge.settle_nans(subject, doubts, after_users_code=False)
        running = StepRunner(subject, functools.partial(log.timing, "transform"), demand)
        with log.timing("transform"):
            for number in range(first, len(steps)):
                if all(map(is_deterministic, steps[:number])):
                    access.make_contiguous(running.subject())
                for part, spacing in target_spacings(steps[number]):
                    require_sane_spacing(part, spacing, running.subject())
                reseed(seeds_for(visit, Use.TRANSFORM, number))
                running.apply(steps[number])
                if number + 1 == seeing_nans:
                    self.judge.settle_nans(running.subject(), doubts if base.preloads else None, after_users_code=True)
                elif number >= seeing_nans and base.preloads:
                    self.judge.require_finite(running.latest(), after_users_code=False)
                if number + 1 == blurring and base.preloads:
                    had_fractions = {doubt.image for doubt in doubts if doubt.kind == FRACTIONAL and doubt.message}
                    names = access.images_of(self.catalogue.subjects[visit.subject]).keys() - had_fractions
                    self.judge.require_whole_labels(running.subject(), sorted(names))
        return running


def _up_to_the_last(steps: list[Any], is_wanted: Callable[[Any], bool]) -> int:
    """Return the number of steps up to and including the last one that is wanted."""
    return max((count for count, step in enumerate(steps, 1) if is_wanted(step)), default=0)
