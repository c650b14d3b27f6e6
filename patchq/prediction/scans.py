"""Load and transform subjects for the network, in this process or in workers that run ahead of it."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Generator, Sequence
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
from patchq.workers.pool import Pool, WorkerOptions
from patchq.workers.slots import InSlot, Slots

_SLOT_STRIDE = 1 << 40  # A volume may be larger than a patch's slot.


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


class ScanReader:
    """Loads and transforms subjects as a queue does. In a worker, it leaves the voxels in a slot."""

    def __init__(self, source: VolumeSource, image_names: list[str], rank: int) -> None:
        self._source, self._image_names, self._rank = source, image_names, rank
        self.allow = source.allow
        self._own_steps = OwnSteps(source, image_names)

    def read(self, index: int) -> Scan:
        log, names, catalogue = VisitLog(), self._image_names, self._source.catalogue
        with naming_subject(lambda: self.name((index, 0))), allowing(self.allow):
            with steps_that_draw() as drawing:
                volume = self._source.load(visit_of(index), log).volume
            require_same_grid(volume, names)
            transform = catalogue.locate(index)[0].transform
            origin = Origin(self._own_steps.untransformed(index), volume.metadata, begins_with_copy_affine(transform))
            way, forms = origin.way_back(names)
            self._own_steps.require_repeatable(index, volume, drawing)
            self._own_steps.require_in_place(index, volume, origin, way)
            return Scan([volume.voxels[name] for name in names], way, forms, log.warnings + origin.warnings)

    def run(self, request: tuple[int, int], slots: Slots, cancelled: Callable[[], bool]) -> Scan:
        """Read a scan in a worker, and put its loaded images in a slot."""
        index, slot = request
        scan = self.read(index)
        loaded = (copy_box(one, ORIGIN, one.shape).array for one in scan.images if not isinstance(one, StoredVoxels))
        sent = slots.put(slot * _SLOT_STRIDE, loaded)
        images: Any = [
            one if isinstance(one, StoredVoxels) else _SentImage(next(sent), one.dtype) for one in scan.images
        ]
        return scan._replace(images=images)

    def name(self, request: tuple[int, int]) -> str:
        return f"{self._source.catalogue.name(request[0])} on rank {self._rank}"

    def user_objects(self) -> list[tuple[str, Any]]:
        bases = self._source.catalogue.bases.values()
        return [(name_of(step), step) for base in bases for step in steps_of(base.transform)]


def scans_in_order(
    reader: ScanReader, indices: Sequence[int], workers: int, options: WorkerOptions
) -> Generator[Scan, None, None]:
    """Yield the scans in order. Each worker keeps one ready, and the workers end when the last one is taken."""
    if not (workers := min(workers, len(indices))):
        yield from map(reader.read, indices)
        return
    with contextlib.closing(Pool(reader, workers, options)) as pool:
        tickets = deque(pool.submit(worker, (indices[worker], worker)) for worker in range(workers))

        def take(turn: int) -> Scan:
            ticket, worker = tickets.popleft(), turn % workers
            pool.wait_for(ticket)
            scan: Scan = ticket.result()
            images = [_received(one, pool.slots) for one in scan.images]
            if turn + workers < len(indices):
                tickets.append(pool.submit(worker, (indices[turn + workers], worker)))
            elif not tickets:
                pool.close()
            return scan._replace(images=images)

        yield from map(take, range(len(indices)))


def _received(image: Voxels | _SentImage, slots: Slots) -> Voxels:
    return ArrayVoxels(slots.take(image.bits), image.dtype) if isinstance(image, _SentImage) else image
