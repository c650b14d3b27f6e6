"""From a visit to its patches. The trainer and each worker run the same code."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from patchq.adapter import Image, Subject
from patchq.adapter.convert import subject_of, volume_of, whole_subject, with_item
from patchq.adapter.copying import patch_of
from patchq.adapter.restoring import restored_afterwards, transforms_in
from patchq.adapter.samplers import needs_one_space
from patchq.adapter.steps import name_of, steps_of
from patchq.adapter.subjects import images_of, require_subject, shallow_copy, voxels
from patchq.cache.readahead import read_ahead
from patchq.datasets.catalogue import NUM_SAMPLES
from patchq.errors import SubjectError, blaming
from patchq.isolation.generators import GeneratorFinder, OwnGenerator
from patchq.isolation.scope import isolated
from patchq.plan.seeds import Use, sequence
from patchq.plan.visits import Visit
from patchq.records import Patch, Volume
from patchq.sampling import cropping
from patchq.sampling.centres import Weighted
from patchq.sampling.placing import Placer, rule_for
from patchq.sampling.space import common_shape
from patchq.stats import Metrics
from patchq.transforms.deferred import Demand
from patchq.visits import boxes
from patchq.visits.caching import Loaded
from patchq.visits.source import VolumeSource
from patchq.voxels import ORIGIN, PaddedVoxels, Triple, Voxels, copy_box

if TYPE_CHECKING:
    from patchq.adapter.augment.warp import Surroundings

_WARPS_REACH = 3  # Patches' worth of voxels, for a turn of some 10 degrees.


class PatchMaker:
    """Holds all that making a visit's patches takes: the source of volumes, the sampler and the patch transform."""

    def __init__(self, source: VolumeSource, sampler: Any, patch_transform: Any, rank: int) -> None:
        self.source, self.sampler, self.patch_transform, self.rank = source, sampler, patch_transform, rank
        self.rule = rule_for(sampler)
        """None for a sampler of unknown class, which is run as it is."""
        self.patch_steps = transforms_in(patch_transform)
        self._finders = [
            None if root is None else GeneratorFinder(name, root, opaque=(Subject, Image))
            for name, root in (("sampler", None if self.rule else sampler), ("patch_transform", patch_transform))
        ]

    def open(self, visit: Visit, metrics: Metrics) -> OpenVisit:
        with self.blaming(visit):
            loaded = self.source.load(visit, metrics, private=self.rule is None, demand=self.demand(visit))
            return OpenVisit(self, visit, loaded, metrics)

    def demand(self, visit: Visit) -> Demand | None:
        """What the visit needs of its volume. None if users' code will see the volume, or a resampling read from it.

        It goes by the subject's count and not by the visit's, so that a split or resumed visit rounds the same.
        """
        if self.rule is None or self.patch_transform is not None:
            return None
        return Demand(self.rule.size, int(self.source.catalogue.counts[visit.subject]))

    def cached_patches(self, visit: Visit, key: str, starts: Sequence[Triple]) -> list[Patch] | None:
        """The patches that another process has placed in a cache entry. None if the entry has gone since."""
        assert self.rule is not None and self.source.entries is not None
        if (loaded := self.source.entries.open(visit, key)) is None:
            return None
        volume = self.with_count(visit, loaded.volume)
        return cropping.crops(visit.subject, volume, cropping.padded(volume, self.rule), self.rule, starts)

    def with_count(self, visit: Visit, volume: Volume) -> Volume:
        """Give every subject `num_samples` if any has it, so that any loader can collate them."""
        catalogue = self.source.catalogue
        return with_item(volume, NUM_SAMPLES, int(catalogue.counts[visit.subject])) if catalogue.has_counts else volume

    def generators(self, metrics: Metrics) -> list[list[OwnGenerator]]:
        """Those of the sampler, and those of the patch transform."""
        return [[] if finder is None else finder.find(metrics.warnings) for finder in self._finders]

    def user_objects(self) -> list[tuple[str, Any]]:
        """Every step of every transform, and the sampler, each with its name."""
        transforms = [origin.transform for origin in self.source.catalogue.origins.values()]
        steps = [step for transform in (*transforms, self.patch_transform) for step in steps_of(transform)]
        return [(name_of(thing), thing) for thing in (*steps, self.sampler)]

    def name(self, visit: Visit) -> str:
        return f"{self.source.catalogue.name(visit.subject)} on rank {self.rank}"

    def blaming(self, visit: Visit) -> contextlib.AbstractContextManager[None]:
        """Put the subject, its files and the rank into any error."""
        return blaming(lambda: self.name(visit))


