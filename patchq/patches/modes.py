"""The ways in which a visit's patches are made. `mode_for` chooses one way for each visit."""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from patchq.core.isolation.scope import isolated, reproducible_arithmetic
from patchq.core.records import Patch, Volume
from patchq.core.refusals import allowing
from patchq.core.visit_log import VisitLog
from patchq.core.voxels import ORIGIN, ArrayVoxels, Box, PaddedVoxels, Triple, Voxels, copy_box
from patchq.data.files.stores.array_reader import StoredVoxels
from patchq.data.files.stores.overlap import overlapped
from patchq.data.files.stores.raw_nifti import NiftiVoxels
from patchq.data.subjects import Subject
from patchq.data.subjects.access import images_of, require_subject, shallow_copy, voxels
from patchq.data.subjects.convert import subject_of, volume_of, whole_subject
from patchq.data.subjects.copying import patch_of
from patchq.patches.maker import PatchMaker
from patchq.patches.sampling import cropping
from patchq.patches.sampling.centres import Weighted
from patchq.patches.sampling.placing import Placer, too_few_patches
from patchq.patches.sampling.space import common_shape
from patchq.patches.sampling.torchio_samplers import needs_one_space
from patchq.plan.seeds import Use, seeds_for, uniforms
from patchq.plan.visits import Visit
from patchq.transforms.kernels.deferred import Deferred, computed
from patchq.transforms.monai_views import can_view, viewed
from patchq.transforms.restoring import restored_afterwards
from patchq.volumes.cache.readahead import read_ahead
from patchq.volumes.entries import LoadedVolume

if TYPE_CHECKING:
    from patchq.transforms.fast.warp import Surroundings

_PATCHES_READ_BY_A_WARP = 3  # A rotation of some 10 degrees reads this many patches' worth of voxels.


def open_visit(maker: PatchMaker, visit: Visit, log: VisitLog) -> OpenVisit:
    """Load and transform a visit's volume, and return the object that makes its patches."""
    with maker.naming_subject(visit), allowing(maker.source.allow):
        loaded = maker.source.load(visit, log, private=maker.rule is None, demand=maker.demand(visit))
        return mode_for(maker, visit, loaded, log)


def mode_for(maker: PatchMaker, visit: Visit, loaded: LoadedVolume, log: VisitLog) -> OpenVisit:
    """Choose how the patches of a loaded volume are made, and first compute the images that are needed whole."""
    volume, entry, demand = maker.with_count(visit, loaded.volume), loaded.entry, maker.demand(visit)
    whole: dict[str, Voxels] = {}
    if entry is not None and entry.is_compressed and _needs_most_voxels(maker, visit, volume):
        with log.timing("read"):
            whole = {name: copy_box(image, ORIGIN, image.shape) for name, image in volume.voxels.items()}
    elif demand is not None and (deferred := _deferred_in(volume.voxels)):
        followed = [maker.rule.image_name(volume.metadata)] if isinstance(maker.rule, Weighted) else []
        whole = _computed({name: deferred[name] for name in demand.whole_images(deferred, followed)}, None, log)
    volume = volume._replace(voxels=volume.voxels | whole)
    if maker.rule is None:
        mode: type[OpenVisit] = UserSamples
    elif maker.patch_transform is not None:
        is_viewed = can_view(maker.patch_plan.viewing_steps, volume.metadata.images, maker.rule.size)
        mode = ViewedCrops if is_viewed else AugmentedCrops
    elif _deferred_in(volume.voxels):
        mode = DeferredCrops
    elif any(isinstance(image, StoredVoxels | NiftiVoxels) for image in volume.voxels.values()):
        mode = StoredCrops
    else:
        mode = Crops if entry is None or entry.is_compressed else CachedCrops
    with log.timing("sample"):
        return mode(maker, visit, loaded._replace(volume=volume), log)


