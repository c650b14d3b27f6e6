"""Load and transform subjects for the network, in this process or in workers that run ahead of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from patchq.core.errors import naming_subject
from patchq.core.refusals import allowing
from patchq.core.visit_log import VisitLog
from patchq.core.voxels import ORIGIN, Array, ArrayVoxels, Voxels, copy_box
from patchq.data.files.geometry import Forms
from patchq.data.files.stores.array_reader import StoredVoxels
from patchq.patches.sampling.space import require_same_grid
from patchq.prediction.grids.original import begins_with_copy_affine
from patchq.prediction.grids.origins import Origin
from patchq.prediction.grids.own_steps import OwnSteps, visit_of
from patchq.prediction.grids.way_back import WayBack
from patchq.transforms.noticing_draws import steps_that_draw
from patchq.transforms.steps import name_of, steps_of
from patchq.volumes.source import VolumeSource
from patchq.workers.ordered_map import OrderedMap, Put, Task
from patchq.workers.pool import WorkerOptions
from patchq.workers.slots import InSlot, Slots


class Scan(NamedTuple):
    """The images that the network takes of one subject, after the dataset's transform."""

    images: list[Voxels]
    way: WayBack
    forms: Forms | None
    warnings: list[str]


class _SentImage(NamedTuple):
    """An image that a worker has put in a slot."""

    bits: InSlot | Array
    dtype: torch.dtype


class ScanReader(Task):
    """Loads and transforms subjects as a queue does. In a worker, it leaves the voxels in a slot."""

    def __init__(self, source: VolumeSource, image_names: list[str], rank: int) -> None:
        self.source, self._image_names, self._rank = source, image_names, rank
        self.allow = source.allow
        self._own_steps = OwnSteps(source, image_names)

    def expect(self, indices: Sequence[int]) -> None:
        self.source.foresight.expect(map(visit_of, indices))

    def make(self, index: int) -> Scan:
        log, names, catalogue = VisitLog(), self._image_names, self.source.catalogue
        with (
            naming_subject(lambda: self.name(index)),
            allowing(self.allow),
            self.source.foresight.files_of(visit_of(index)),
        ):
            with steps_that_draw() as drawing:
                volume = self.source.load(visit_of(index), log).volume
            require_same_grid(volume, names)
            transform = catalogue.locate(index)[0].transform
            origin = Origin(self._own_steps.untransformed(index), volume.metadata, begins_with_copy_affine(transform))
            way, forms = origin.way_back(names)
            self._own_steps.require_repeatable(index, volume, drawing)
            self._own_steps.require_in_place(index, volume, origin, way)
            return Scan([volume.voxels[name] for name in names], way, forms, log.warnings + origin.warnings)

    def sent(self, scan: Scan, put: Put) -> Scan:
        loaded = (copy_box(one, ORIGIN, one.shape).array for one in scan.images if not isinstance(one, StoredVoxels))
        sent = put(loaded)
        images: Any = [
            one if isinstance(one, StoredVoxels) else _SentImage(next(sent), one.dtype) for one in scan.images
        ]
        return scan._replace(images=images)

    def name(self, index: int) -> str:
        return f"{self.source.catalogue.name(index)} on rank {self._rank}"

    def user_objects(self) -> list[tuple[str, Any]]:
        bases = self.source.catalogue.bases.values()
        return [(name_of(step), step) for base in bases for step in steps_of(base.transform)]


def scans_in_order(reader: ScanReader, indices: Sequence[int], workers: int, options: WorkerOptions) -> OrderedMap:
    """Begin to read the scans. Each worker keeps one ready."""
    return OrderedMap(reader, indices, workers, options, ahead=1, receive=_received)


def _received(scan: Scan, slots: Slots) -> Scan:
    sent: list[Voxels | _SentImage] = [*scan.images]
    images = [ArrayVoxels(slots.take(one.bits), one.dtype) if isinstance(one, _SentImage) else one for one in sent]
    return scan._replace(images=images)
