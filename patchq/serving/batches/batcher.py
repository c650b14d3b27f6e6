"""The third stage of the chain: put patches into batches, copying each voxel straight to its final place."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from patchq.core.errors import SubjectError
from patchq.core.records import Patch
from patchq.core.voxels import Array, Layout, Triple, Voxels, dimensions, tensor_of
from patchq.data.subjects import Subject
from patchq.data.subjects.convert import volume_of
from patchq.data.subjects.copying import own_subject
from patchq.serving.batches.allocation import Allocate, in_bytes, private_bytes
from patchq.serving.batches.layout import batch_of, file_of_patch

_WORTH_A_THREAD = 1 << 18  # Voxels.


class _Copy(NamedTuple):
    """One image of one patch, and the array to copy it into."""

    source: Voxels
    corner: Triple
    out: Array


class Batcher:
    """Puts patches together, as one stacked batch or as a subject for each."""

    def __init__(self, threads: int = 1) -> None:
        self._threads = threads
        self._helpers = ThreadPoolExecutor(threads)  # They start when first needed, and never run users' code.

    def stack(self, patches: Sequence[Patch], allocate: Allocate) -> dict[str, Any]:
        """Stack patches into TorchIO's batch layout. An image's dtype is the widest among them."""
        layouts = _stacked_layouts(patches)
        columns = dict(zip(layouts, allocate(list(layouts.values())), strict=True))
        batch = batch_of(patches, {name: column.tensor for name, column in columns.items()})
        copies = []
        # Neighbouring boxes of one volume share cache lines, which matters most for slices.
        for row, patch in sorted(enumerate(patches), key=lambda pair: (pair[1].subject, pair[1].corner[::-1])):
            for name, image in patch.metadata.images.items():
                if image.dtype == layouts[name][1]:
                    copies.append(_Copy(patch.voxels[name], patch.corner, columns[name].bits[row]))
                else:
                    columns[name].tensor[row] = tensor_of(patch.voxels[name], patch.corner, image.shape)
        self._copy(copies)
        return batch

    def separate(self, patches: Sequence[Patch], allocate: Allocate) -> list[Subject]:
        """Make each patch a subject that shares nothing with the others."""
        outputs = iter(allocate([(i.shape, i.dtype) for patch in patches for i in patch.metadata.images.values()]))
        subjects, copies = [], []
        for patch in patches:
            data = {name: next(outputs) for name in patch.metadata.images}
            subjects.append(own_subject(patch.metadata, {name: out.tensor for name, out in data.items()}, patch.start))
            copies += [_Copy(patch.voxels[name], patch.corner, out.bits) for name, out in data.items()]
        self._copy(copies)
        return subjects

    def _copy(self, copies: list[_Copy]) -> None:
        threads = max(1, min(self._threads, sum(copy.out.size for copy in copies) // _WORTH_A_THREAD))
        share = max(1, -(-len(copies) // threads))
        helpers = [self._helpers.submit(_run, copies[i : i + share]) for i in range(share, len(copies), share)]
        try:
            _run(copies[:share])
        finally:
            for helper in helpers:
                helper.result()


def collate(subjects: Sequence[Subject]) -> dict[str, Any]:
    """Stack finished subjects into a batch, as `Batcher.stack` does with patches."""
    patches = [Patch(row, *volume_of(subject)) for row, subject in enumerate(subjects)]
    return Batcher().stack(patches, in_bytes(private_bytes))


def _run(copies: list[_Copy]) -> None:
    for copy in copies:
        copy.source.read(copy.corner, copy.out)


def _stacked_layouts(patches: Sequence[Patch]) -> dict[str, Layout]:
    """Return each image's shape and dtype in the batch."""
    first = patches[0].metadata.images
    kinds = {patch.metadata: patch for patch in patches}  # The crops of one volume share their metadata.
    for metadata, patch in kinds.items():
        if metadata.images.keys() != first.keys():
            names = first.keys() ^ metadata.images.keys()
            raise _mismatch(patches[0], patch, names, f"the images {list(first)} and {list(metadata.images)}")
        for name, image in metadata.images.items():
            if image.shape != first[name].shape:
                shapes = f"{dimensions(first[name].shape)} and {dimensions(image.shape)}"
                raise _mismatch(patches[0], patch, {name}, f"the shapes {shapes} in {name!r}")
    return {
        name: ((len(patches), *image.shape), _widest([metadata.images[name].dtype for metadata in kinds]))
        for name, image in first.items()
    }


def _widest(dtypes: list[torch.dtype]) -> torch.dtype:
    return functools.reduce(torch.promote_types, dict.fromkeys(dtypes))


def _mismatch(first: Patch, other: Patch, names: set[str], what: str) -> SubjectError:
    if names.intersection(first.reshaped + other.reshaped):
        return SubjectError(
            f"patch_transform has made patches that cannot share a batch: they have {what}. Give its steps fixed "
            "sizes, as with tio.OneHot(num_classes), or pass a collate_fn."
        )
    if first.start is None and first.subject == other.subject:
        return SubjectError(
            f"Two patches of {file_of_patch(first)} cannot share a batch: they have {what}. "
            "Make the sampler and the random transforms give one shape, or pass a collate_fn."
        )
    return SubjectError(
        f"Patches of {file_of_patch(first)} and {file_of_patch(other)} cannot share a batch: they have {what}. "
        "Make the subjects alike, or pass a collate_fn. queue.check() lists all that differ."
    )
