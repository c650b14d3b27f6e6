"""Read a subject and run its transform's steps. Each step gives the same result, however many steps are cached."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from patchq.core.isolation.generators import GeneratorFinder
from patchq.core.isolation.scope import isolated, on_the_cpu, reseed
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
from patchq.transforms import noticing_draws
from patchq.transforms.kernels.deferred import PatchDemand
from patchq.transforms.plan import TransformPlan
from patchq.transforms.plan_watch import PlanWatch
from patchq.transforms.restoring import restored_afterwards, transforms_in
from patchq.transforms.spacing import require_sane_spacing, target_spacings
from patchq.transforms.step_runner import StepRunner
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


class Begun(NamedTuple):
    """A subject after the first steps of its transform, and the doubts that it had as it was read."""

    subject: Subject
    doubts: list[Doubt]
    steps_done: int = 0


class SubjectReader:
    """Runs a catalogue's datasets and transforms as their plans say, isolated from the trainer's state."""

    def __init__(self, catalogue: Catalogue, plans: PlanWatch, allow: frozenset[str], judge: Judge) -> None:
        self.catalogue, self.plans, self.allow, self.judge = catalogue, plans, allow, judge
        self.reread()

    def __reduce__(self) -> tuple[Any, ...]:
        return SubjectReader, (self.catalogue, self.plans, self.allow, self.judge)

    def reread(self) -> None:
        self._finders: dict[int, GeneratorFinder] = {}
        self._transforms: dict[int, list[Any]] = {}

    @contextlib.contextmanager
    def loading(self, visit: Visit, log: VisitLog, thorough: bool) -> Iterator[None]:
        """Set up the block that a dataset and its transform run in: seeded, and with every file checked."""
        base, _ = self.catalogue.locate(visit.subject)
        if id(base) not in self._finders:
            root = ("transform", base.transform) if base.stock else ("dataset", base.dataset)
            self._finders[id(base)] = GeneratorFinder(*root, opaque=(Subject, Image))
            self._transforms[id(base)] = transforms_in(root[1])
        generators = self._finders[id(base)].find(log.warnings)
        only_reads = base.stock and base.transform is None and access.is_stock(self.catalogue.subjects[visit.subject])
        with (
            on_the_cpu() if only_reads else isolated(seeds_for(visit, Use.LOAD), generators),
            restored_afterwards(self._transforms[id(base)]),
            checked_reads(log, thorough),
            allowing(self.allow),
            stores.reading_for(base),
        ):
            yield

    def volume(
        self,
        visit: Visit,
        log: VisitLog,
        begun: Begun | None,
        *,
        private: bool,
        thorough: bool,
        demand: PatchDemand | None,
    ) -> Volume:
        """Run the rest of a subject's transform, and refuse what it has not mended. Without `begun`, read it first."""
        plan = self.plans.of(visit)
        with self.loading(visit, log, thorough):
            if not plan.base.stock:
                return self._judged_late(self._from_own_getitem(visit, log, private), visit)
            begun = begun or self._read(visit, log, private=private or bool(plan.steps))
            running = self._run(begun, plan.steps, plan, visit, log, demand)
            if any(doubt.message for doubt in begun.doubts):
                self.judge.refuse(self.judge.still_there(volume_of(running.subject()), begun.doubts, visit.subject))
            return running.volume() if plan.base.preloads else self._judged_late(running.subject(), visit)

    def cached_part(self, visit: Visit, log: VisitLog, *, thorough: bool, traced: bool) -> PrefixResult:
        """Read a subject, and run only the steps that are cached."""
        steps = (plan := self.plans.of(visit)).prefix.steps
        if not CachedPrefix.of(plan).sees_attributes:
            # A stock step may load an image that it holds, which would change its own fingerprint.
            steps = list(map(copy.deepcopy, steps))
        tracer = tracing(self.catalogue.files(visit.subject)) if traced else contextlib.nullcontext()
        with self.loading(visit, log, thorough), noting(log) as stored, recording() as refusals:
            with tracer as trace:
                begun = self._read(visit, log, private=True)
                access.load(subject := self._run(begun, steps, plan, visit, log, None).subject())
            if not plan.base.preloads and plan.prefix.obstacle is None:
                self._judged_late(subject, visit)
        access.make_contiguous(subject)
        problems = self.judge.still_there(volume_of(subject), begun.doubts, visit.subject)
        return PrefixResult(subject, stored, trace, begun.doubts, problems, refusals)

    def if_sound(self, visit: Visit) -> Subject | None:
        """Read a subject. Return None if anything in it is mended or refused."""
        with self.loading(visit, log := VisitLog(), thorough=False), recording(lets_all_pass=True) as refusals:
            access.load(subject := access.shallow_copy(self.catalogue.subjects[visit.subject]))
            return None if self.judge.as_read(subject, visit.subject) or refusals or log.warnings else subject

    def _read(self, visit: Visit, log: VisitLog, *, private: bool) -> Begun:
        (base, _), source = self.catalogue.locate(visit.subject), self.catalogue.subjects[visit.subject]
        with log.timing("read"):
            subject = copy.deepcopy(source) if private else access.shallow_copy(source)
            if not base.preloads:
                return Begun(subject, [])
            access.load(subject)
            return Begun(subject, self.judge.as_read(subject, visit.subject))

    def _from_own_getitem(self, visit: Visit, log: VisitLog, private: bool) -> Subject:
        base, index = self.catalogue.locate(visit.subject)
        with log.timing("transform", base.getter_name):
            with noticing_draws.watched(base.dataset):
                subject = access.require_subject(base.dataset[index], "The dataset")
            # The dataset may hand out a subject that it keeps.
            access.load(subject := access.deep_copy(subject, torch.clone if private else None))
        return subject

    def _run(
        self,
        begun: Begun,
        steps: list[Any],
        plan: TransformPlan,
        visit: Visit,
        log: VisitLog,
        demand: PatchDemand | None,
    ) -> StepRunner:
        """Run the `steps` that are left. Each has its own seed and sees the same memory order, cached or not."""
        if not (plan.steps_that_see_nans or begun.steps_done):
            self.judge.settle_nans(begun.subject, begun.doubts, after_users_code=False)
        running = StepRunner(begun.subject, functools.partial(log.timing, "transform"), demand)
        with log.timing("transform"):
            for number, step in enumerate(steps[begun.steps_done :], begun.steps_done):
                if number <= plan.deterministic:
                    access.make_contiguous(running.subject())
                for part, spacing in target_spacings(step):
                    require_sane_spacing(part, spacing, running.subject())
                reseed(seeds_for(visit, Use.TRANSFORM, number))
                running.apply(step)
                self._judge_after(number + 1, running, begun.doubts, plan, visit)
        return running

    def _judge_after(
        self, steps: int, running: StepRunner, doubts: list[Doubt], plan: TransformPlan, visit: Visit
    ) -> None:
        """Refuse what the first `steps` have spoilt. A subject that the dataset does not preload is judged late."""
        if steps == plan.steps_that_see_nans:
            self.judge.settle_nans(running.subject(), doubts if plan.base.preloads else None, after_users_code=True)
        if not plan.base.preloads:
            return
        if steps > plan.steps_that_see_nans:
            self.judge.require_finite(running.latest(), after_users_code=False)
        if steps == plan.steps_that_may_blur:
            had_fractions = {doubt.image for doubt in doubts if doubt.kind == FRACTIONAL and doubt.message}
            names = access.images_of(self.catalogue.subjects[visit.subject]).keys() - had_fractions
            self.judge.require_whole_labels(running.subject(), sorted(names))

    def _judged_late(self, subject: Subject, visit: Visit) -> Volume:
        """Judge a subject that was not seen before its transform. Its files are read again only if it has a problem."""
        access.load(subject)
        self.judge.settle_nans(subject, None, after_users_code=True)
        doubts = [doubt for doubt in self.judge.as_read(subject, visit.subject, is_source=False) if doubt.message]
        if (source := self.catalogue.subjects[visit.subject]) is not None and doubts:
            fractional = {doubt.image for doubt in doubts if doubt.kind == FRACTIONAL}
            try:
                access.load(source := access.shallow_copy(source))
            except Exception:  # Its dataset may load it in another way.
                return volume_of(subject)
            in_files = self.judge.as_read(source, visit.subject)
            doubts = self.judge.still_there(volume_of(subject), in_files, visit.subject)
            self.judge.require_whole_labels(subject, sorted(fractional & source.keys() - {one.image for one in doubts}))
        self.judge.refuse([doubt for doubt in doubts if source is not None or doubt.kind != MASK])
        return volume_of(subject)
