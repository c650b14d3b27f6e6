"""Load and transform subjects for the network, in this process or in workers that run ahead of it."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

from patchq.adapter.grids import begins_with_copy_affine
from patchq.adapter.steps import name_of, steps_of
from patchq.chain.background.pickling import with_traceback
from patchq.errors import SubjectError, naming_subject
from patchq.files.array_reader import StoredVoxels
from patchq.files.geometry import Forms
from patchq.inference.origins import Origin
from patchq.inference.way_back import WayBack
from patchq.plan.visits import Visit
from patchq.sampling.space import require_same_grid
from patchq.stats import Metrics
from patchq.visits.source import VolumeSource
from patchq.voxels import ORIGIN, ArrayVoxels, Layout, Voxels, copy_box, empty
from patchq.workers.pool import Pool, WorkerOptions
from patchq.workers.slots import Slots

_SLOT_STRIDE = 1 << 40  # A volume may be larger than a patch's slot.


class Scan(NamedTuple):
    """The images that the network takes of one subject, after the dataset's transform."""

    images: list[Voxels]
    way: WayBack
    forms: Forms | None
    warnings: list[str]


class _InSlot(NamedTuple):
    """An image that a worker has left in shared memory."""

    offset: int
    layout: Layout

    def taken_from(self, slots: Slots) -> Voxels:
        voxels = ArrayVoxels.of(empty(*self.layout))
        slots.read_into(self.offset, voxels.array)
        return voxels


class ScanReader:
    """Loads and transforms subjects as a queue does. In a worker, it leaves the voxels in a slot."""

    def __init__(self, source: VolumeSource, image_names: list[str], rank: int) -> None:
        self._source, self._image_names, self._rank = source, image_names, rank

    def read(self, index: int) -> Scan:
        metrics, names, catalogue = Metrics(), self._image_names, self._source.catalogue
        with naming_subject(lambda: self.name((index, 0))):
            volume = self._source.load(Visit(index, (), quota=0, seed=0, key=(index,)), metrics).volume
            require_same_grid(volume, names)
            transform = catalogue.locate(index)[0].transform
            origin = Origin(catalogue.subjects[index], volume.metadata, begins_with_copy_affine(transform))
            way, forms = origin.way_back(names)
            return Scan([volume.voxels[name] for name in names], way, forms, metrics.warnings + origin.warnings)

    def run(self, request: tuple[int, int], slots: Slots, cancelled: Callable[[], bool]) -> Any:
        """Read a scan in a worker. Return the error, or the scan. Its images are in the slot if they fit."""
        index, slot = request
        try:
            scan = self.read(index)
        except SubjectError as error:
            return with_traceback(error, SubjectError)
        images: list[Any] = []
        offset = slot * _SLOT_STRIDE
        for image in scan.images:
            if isinstance(image, StoredVoxels):
                images.append(image)
                continue
            voxels = copy_box(image, ORIGIN, image.shape)
            try:
                slots.write(offset, voxels.array)
                images.append(_InSlot(offset, (voxels.shape, voxels.dtype)))
            except OSError:  # A limit on the size of files covers shared memory too, and not the pipe.
                images.append(voxels)
            offset += voxels.array.nbytes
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
            while not ticket.done:
                pool.poll(block=True)
            if isinstance(failure := ticket.error or ticket.answer, SubjectError):
                raise failure
            scan: Scan = ticket.answer
            images = [one.taken_from(pool.slots) if isinstance(one, _InSlot) else one for one in ticket.answer.images]
            if turn + workers < len(indices):
                tickets.append(pool.submit(worker, (indices[turn + workers], worker)))
            elif not tickets:
                pool.close()
            return scan._replace(images=images)

        yield from map(take, range(len(indices)))