class OpenVisit(abc.ABC):
    """One visit's loaded volume, from which any of the visit's patches can be made."""

    def __init__(self, maker: PatchMaker, visit: Visit, loaded: LoadedVolume, log: VisitLog) -> None:
        self._maker, self.visit, self.volume, self.entry = maker, visit, loaded.volume, loaded.entry
        self._transform_generators = maker.transform_generators.find(log.warnings) if self._calls_transform else []

    @property
    def _calls_transform(self) -> bool:
        return self._maker.patch_transform is not None

    @abc.abstractmethod
    def patches(self, numbers: Sequence[int], log: VisitLog) -> Iterator[Patch]:
        """Yield the patches with these numbers. Without a patch transform, they may share the volume's voxels."""

    def _augmented(self, subject: Subject, number: int, around: Surroundings | None, log: VisitLog) -> Patch:
        """Apply the patch transform to one patch."""
        from patchq.transforms.on_patches import augment  # Numba takes a second to import, and only this needs it.

        before, seeds = _shapes_of(subject), seeds_for(self.visit, Use.PATCH_TRANSFORM, number)
        timed = functools.partial(log.timing, "patch_transform")
        with allowing(self._maker.source.allow), timed():
            with (
                isolated(seeds, self._transform_generators),
                restored_afterwards(self._maker.patch_plan.torchios_steps),
            ):
                made = augment(self._maker.patch_transform, subject, around, timed)
                subject = _require_patch(made, "patch_transform")
            judge = self._maker.source.judge
            judge.require_finite(subject, after_users_code=self._maker.patch_plan.has_users_code)
            if self._maker.patch_plan.may_blur_labels:
                judge.require_whole_labels(subject, self.volume.metadata.labels)
        reshaped = {name for name, _ in before ^ _shapes_of(subject)}
        return patch_of(self.visit.subject, subject, self.volume.metadata)._replace(reshaped=tuple(reshaped))


class Crops(OpenVisit):
    """Plain crops, which a known sampler's rule places."""

    def __init__(self, maker: PatchMaker, visit: Visit, loaded: LoadedVolume, log: VisitLog) -> None:
        super().__init__(maker, visit, loaded, log)
        assert maker.rule is not None
        self._placer = Placer(maker.rule, visit, self.volume, self.entry, maker.source.cache, log)
        self._rule, self._padded = maker.rule, cropping.padded(self.volume, maker.rule)

    def starts(self, numbers: Sequence[int], log: VisitLog) -> list[Triple]:
        """Place the patches. If they lie in the cache, ask the disk for their voxels."""
        with self._maker.naming_subject(self.visit), log.timing("sample"):
            starts = self._placer.starts(numbers)
        if self.entry is not None:
            with log.timing("read"):
                read_ahead(self.entry, starts, self._rule.size)
        return starts

    def patches(self, numbers: Sequence[int], log: VisitLog) -> Iterator[Patch]:
        starts = self.starts(numbers, log)
        return iter(cropping.crops(self.visit.subject, self.volume, self._padded, self._rule, starts))


class CachedCrops(Crops):
    """Plain crops of a mapped cache entry. They are only boxes, and take no memory until a batch is made."""


class StoredCrops(Crops):
    """Crops that are read from a store of arrays or an uncompressed file, box by box."""

    def patches(self, numbers: Sequence[int], log: VisitLog) -> Iterator[Patch]:
        def read(crop: Patch) -> dict[str, Voxels]:
            return {name: _cut(one, Box(crop.corner, self._rule.size)) for name, one in crop.voxels.items()}

        crops = list(super().patches(numbers, log))
        boxes = overlapped(read, crops, self.volume.voxels.values(), crops[0].metadata.nbytes if crops else 1)
        for crop in crops:
            with self._maker.naming_subject(self.visit), log.timing("read"):
                made = next(boxes)
            yield crop._replace(voxels=made, is_cut=True)


class DeferredCrops(Crops):
    """Crops of a volume whose last steps are computed only inside each patch."""

    def patches(self, numbers: Sequence[int], log: VisitLog) -> Iterator[Patch]:
        for crop in super().patches(numbers, log):
            with self._maker.naming_subject(self.visit), log.timing("sample"):
                made = _computed(_deferred_in(crop.voxels), box := Box(crop.corner, self._rule.size), log)
                made |= {name: _cut(one, box) for name, one in crop.voxels.items() if name not in made}
            yield crop._replace(voxels=made, is_cut=True)


class AugmentedCrops(Crops):
    """Crops that go through the patch transform, which sees the volume around each of them."""

    def patches(self, numbers: Sequence[int], log: VisitLog) -> Iterator[Patch]:
        for crop, number in zip(super().patches(numbers, log), numbers, strict=True):
            with self._maker.naming_subject(self.visit), log.timing("sample"):
                is_read_later = self._maker.patch_plan.reads_its_own_voxels
                subject = subject_of(crop.metadata, _stand_ins(crop) if is_read_later else crop.tensors(), crop.start)
                patch = self._augmented(subject, number, self._surroundings, log)
            yield patch

    @functools.cached_property
    def _surroundings(self) -> Surroundings:
        return _surroundings_of(self.volume.voxels, self._padded)