class OpenVisit:
    """One visit's loaded volume, from which any of its patches can be made."""

    def __init__(self, maker: PatchMaker, visit: Visit, loaded: Loaded, metrics: Metrics) -> None:
        self._maker, self.visit, self.entry = maker, visit, loaded.entry
        self.volume = maker.with_count(visit, loaded.volume)
        is_mapped = loaded.entry is not None and not loaded.entry.is_compressed
        self.in_cache = is_mapped and maker.rule is not None and maker.patch_transform is None
        """Whether its patches are no more than boxes in a cache entry, which cost nothing to hold."""
        self._surroundings: Surroundings | None = None
        self._padded: dict[str, PaddedVoxels] = {}
        self._sampled: Iterator[Subject] = iter(())
        self._next_number = 0
        self._demand = maker.demand(visit)
        if loaded.entry is not None and loaded.entry.is_compressed and self._needs_most_voxels():
            with metrics.timing("read"):
                own: dict[str, Voxels] = {name: copy_box(v, ORIGIN, v.shape) for name, v in self.volume.voxels.items()}
            self.volume = self.volume._replace(voxels=own)
        if self._demand is not None and boxes.deferred_in(self.volume.voxels):
            followed = [maker.rule.image_name(self.volume.metadata)] if isinstance(maker.rule, Weighted) else []
            self.volume = boxes.ready_to_sample(self.volume, self._demand, followed, metrics)
        with metrics.timing("sample"):
            self._sampler_generators, self._transform_generators = maker.generators(metrics)
            if maker.rule is not None:
                self._placer = Placer(maker.rule, visit, self.volume, maker.source.cache, loaded.entry, metrics)
                self._padded = cropping.padded(self.volume, maker.rule)
            elif needs_one_space(maker.sampler):
                common_shape(self.volume)  # TorchIO's own message gives no gap and no fix.

    @functools.cached_property
    def subject(self) -> Subject:
        """The volume as users' code sees it."""
        return whole_subject(self.volume)

    def starts(self, numbers: Sequence[int], metrics: Metrics) -> list[Triple]:
        """Place patches by the sampler's rule, and have the disk fetch them if they lie in the cache."""
        assert self._maker.rule is not None
        with self._maker.blaming(self.visit), metrics.timing("sample"):
            starts = self._placer.starts(numbers)
        if self.entry is not None:
            with metrics.timing("read"):
                read_ahead(self.entry, starts, self._maker.rule.size)
        return starts

    def patches(self, numbers: Sequence[int], metrics: Metrics) -> Iterator[Patch]:
        """The patches with these numbers. Without a patch transform, their voxels may be the volume's own."""
        maker, crops = self._maker, []
        if maker.rule is not None:
            starts = self.starts(numbers, metrics)
            crops = cropping.crops(self.visit.subject, self.volume, self._padded, maker.rule, starts)
        if self._demand is not None and boxes.deferred_in(self.volume.voxels):
            for crop in crops:
                with maker.blaming(self.visit), metrics.timing("sample"):
                    patch = boxes.cut(crop, self._demand, metrics)
                yield patch
            return
        if crops and maker.patch_transform is None:
            yield from crops
            return
        for turn, number in enumerate(numbers):
            with maker.blaming(self.visit), metrics.timing("sample"):
                if crops:
                    subject = subject_of(crops[turn].metadata, crops[turn].tensors(), crops[turn].start)
                else:
                    subject = self._sample(number)
                reshaped: set[str] = set()
                if maker.patch_transform is not None:
                    before = _shapes_of(subject)
                    with metrics.timing("patch_transform"):
                        subject = self._augment(subject, number, metrics)
                    reshaped = {name for name, _ in before ^ _shapes_of(subject)}
                patch = patch_of(self.visit.subject, subject, self.volume.metadata)
            yield patch._replace(reshaped=tuple(reshaped))

    def _needs_most_voxels(self) -> bool:
        """Whether unpacking the volume once costs less than unpacking for each patch."""
        if (rule := self._maker.rule) is None:
            return False
        reach = 1 if self._maker.patch_transform is None else _WARPS_REACH
        wanted = self.visit.quota * reach * math.prod(rule.size)
        return all(wanted > math.prod(voxels.shape[1:]) for voxels in self.volume.voxels.values())

    def _sample(self, number: int) -> Subject:
        """Run a user's sampler. It may keep state, as a grid does, so earlier patches are drawn and dropped."""
        if number < self._next_number:
            self._next_number = 0
        while True:
            with isolated(sequence(self.visit, Use.PLACE, self._next_number), self._sampler_generators):
                patch = next(self._sampled, None) if self._next_number else None
                if patch is None and (not self._next_number or self._next_number >= self.visit.quota):
                    self._sampled = iter(self._maker.sampler(self.subject))
                    patch = next(self._sampled, None)
            if patch is None:
                raise SubjectError(
                    f"The sampler gave {self._next_number} patches, and {self.visit.quota} were asked for. "
                    "Lower samples_per_volume, or this subject's num_samples."
                )
            self._next_number += 1
            if self._next_number > number:
                return _require_patch(patch, "The sampler")

    def _augment(self, patch: Subject, number: int, metrics: Metrics) -> Subject:
        # Imported here, because Numba takes a second to import and nothing else needs it.
        from patchq.adapter.augment.patch import augment
        from patchq.adapter.augment.warp import Surroundings

        if self._surroundings is None:
            volume = volume_of(self.subject) if self._maker.rule is None else self.volume  # A sampler may change it.
            self._surroundings = Surroundings(volume.voxels, self._padded)
        is_plain_crop = self._maker.rule is not None or self._surroundings.holds(patch)
        around, timed = (
            self._surroundings if is_plain_crop else None,
            functools.partial(metrics.timing, "patch_transform"),
        )
        seeds = sequence(self.visit, Use.PATCH_TRANSFORM, number)
        with isolated(seeds, self._transform_generators), restored_afterwards(self._maker.patch_steps):
            result = augment(self._maker.patch_transform, patch, around, timed)
        return _require_patch(result, "patch_transform")


def _shapes_of(subject: Subject) -> set[tuple[str, tuple[int, ...]]]:
    return {(name, tuple(voxels(image).shape)) for name, image in images_of(subject).items()}


def _require_patch(value: Any, maker: str) -> Subject:
    patch = require_subject(value, maker)
    patch.load()
    return shallow_copy(patch)


class VisitHandler:
    """The base of the handlers that work on visits in a pool's processes."""

    def __init__(self, maker: PatchMaker) -> None:
        self.maker = maker

    def name(self, request: Any) -> str:
        return self.maker.name(request)

    def user_objects(self) -> list[tuple[str, Any]]:
        return self.maker.user_objects()
