"""Work out how much memory the patches take, and whether they fit."""

from __future__ import annotations

import mmap
import sys
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from patchq.core import system
from patchq.core.errors import ArgumentError, error_like
from patchq.core.launchers import ranks_on_node
from patchq.core.machine import memory_limit, pretty_size
from patchq.core.records import ImageMetadata, Metadata, Patch
from patchq.data.subjects.history import shared_arrays
from patchq.patches.maker import PatchMaker
from patchq.plan.schedule import Schedule
from patchq.transforms.steps import is_optional
from patchq.workers.slots import WORTH_SHARING

LARGEST_JOB = 256
"""The most patches of one visit that are placed, or sent to a worker, at a time."""
BATCHES_AHEAD = 2
"""The number of batches that a queue with workers makes before they are requested."""

# Bytes of Python objects, beside the voxels and the metadata.
_PATCH_RECORD, _IMAGE_RECORD, _ARRAY_RECORD = 512, 384, 1280


class Footprint(NamedTuple):
    """The memory, in bytes, that patches of one kind take."""

    patch: int
    """The bytes for each patch."""
    job: int
    """The bytes for each job, whose patches share their metadata."""
    once: int
    """The bytes of the large arrays in the histories, which all patches share."""

    @classmethod
    def of(cls, patch: Patch, least_width: int = 1) -> Footprint:
        """Measure a patch. Each voxel counts as at least `least_width` bytes, even if its dtype is narrower."""
        images = patch.metadata.images.values()
        size = sum(image.nbytes * max(1, least_width // image.dtype.itemsize) for image in images)
        if size >= WORTH_SHARING:
            size += -size % mmap.PAGESIZE
        size += _PATCH_RECORD + _IMAGE_RECORD * len(images)
        shared = shared_arrays(patch.metadata.history)
        metadata = _size_of(patch.metadata, {id(array) for array in shared})
        metadata = (metadata * 5 // 4096 + 1) * 1024  # A quarter more for the allocator, in whole KiB.
        once = sum(array.nbytes for array in shared)
        return cls(size + metadata, 0, once) if patch.start is None else cls(size, metadata, once)


def widest_footprint(maker: PatchMaker, patch: Patch) -> Footprint:
    """Measure a patch, allowing for an optional step that may turn the next patch's integers into float32."""
    return Footprint.of(patch, 4 if any(is_optional(step) for _, step in maker.user_objects()) else 1)


@dataclass
class Budget:
    """The limits on the patches that a queue holds, and the memory that its rank may use."""

    max_length: int
    workers: int
    prefetch: int
    largest_count: int
    ranks: int = field(default_factory=ranks_on_node)
    limit: int = field(default_factory=lambda: memory_limit())
    is_checked: bool = False

    def bound(self, schedule: Schedule, batch_size: int, footprint: Footprint, max_length: int | None = None) -> int:
        """Return the most bytes in the buffer, in the workers' further jobs, and in undelivered batches."""
        max_length = self.max_length if max_length is None else max_length
        longest = max(self.largest_count, schedule.visits.longest)
        job = min(longest, max_length, LARGEST_JOB)
        patches = max_length + batch_size - 1  # A batch's patches are gathered before they are copied.
        jobs = len(schedule.visits) * -(-longest // job)
        if not self.workers:
            return patches * footprint.patch + min(patches, jobs) * footprint.job + footprint.once
        patches += self.workers * (self.prefetch * job + 1) + BATCHES_AHEAD * batch_size
        jobs = 2 * jobs + self.workers * self.prefetch  # The next epoch's too, and the small ones that come first.
        return patches * footprint.patch + min(patches, jobs) * footprint.job + 2 * footprint.once

    def require_room(self, schedule: Schedule, batch_size: int, patch: Patch) -> None:
        """Raise an error if a buffer of patches like this one cannot fit. Boxes in the cache always fit."""
        self.is_checked = True
        footprint, room = Footprint.of(patch), min(self.limit // self.ranks, system.room_under_ulimit())
        batch_size = min(batch_size, schedule.length)
        # A buffer never holds more than this epoch and, with workers, the next.
        length = min(self.max_length, schedule.length * (2 if self.workers else 1))
        if batch_size * patch.metadata.nbytes > room:
            size = pretty_size(batch_size * patch.metadata.nbytes)
            message = f"A batch of {batch_size} patches needs {size}, and this rank may take {pretty_size(room)}."
            raise error_like(ArgumentError, MemoryError, f"{message} Use smaller patches, or a smaller batch_size.")
        if not patch.is_cut or (needed := self.bound(schedule, batch_size, footprint, length)) <= room:
            return
        fitting, too_long = 0, length
        while too_long - fitting > 1:
            middle = (fitting + too_long) // 2
            fits = self.bound(schedule, batch_size, footprint, middle) <= room
            fitting, too_long = (middle, too_long) if fits else (fitting, middle)
        fix = f"At most max_length={fitting} fits; leave room for the model too." if fitting else "Use smaller patches."
        raise error_like(
            ArgumentError,
            MemoryError,
            f"max_length={self.max_length} needs {pretty_size(needed)} for patches of {pretty_size(footprint.patch)}, "
            f"on each of this node's {self.ranks} rank(s), and the node allows {pretty_size(self.limit)} in all. {fix}",
        )


def _size_of(value: Any, seen: set[int]) -> int:
    """Return the bytes in a value and in everything that it contains, except the objects in `seen`."""
    if id(value) in seen or isinstance(value, type):
        return 0
    seen.add(id(value))
    if isinstance(value, torch.Tensor | np.ndarray):
        return _ARRAY_RECORD + value.nbytes
    parts: Any = ()
    if isinstance(value, dict):
        parts = [*value.keys(), *value.values()]
    elif isinstance(value, list | tuple | set | frozenset):
        parts = value
    elif isinstance(value, Metadata | ImageMetadata):
        parts = [vars(value)]
    return sys.getsizeof(value) + sum(_size_of(part, seen) for part in parts)
