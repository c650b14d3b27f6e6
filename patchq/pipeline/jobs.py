"""A run of one visit's patches: how a worker makes it, and how the trainer gets it back."""

from __future__ import annotations

import contextlib
import io
import pickle
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torchio as tio

from patchq.adapter.steps import Vouched, steps_of
from patchq.adapter.subjects import images_of, with_voxels
from patchq.cache.fingerprint import Fingerprint
from patchq.errors import SubjectError, error_like
from patchq.plan.schedule import Visit
from patchq.sampling.crop import size_in_bytes
from patchq.stats import Metrics
from patchq.visits.maker import Boxes, Cutter, Maker
from patchq.workers.slots import SLOT_SIZE, Slots, Stored, bytes_of


class Job(NamedTuple):
    visit: Visit
    """With this job's patch numbers alone."""
    slots: list[int]
    last: bool


class Answer(NamedTuple):
    parcels: list[tuple[int, int] | bytes] | Boxes
    """For each patch, the offset and length of its pickle in a slot, or else the pickle itself."""
    error: SubjectError | None
    """Why the job's other patches are missing."""
    metrics: Metrics


class MakerHandler:
    """The base of the handlers that work on a queue's visits."""

    def __init__(self, maker: Maker) -> None:
        self.maker = maker

    def name(self, request: Any) -> str:
        return self.maker.name(request)

    def parts(self) -> list[Any]:
        transforms = [origin.transform for origin in self.maker.source.catalogue.origins.values()]
        steps = [step for transform in (*transforms, self.maker.patch_transform) for step in steps_of(transform)]
        return [*steps, self.maker.sampler]


class JobHandler(MakerHandler):
    def __init__(self, maker: Maker) -> None:
        super().__init__(maker)
        self._cutter: Cutter | None = None
        # A history may hold a transform's lambda, which pickle cannot name. Both sides have this list.
        recording = [part for part in self.parts() if isinstance(part, tio.Transform | Vouched)]
        reached = Fingerprint(recording, strict=False).objects
        self._functions = [thing for thing in reached if "<" in getattr(thing, "__qualname__", "")]

    def name(self, request: Job) -> str:
        return super().name(request.visit)

    def run(self, request: Job, slots: Slots, cancelled: Callable[[], bool]) -> Answer:
        visit, metrics = request.visit, Metrics()
        cutter, self._cutter = self._cutter, None
        parcels: list[tuple[int, int] | bytes] = []
        try:
            if cutter is None or cutter.visit._replace(numbers=visit.numbers) != visit:
                del cutter
                cutter = self.maker.open(visit, metrics)
            self._cutter = None if request.last else cutter
            if cutter.direct:
                return Answer(cutter.boxes(visit.numbers, metrics), None, metrics)
            for patch, slot in zip(cutter.patches(visit.numbers, metrics, lasting=False), request.slots, strict=True):
                with self.maker.blaming(visit), metrics.timing("sample"):
                    parcels.append(self._pack(visit, patch, slots, slot))
                if cancelled():
                    break
        except SubjectError as error:
            return Answer(parcels, with_traceback(error), metrics)
        return Answer(parcels, None, metrics)

    def answer_here(self, job: Job) -> Answer | None:
        """Placing patches in a cached volume costs the trainer less than asking a worker to."""
        maker, metrics = self.maker, Metrics()
        if maker.rule is None or maker.patch_transform is not None:
            return None
        with contextlib.suppress(Exception):  # A worker will meet it too, and knows what to do about it.
            if (volume := maker.source.at_hand(job.visit)) is not None:
                metrics.visits["hit"] += job.last
                return Answer(
                    Cutter(maker, job.visit, volume, metrics).boxes(job.visit.numbers, metrics), None, metrics
                )
        return None

    def unpack(self, visit: Visit, answer: Answer, slots: Slots) -> Iterator[tio.Subject]:
        """Borrowed patches, whose voxels are still in their slots or in the cache."""
        if isinstance(answer.parcels, Boxes):
            patches = self.maker.cut(visit, answer.parcels)
            if patches is None:
                patches = list(
                    self.maker.open(visit, answer.metrics).patches(visit.numbers, answer.metrics, lasting=True)
                )
            yield from patches
            return
        known = self._known(visit, slots)
        for parcel in answer.parcels:
            if isinstance(parcel, tuple):
                slots.read_into(parcel[0], memoryview(data := bytearray(parcel[1])))
            with self.maker.blaming(visit):
                patch = _Unpickler(parcel if isinstance(parcel, bytes) else data, known).load()
            yield patch

    def _pack(self, visit: Visit, patch: tio.Subject, slots: Slots, slot: int) -> tuple[int, int] | bytes:
        end = slot * SLOT_SIZE

        def store(data: torch.Tensor) -> Stored:
            nonlocal end
            slots.write(start := end, view := bytes_of(data))
            end += view.nbytes
            return Stored(slots, start, data.shape, data.dtype)

        known = self._known(visit, slots)
        try:
            if size_in_bytes(patch) < SLOT_SIZE // 2:
                pickled = _pickled(with_voxels(patch, store), known)
                slots.write(end, memoryview(pickled))
                return end, len(pickled)
        except OSError:
            pass  # A limit on the size of files covers shared memory too. The pipe is slower, but has none.
        return _pickled(with_voxels(patch, torch.Tensor.clone), known)

    def _known(self, visit: Visit, slots: Slots) -> list[Any]:
        source = self.maker.source.catalogue.subjects[visit.subject]
        images = [] if source is None else images_of(source).values()
        return [
            slots,
            *self._functions,
            type(source),
            *map(type, images),
            *(image.reader for image in images),
        ]


def with_traceback(error: SubjectError) -> SubjectError:
    """An exception's cause does not cross to another process, so put it in the message."""
    trace = "".join(traceback.format_exception(error.__cause__ or error))
    return error_like(SubjectError, type(error), f"{error}\n\nIn the worker:\n{trace}")


class _Pickler(pickle.Pickler):
    """Writes the objects that both processes hold as their place in `known`."""

    def __init__(self, stream: io.BytesIO, known: list[Any]) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self._places = {id(thing): place for place, thing in enumerate(known)}

    def persistent_id(self, value: Any) -> int | None:
        return self._places.get(id(value))


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes | bytearray, known: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._known = known

    def persistent_load(self, place: int) -> Any:
        return self._known[place]


def _pickled(patch: tio.Subject, known: list[Any]) -> bytes:
    _Pickler(stream := io.BytesIO(), known).dump(patch)
    return stream.getvalue()
