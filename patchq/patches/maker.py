"""The objects that are needed to make a visit's patches. The trainer and each worker have the same ones."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from patchq.core.errors import naming_subject
from patchq.core.isolation.generators import GeneratorFinder
from patchq.core.records import Patch, Volume
from patchq.core.voxels import Triple
from patchq.data.datasets.catalogue import NUM_SAMPLES
from patchq.data.subjects import Image, Subject
from patchq.data.subjects.access import images_of, own_reader
from patchq.data.subjects.convert import with_item
from patchq.patches.sampling import cropping
from patchq.patches.sampling.centres import Weighted
from patchq.patches.sampling.placing import followed_by, rule_for
from patchq.plan.visits import Visit
from patchq.transforms.kernels.deferred import PatchDemand
from patchq.transforms.placement import PatchPlan
from patchq.transforms.steps import is_stock, leaf_steps, name_of, steps_of
from patchq.volumes.source import VolumeSource
from patchq.workers.ordered_map import Task


class PatchMaker:
    """Holds what is needed to make patches: the source of volumes, the sampler and the patch transform."""

    def __init__(self, source: VolumeSource, sampler: Any, patch_transform: Any, rank: int) -> None:
        self.source, self.sampler, self.patch_transform, self.rank = source, sampler, patch_transform, rank
        self.reread()

    def reread(self) -> None:
        """Look at the sampler and the transforms again, since the user may have changed them in place."""
        self.rule = rule_for(self.sampler)
        """The sampler's rule. It is None for a sampler of unknown class, which is then called as it is."""
        self.patch_plan = PatchPlan(self.patch_transform, knows_sampler=self.rule is not None)
        self.sampler_generators = GeneratorFinder("sampler", self.sampler, opaque=(Subject, Image))
        self.transform_generators = GeneratorFinder("patch_transform", self.patch_transform, opaque=(Subject, Image))
        self.source.reread(self.patch_plan)
        judge = self.source.judge
        judge.probability_map = followed_by(self.sampler)
        judge.weight_map = self.rule.name if type(self.rule) is Weighted else None
        judge.ignored = [value for value, weight in getattr(self.rule, "weights", {}).items() if not weight]

    def demand(self, visit: Visit) -> PatchDemand | None:
        """Return the patches that a visit needs, or None if only the sampler knows.

        It has the subject's count and not the visit's, so that a split or resumed visit rounds in the same way.
        """
        if self.rule is None:
            return None
        count = int(self.source.catalogue.counts[visit.subject])
        return PatchDemand(self.rule.size, count, isinstance(self.rule, Weighted))

    def cached_patches(self, visit: Visit, key: str, starts: Sequence[Triple]) -> list[Patch] | None:
        """Return the patches that another process has placed in a cache entry, or None if the entry is gone."""
        assert self.rule is not None and self.source.entries is not None
        if (loaded := self.source.entries.open(visit, key)) is None:
            return None
        volume = self.with_count(visit, loaded.volume)
        return cropping.crops(visit.subject, volume, cropping.padded(volume, self.rule), self.rule, starts)

    def with_count(self, visit: Visit, volume: Volume) -> Volume:
        """Give every subject `num_samples` if any has it, so that any loader can collate them."""
        catalogue = self.source.catalogue
        return with_item(volume, NUM_SAMPLES, int(catalogue.counts[visit.subject])) if catalogue.has_counts else volume

    def user_objects(self) -> list[tuple[str, Any]]:
        """Return every step of every transform, and the sampler, each with its name."""
        transforms = [base.transform for base in self.source.catalogue.bases.values()]
        steps = [step for transform in (*transforms, self.patch_transform) for step in steps_of(transform)]
        return [(name_of(thing), thing) for thing in (*steps, self.sampler)]

    def runs_users_code(self, visit: Visit) -> bool:
        """Tell whether a visit runs any code but TorchIO's and patchq's."""
        base, _ = self.source.catalogue.locate(visit.subject)
        if not base.stock or self.rule is None:
            return True
        readers = map(own_reader, images_of(self.source.catalogue.subjects[visit.subject]).values())
        steps = (step for transform in (base.transform, self.patch_transform) for step in leaf_steps(transform))
        return any(one is not None and not is_stock(one) for one in (*readers, *steps))

    def name(self, visit: Visit) -> str:
        return f"{self.source.catalogue.name(visit.subject)} on rank {self.rank}"

    def naming_subject(self, visit: Visit) -> contextlib.AbstractContextManager[None]:
        """Put the subject, its files and the rank into any error."""
        return naming_subject(lambda: self.name(visit))


class VisitTask(Task):
    """The base of the tasks whose requests are visits."""

    def __init__(self, maker: PatchMaker) -> None:
        self.maker, self.looks_ahead = maker, maker.source.foresight.has_downloads

    def expect(self, requests: Sequence[Visit]) -> None:
        self.maker.source.foresight.expect(requests)

    def name(self, request: Visit) -> str:
        return self.maker.name(request)

    def user_objects(self) -> list[tuple[str, Any]]:
        return self.maker.user_objects()
