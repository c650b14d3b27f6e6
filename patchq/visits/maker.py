"""Everything that turns a visit into patches. The trainer and each worker run the same code."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torchio as tio

from patchq.adapter import subjects
from patchq.cache.readahead import read_ahead
from patchq.datasets.catalogue import NUM_SAMPLES
from patchq.errors import SubjectError, error_like
from patchq.plan.schedule import Visit
from patchq.plan.seeds import Use, isolated, sequence
from patchq.sampling.centres import Triple
from patchq.sampling.crop import Cropper, common_shape, copied
from patchq.sampling.placing import Placer, rule_for
from patchq.stats import Metrics
from patchq.visits.source import Source, Volume

if TYPE_CHECKING:
    from patchq.adapter.augment.warp import Surroundings


class Boxes(NamedTuple):
    """Patches that need no more than cutting from a cache entry."""

    key: str
    starts: list[Triple]


class Maker:
    def __init__(self, source: Source, sampler: Any, patch_transform: Any, rank: int) -> None:
        self.source, self.sampler, self.patch_transform, self.rank = source, sampler, patch_transform, rank
        self.rule = rule_for(sampler)

    def open(self, visit: Visit, metrics: Metrics, thorough: bool = False) -> Cutter:
        with self.blaming(visit):
            volume = self.source.open(visit, metrics, private=self.rule is None, thorough=thorough)
            return Cutter(self, visit, volume, metrics)

    def cut(self, visit: Visit, boxes: Boxes) -> list[tio.Subject] | None:
        """The patches that another process has placed. None if their entry has gone since."""
        assert self.rule is not None
        if (volume := self.source.stored(visit, boxes.key)) is None:
            return None
        return list(map(Cropper(self.counted(visit, volume.subject), self.rule.size), boxes.starts))

    def counted(self, visit: Visit, subject: tio.Subject) -> tio.Subject:
        """Give every subject `num_samples` if any has it, so that any loader can collate them."""
        catalogue = self.source.catalogue
        if not catalogue.has_counts or NUM_SAMPLES in subject:
            return subject
        items = {**dict(subject.items()), NUM_SAMPLES: int(catalogue.counts[visit.subject])}
        return subjects.assemble(type(subject), items, subjects.extras_of(subject))

    def name(self, visit: Visit) -> str:
        return f"{self.source.catalogue.name(visit.subject)} on rank {self.rank}"

    @contextlib.contextmanager
    def blaming(self, visit: Visit) -> Iterator[None]:
        """Put the subject, its files and the rank into any error."""
        try:
            yield
        except Exception as error:
            cause = str(error) if isinstance(error, SubjectError) else f"{type(error).__name__}: {error}"
            raise error_like(SubjectError, type(error), f"{self.name(visit)}: {cause}") from error


class Cutter:
    """One visit's open volume."""

    def __init__(self, maker: Maker, visit: Visit, volume: Volume, metrics: Metrics) -> None:
        self._maker, self.visit, self._entry = maker, visit, volume.entry
        self.subject = maker.counted(visit, volume.subject)
        self.direct = volume.entry is not None and maker.rule is not None and maker.patch_transform is None
        """Whether its patches are views of the cache, which cost nothing to hold."""
        self._surroundings: Surroundings | None = None
        self._sampled: Iterator[tio.Subject] = iter(())
        self._next_number = 0
        with metrics.timing("sample"):
            if maker.rule is None:
                # TorchIO is about to check the same, with a message that gives no gap and no fix.
                if type(maker.sampler).__call__ is tio.data.PatchSampler.__call__:
                    common_shape(self.subject)
            else:
                self._placer = Placer(maker.rule, visit, volume, maker.source.cache, metrics)
                self._crop = Cropper(self.subject, maker.rule.size)

    def boxes(self, numbers: Sequence[int], metrics: Metrics) -> Boxes:
        assert self._entry is not None
        return Boxes(self._entry.key, self._starts(numbers, metrics))

    def patches(self, numbers: Sequence[int], metrics: Metrics, lasting: bool) -> Iterator[tio.Subject]:
        """Borrowed patches. `lasting` ones outlive the next patch, and keep no volume in memory."""
        maker = self._maker
        if self.direct:
            # All at once: between two copies of a patch, the interpreter runs from a cold processor cache.
            yield from list(map(self._crop, self._starts(numbers, metrics)))
            return
        starts = None if maker.rule is None else iter(self._starts(numbers, metrics))
        for number in numbers:
            with maker.blaming(self.visit):
                with metrics.timing("sample"):
                    patch = self._sample(number) if starts is None else self._crop(next(starts))
                    if lasting and maker.patch_transform is None:
                        patch = subjects.with_voxels(patch, copied)
                if maker.patch_transform is not None:
                    with metrics.timing("patch_transform"):
                        patch = self._augment(patch, number)
            yield patch

    def _starts(self, numbers: Sequence[int], metrics: Metrics) -> list[Triple]:
        assert self._maker.rule is not None
        with self._maker.blaming(self.visit), metrics.timing("sample"):
            starts = self._placer.starts(numbers)
        if self._entry is not None:
            with metrics.timing("read"):
                read_ahead(self._entry, starts, self._maker.rule.size)
        return starts

    def _sample(self, number: int) -> tio.Subject:
        """Run a user's sampler. It may keep state, as a grid does, so earlier patches are drawn and dropped."""
        if number < self._next_number:
            self._next_number = 0
        while True:
            with isolated(sequence(self.visit, Use.PLACE, self._next_number)):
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

    def _augment(self, patch: tio.Subject, number: int) -> tio.Subject:
        # Imported here, because Numba takes a second to import and nothing else needs it.
        from patchq.adapter.augment.run import augment
        from patchq.adapter.augment.warp import Surroundings

        if self._surroundings is None:
            self._surroundings = Surroundings(self.subject)
        trusted = self._maker.rule is not None or self._surroundings.holds(patch)
        with isolated(sequence(self.visit, Use.PATCH_TRANSFORM, number)):
            result = augment(self._maker.patch_transform, patch, self._surroundings if trusted else None)
        return _require_patch(result, "patch_transform")


def _require_patch(value: Any, maker: str) -> tio.Subject:
    patch = subjects.require_subject(value, maker)
    patch.load()
    return subjects.with_voxels(patch)