class ViewedCrops(Crops):
    """Crops whose patch transform only changes how they are read. Those of a mapped cache entry take no memory."""

    _calls_transform = False

    def patches(self, numbers: Sequence[int], log: VisitLog) -> Iterator[Patch]:
        steps, is_mapped = self._maker.patch_plan.viewing_steps, self.entry is not None and not self.entry.is_compressed
        draws = uniforms(self.visit, numbers, Use.PATCH_TRANSFORM, 2 * len(steps))
        for crop, own in zip(super().patches(numbers, log), draws, strict=True):
            with self._maker.naming_subject(self.visit), log.timing("patch_transform"):
                patch = viewed(crop, steps, own)
                patch = patch if is_mapped else patch.copy()
            yield patch


class UserSamples(OpenVisit):
    """The patches of a sampler of unknown class, which is called on a `tio.Subject`."""

    def __init__(self, maker: PatchMaker, visit: Visit, loaded: LoadedVolume, log: VisitLog) -> None:
        self._generators = maker.sampler_generators.find(log.warnings)
        super().__init__(maker, visit, loaded, log)
        self._subject, self._next_number = whole_subject(self.volume), 0
        self._sampled: Iterator[Subject] = iter(())
        if needs_one_space(maker.sampler):
            common_shape(self.volume)  # TorchIO's own message gives neither the distance nor a fix.

    def patches(self, numbers: Sequence[int], log: VisitLog) -> Iterator[Patch]:
        for number in numbers:
            with self._maker.naming_subject(self.visit), log.timing("sample"):
                subject = self._sample(number)
                if self._maker.patch_transform is None:
                    patch = patch_of(self.visit.subject, subject, self.volume.metadata)
                else:
                    around = self._surroundings if self._surroundings.holds(subject) else None
                    patch = self._augmented(subject, number, around, log)
            yield patch

    @functools.cached_property
    def _surroundings(self) -> Surroundings:
        return _surroundings_of(volume_of(self._subject).voxels, {})  # The sampler may have changed the subject.

    def _sample(self, number: int) -> Subject:
        """Run the sampler. It may keep state, as a grid sampler does, so the earlier patches are drawn and dropped."""
        if number < self._next_number:
            self._next_number = 0
        while self._next_number <= number:
            with isolated(seeds_for(self.visit, Use.PLACE, self._next_number), self._generators):
                patch = next(self._sampled, None) if self._next_number else None
                if patch is None and (not self._next_number or self._next_number >= self.visit.quota):
                    self._sampled = iter(self._maker.sampler(self._subject))
                    patch = next(self._sampled, None)
            if patch is None:
                raise too_few_patches(self._next_number, self.visit)
            self._next_number += 1
        return _require_patch(patch, "The sampler")


def _needs_most_voxels(maker: PatchMaker, visit: Visit, volume: Volume) -> bool:
    """Tell whether unpacking the whole volume once costs less than unpacking the blocks of each patch."""
    if maker.rule is None:
        return False
    patches = visit.quota * (1 if maker.patch_transform is None else _PATCHES_READ_BY_A_WARP)
    return all(patches * math.prod(maker.rule.size) > math.prod(image.shape[1:]) for image in volume.voxels.values())


def _cut(image: Voxels, box: Box) -> Voxels:
    if isinstance(image, StoredVoxels):
        return image.cut(box)
    return copy_box(image, box.start, (image.shape[0], *box.size))


def _deferred_in(images: dict[str, Voxels]) -> dict[str, Deferred]:
    return {name: image for name, image in images.items() if isinstance(image, Deferred)}


def _computed(images: dict[str, Deferred], box: Box | None, log: VisitLog) -> dict[str, Voxels]:
    with log.timing("transform"), reproducible_arithmetic():
        results = computed(images, box, functools.partial(log.timing, "transform"))
    return {name: ArrayVoxels.of(data) for name, data in results.items()}


def _surroundings_of(images: dict[str, Voxels], padded: dict[str, PaddedVoxels]) -> Surroundings:
    from patchq.transforms.fast.warp import Surroundings  # This imports Numba too.

    return Surroundings(images, padded)


def _stand_ins(crop: Patch) -> dict[str, torch.Tensor]:
    """Return tensors that have a crop's shapes and dtypes, and take no memory."""
    images = crop.metadata.images.items()
    return {name: torch.zeros((), dtype=image.dtype, device="cpu").expand(image.shape) for name, image in images}


def _shapes_of(subject: Subject) -> set[tuple[str, tuple[int, ...]]]:
    return {(name, tuple(voxels(image).shape)) for name, image in images_of(subject).items()}


def _require_patch(value: Any, maker: str) -> Subject:
    patch = require_subject(value, maker)
    patch.load()
    return shallow_copy(patch)
