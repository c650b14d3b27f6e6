"""The third stage: patches become what the caller gets, with each voxel copied straight to its final place."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from patchq.adapter import Subject
from patchq.adapter.batches import batch_of, origin_of
from patchq.adapter.convert import subject_of
from patchq.adapter.subjects import deep_copy
from patchq.errors import SubjectError
from patchq.records import Patch
from patchq.voxels import Array, Triple, Voxels, bits_of, dimensions, read_padded, tensor_of

Layout = tuple[tuple[int, ...], torch.dtype]
Allocate = Callable[[Sequence[Layout]], list[torch.Tensor]]
"""Gives the tensors of one batch, all at once."""

_WORTH_A_THREAD = 1 << 18  # Voxels.


class _Copy(NamedTuple):
    """One image of one patch, and where it goes."""

    source: Voxels
    corner: Triple
    out: Array


class Batcher:
    """Puts patches together, as one stacked batch or as a subject for each."""

    def __init__(self, threads: int = 1) -> None:
        self._threads = threads
        # They only copy: users' code never runs on them.
        self._helpers = ThreadPoolExecutor(threads - 1) if threads > 1 else None

    def stack(self, patches: Sequence[Patch], allocate: Allocate) -> dict[str, Any]:
        """Stack patches into TorchIO's batch layout. An image's dtype is the widest among them."""
        layouts = _stacked_layouts(patches)
        columns = dict(zip(layouts, allocate(list(layouts.values())), strict=True))
        batch = batch_of(patches, columns)
        rows = {name: bits_of(column) for name, column in columns.items()}
        copies = []
        for row, patch in enumerate(patches):
            for name, image in patch.metadata.images.items():
                if image.dtype == columns[name].dtype:
                    copies.append(_Copy(patch.voxels[name], patch.corner, rows[name][row]))
                else:
                    columns[name][row] = tensor_of(patch.voxels[name], patch.corner, image.shape)
        self._copy(copies)
        return batch

    def separate(self, patches: Sequence[Patch], allocate: Allocate) -> list[Subject]:
        """Make each patch a subject that shares nothing with the others."""
        tensors = iter(allocate([(i.shape, i.dtype) for patch in patches for i in patch.metadata.images.values()]))
        subjects, copies = [], []
        for patch in patches:
            data = {name: next(tensors) for name in patch.metadata.images}
            subjects.append(deep_copy(subject_of(patch.metadata, data, patch.start)))
            copies += [_Copy(patch.voxels[name], patch.corner, bits_of(out)) for name, out in data.items()]
        self._copy(copies)
        return subjects

    def _copy(self, copies: list[_Copy]) -> None:
        # Neighbouring boxes of one image share cache lines, which matters most for slices.
        copies.sort(key=lambda copy: (id(copy.source), copy.corner[::-1]))
        if self._helpers is None or sum(copy.out.size for copy in copies) < 2 * _WORTH_A_THREAD:
            return _run(copies)
        size = math.ceil(len(copies) / self._threads)
        own, *others = (copies[first : first + size] for first in range(0, len(copies), size))
        running = [self._helpers.submit(_run, part) for part in others]
        try:
            _run(own)
        finally:
            for part in running:
                part.result()


def _run(copies: list[_Copy]) -> None:
    for copy in copies:
        read_padded(*copy)


def _stacked_layouts(patches: Sequence[Patch]) -> dict[str, Layout]:
    """Each image's shape and dtype in the batch."""
    first = patches[0].metadata.images
    kinds = {patch.metadata: patch for patch in patches}  # The crops of one volume have one.
    for metadata, patch in kinds.items():
        if metadata.images.keys() != first.keys():
            raise _mismatch(patches[0], patch, f"the images {list(first)} and {list(metadata.images)}")
        for name, image in metadata.images.items():
            if image.shape != first[name].shape:
                shapes = f"{dimensions(first[name].shape)} and {dimensions(image.shape)}"
                raise _mismatch(patches[0], patch, f"the shapes {shapes} in {name!r}")
    return {
        name: ((len(patches), *image.shape), _widest([metadata.images[name].dtype for metadata in kinds]))
        for name, image in first.items()
    }


def _widest(dtypes: list[torch.dtype]) -> torch.dtype:
    return functools.reduce(torch.promote_types, dict.fromkeys(dtypes))


def _mismatch(first: Patch, other: Patch, what: str) -> SubjectError:
    return SubjectError(
        f"Patches of {origin_of(first)} and {origin_of(other)} cannot share a batch: they have {what}. "
        "Make the subjects alike, or pass a collate_fn. queue.check() lists all that differ."
    )
