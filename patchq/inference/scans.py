"""Load and transform subjects for the network, in this process or in workers that run ahead of it."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

from patchq.adapter import grids
from patchq.adapter.steps import name_of, steps_of
from patchq.chain.background.pickling import with_traceback
from patchq.errors import SubjectError, naming_subject
from patchq.plan.visits import Visit
from patchq.records import Grid, Metadata
from patchq.stats import Metrics
from patchq.visits.source import VolumeSource
from patchq.voxels import ORIGIN, ArrayVoxels, Voxels, copy_box, empty
from patchq.workers.pool import Pool, WorkerOptions
from patchq.workers.slots import Slots

_SLOT_STRIDE = 1 << 40  # A volume may be larger than a patch's slot.


class Scan(NamedTuple):
    """One subject's image after the dataset's transform."""

    voxels: Voxels
    grid: Grid
    original: Grid
    """The image's grid before the transform."""
    warnings: list[str]


class ScanReader:
    """Loads and transforms subjects as a queue does. In a worker, it leaves the voxels in a slot."""

    def __init__(self, source: VolumeSource, image_name: str, rank: int) -> None:
        self._source, self._image_name, self._rank = source, image_name, rank

    def read(self, index: int) -> Scan:
        metrics, name = Metrics(), self._image_name
        with naming_subject(lambda: self.name((index, 0))):
            volume = self._source.load(Visit(index, (), quota=0, seed=0, key=(index,)), metrics).volume
            if (image := volume.metadata.images.get(name)) is None:
                raise grids.missing_image(name, volume.metadata.images)
            _, width, height, depth = image.shape
            grid = Grid((width, height, depth), image.affine)
            return Scan(volume.voxels[name], grid, self._original(index, volume.metadata) or grid, metrics.warnings)

    def run(self, request: tuple[int, int], slots: Slots, cancelled: Callable[[], bool]) -> Any:
        """Read a scan in a worker. Return the error, or the scan. Voxels in the slot are given by shape and dtype."""
        index, slot = request
        try:
            scan = self.read(index)
        except SubjectError as error:
            return with_traceback(error, SubjectError)
        voxels = copy_box(scan.voxels, ORIGIN, scan.voxels.shape)
        try:
            slots.write(slot * _SLOT_STRIDE, voxels.array)
        except OSError:  # A limit on the size of files covers shared memory too, and not the pipe.
            return voxels, scan[1:]
        return (voxels.shape, voxels.dtype), scan[1:]

    def name(self, request: tuple[int, int]) -> str:
        return f"{self._source.catalogue.name(request[0])} on rank {self._rank}"

    def user_objects(self) -> list[tuple[str, Any]]:
        bases = self._source.catalogue.bases.values()
        return [(name_of(step), step) for base in bases for step in steps_of(base.transform)]

    def _original(self, index: int, transformed: Metadata) -> Grid | None:
        """Return the image's grid before the transform, or None if that is unknown and no transform has run."""
        source = self._source.catalogue.subjects[index]
        history = transformed.history[0 if source is None else len(source.applied_transforms) :]
        for fault in grids.faults_in_history(history, self._image_name):
            raise SubjectError(fault)
        if source is not None:
            return grids.grid_of(source, self._image_name)
        if (grid := grids.grid_in_file(transformed.images[self._image_name])) is None and history:
            raise SubjectError(
                "The dataset transforms it, and shows neither the subject nor its file, so its own grid is unknown. "
                "Use a tio.SubjectsDataset, or give the dataset a dry_iter() that lists its subjects."
            )
        return grid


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
            voxels, rest = ticket.answer
            if not isinstance(voxels, ArrayVoxels):
                voxels = ArrayVoxels.of(empty(*voxels))
                pool.slots.read_into(worker * _SLOT_STRIDE, voxels.array)
            if turn + workers < len(indices):
                tickets.append(pool.submit(worker, (indices[turn + workers], worker)))
            elif not tickets:
                pool.close()
            return Scan(voxels, *rest)

        yield from map(take, range(len(indices)))
