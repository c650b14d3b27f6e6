"""A job is some of one visit's patches. This module makes a job in a worker, and unpacks the result."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from patchq.core.errors import SubjectError, with_traceback
from patchq.core.isolation.tracing import tracing
from patchq.core.records import Patch
from patchq.core.visit_log import VisitLog
from patchq.core.voxels import ORIGIN, Array, ArrayVoxels, Triple, Voxels, copy_box
from patchq.data.files import watching
from patchq.patches.maker import PatchMaker
from patchq.patches.modes import CachedCrops, OpenVisit, open_visit
from patchq.plan.visits import Visit
from patchq.serving.batches.background.pickling import Packer, Parcel
from patchq.workers.slots import SLOT_SIZE, WORTH_SHARING, Slot, Slots

_TRACED_JOBS = 4
"""Tracing finds the files that a user's code reads through a C library. It ends if this many jobs have read none."""


class Job(NamedTuple):
    """The patches that a worker is asked to make."""

    visit: Visit
    """The visit, with only this job's patch numbers."""
    slots: list[int]
    """The slot for each patch."""
    is_first: bool
    is_last: bool
    boxes_suffice: bool = True
    later_visits: tuple[Visit, ...] = ()
    """The visits that follow the worker's jobs so far. It may begin their downloads."""


class CachedBoxes(NamedTuple):
    """Patches that only need to be cut from a cache entry."""

    key: str
    starts: list[Triple]


class Answer(NamedTuple):
    """A worker's result for one job."""

    patches: Parcel | CachedBoxes | None
    """The patches. In a parcel, a patch without voxels has its voxels in its slot."""
    error: SubjectError | None
    """The error that kept the job's other patches from being made."""
    log: VisitLog


class SlotVoxels:
    """Voxels that a worker has left in a slot. The slot stays taken for as long as they exist."""

    __slots__ = ("_offset", "_slot", "_slots", "dtype", "shape")

    def __init__(self, slots: Slots, slot: Slot, offset: int, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self._slots, self._slot, self._offset, self.shape, self.dtype = slots, slot, offset, shape, dtype

    def read(self, start: Triple, out: Array) -> None:
        if out.shape == self.shape and out.flags.c_contiguous:
            self._slots.read_into(self._slot.number * SLOT_SIZE + self._offset, out)
        else:
            copy_box(self, ORIGIN, self.shape).read(start, out)


class JobHandler:
    """Runs jobs in a worker, which keeps a volume open until its visit's last job."""

    def __init__(self, maker: PatchMaker, packer: Packer) -> None:
        self.maker, self._packer = maker, packer
        self._open: OpenVisit | None = None
        self._jobs_to_trace: float = _TRACED_JOBS

    def name(self, request: Job) -> str:
        return self.maker.name(request.visit)

    def user_objects(self) -> list[tuple[str, Any]]:
        return self.maker.user_objects()

    def expect(self, requests: Sequence[Job]) -> None:
        later = requests[-1].later_visits if requests else ()
        self.maker.source.foresight.expect([*(job.visit for job in requests if job.is_first), *later])

    def run(self, request: Job, slots: Slots, cancelled: Callable[[], bool]) -> Answer:
        log = VisitLog()
        with watching.watching(log.reads):
            if not (self._jobs_to_trace and self.maker.runs_users_code(request.visit)):
                return self._answer(request, slots, cancelled, log)
            with tracing(self.maker.source.catalogue.files(request.visit.subject)) as trace:
                answer = self._answer(request, slots, cancelled, log)
            unseen = [name for _, name in trace.paths() if os.path.abspath(name) not in log.reads]
            for name in unseen:
                watching.note(name)
            self._jobs_to_trace = math.inf if unseen else self._jobs_to_trace - 1
            return answer

    def _answer(self, request: Job, slots: Slots, cancelled: Callable[[], bool], log: VisitLog) -> Answer:
        visit, error = request.visit, None
        patches: list[Patch] = []
        try:
            opened = self._opened(request, log)
            if isinstance(opened, CachedCrops) and request.boxes_suffice:
                assert opened.entry is not None
                return Answer(CachedBoxes(opened.entry.key, opened.starts(visit.numbers, log)), None, log)
            with log.timing("sample"):
                for patch, slot in zip(opened.patches(visit.numbers, log), request.slots, strict=True):
                    patches.append(_stored(patch, slots, slot))
                    if cancelled():
                        break
        except SubjectError as failure:
            error = with_traceback(failure, SubjectError)
        try:
            with self.maker.naming_subject(visit), log.timing("sample"):
                return Answer(self._packer.pack(patches, [visit.subject]), error, log)
        except SubjectError as failure:
            return Answer(None, with_traceback(failure, SubjectError), log)

    def unpack(self, job: Job, parcel: Parcel, slots: Slots, taken: Sequence[Slot]) -> list[Patch]:
        """Return the patches in a worker's answer. This runs in the batch process."""
        with self.maker.naming_subject(job.visit):
            patches, _ = self._packer.unpack(parcel)
        return [
            patch if patch.voxels else _in_slot(patch, slots, slot) for patch, slot in zip(patches, taken, strict=False)
        ]

    def _opened(self, job: Job, log: VisitLog) -> OpenVisit:
        opened, self._open = self._open, None
        if opened is None or job.is_first or opened.visit._replace(numbers=job.visit.numbers) != job.visit:
            del opened  # One volume at a time.
            for file in self.maker.source.catalogue.files(job.visit.subject):  # A cache entry may stand for them.
                watching.note(file)
            opened = open_visit(self.maker, job.visit, log)
        self._open = None if job.is_last else opened
        return opened


def _stored(patch: Patch, slots: Slots, slot: int) -> Patch:
    """Prepare a patch for pickling. Its voxels are written to its slot, or else the patch gets a copy of them."""
    if not WORTH_SHARING <= patch.metadata.nbytes <= SLOT_SIZE:
        return patch.copy()
    offset = slot * SLOT_SIZE
    try:
        for name, image in patch.metadata.images.items():
            voxels = patch.voxels[name]
            if not (patch.is_cut and isinstance(voxels, ArrayVoxels) and voxels.array.flags.c_contiguous):
                voxels = copy_box(voxels, patch.corner, image.shape)
            slots.write(offset, voxels.array)
            offset += image.nbytes
    except OSError:  # A limit on the size of files covers shared memory too. The pipe is slower, but has none.
        return patch.copy()
    return patch._replace(voxels={}, is_cut=True)


def _in_slot(patch: Patch, slots: Slots, slot: Slot) -> Patch:
    voxels: dict[str, Voxels] = {}
    offset = 0
    for name, image in patch.metadata.images.items():
        voxels[name] = SlotVoxels(slots, slot, offset, image.shape, image.dtype)
        offset += image.nbytes
    return patch._replace(voxels=voxels)
