"""The facts about a dataset's subjects that are known without reading a voxel."""

from __future__ import annotations

import bisect
import functools
import hashlib
import itertools
import operator
import os
import posixpath
import sys
from collections import Counter, OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import ConcatDataset, Subset

from patchq.core.errors import ArgumentError, error_like, whole_number
from patchq.core.records import Metadata
from patchq.core.voxels import bits_of
from patchq.data.files.remote.urls import absolute_name
from patchq.data.subjects import Image, Subject
from patchq.data.subjects.access import images_of, paths_of, voxels
from patchq.data.subjects.base_dataset import REPLACEABLE, BaseDataset, listed_subjects
from patchq.data.subjects.monai_objects import DATASET_FIX, gives_dicts
from patchq.plan.shuffle import Ints

NUM_SAMPLES = "num_samples"
IGNORE_LABEL = "ignore_label"

_UNLISTED = OrderedDict[str, Any]()
"""Stands for a subject that its dataset does not list. Like a subject, it is a dict with attributes."""


class Catalogue:
    """A snapshot of a dataset's unloaded subjects. A subject is None if the dataset does not list it."""

    def __init__(self, dataset: Any, samples_per_volume: Any) -> None:
        self.dataset = dataset
        self.subjects = _unloaded(dataset)
        if not self.subjects:
            raise ArgumentError("The subjects dataset is empty. Give the queue at least one subject.")
        self.bases = {id(leaf): BaseDataset.of(leaf) for leaf in _nodes(dataset) if not _passes_through(leaf)}
        self._listings = [(held, _copy_of(held)) for held in _listings_in(dataset)]
        self._listed: list[Any] = [_UNLISTED if subject is None else subject for subject in self.subjects]
        self._attributes: list[Any] = list(map(vars, self._listed))
        items, attributes = self._given_counts = self._counts_now()
        self.has_counts = not _are_none(items)
        """Whether any subject has the item `num_samples`. Then every patch needs it, so that batches can be made."""
        counts = [other if item is None else item for item, other in zip(items, attributes, strict=True)]
        if type(None) in set(map(type, counts)):  # Otherwise it may be anything, as in TorchIO.
            usual = whole_number("samples_per_volume", samples_per_volume, 0, sys.maxsize)
            counts = [usual if count is None else count for count in counts]
        if set(map(type, counts)) != {int} or not 0 <= min(counts) <= max(counts) <= sys.maxsize:
            counts = [self._checked_count(index, count) for index, count in enumerate(counts)]
        if (total := sum(counts)) > sys.maxsize:
            raise ArgumentError(
                f"The subjects ask for {total} patches, and an epoch can have at most {sys.maxsize}. "
                "Lower samples_per_volume or num_samples."
            )
        self.counts: Ints = np.array(counts, np.int64)
        if not self.counts.any():
            raise ArgumentError("Every subject asks for 0 patches. Raise samples_per_volume or num_samples.")

    def __getstate__(self) -> dict[str, Any]:
        only_for_the_trainer = dict.fromkeys(("_listings", "_listed", "_attributes", "_given_counts"))
        return {**vars(self), **only_for_the_trainer, "bases": list(self.bases.values())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, bases={id(base.dataset): base for base in state["bases"]})

    def is_outdated(self) -> bool:
        """Tell whether a list of subjects or indices, or a subject's count, has been changed in place.

        This runs before each pass, so its loops over the subjects are all in C.
        """
        if not all(_holds_the_same(held, before) for held, before in self._listings):
            return True
        if all(map(_holds_the_same, now := self._counts_now(), self._given_counts)):
            return False
        for subject, item, attribute, *before in zip(self._listed, *now, *self._given_counts, strict=True):
            if item is before[0] and attribute is not before[1] and None not in (item, attribute):
                subject[NUM_SAMPLES] = attribute  # TorchIO reads the attribute, and the item must not hide it.
        return True

    def subject_lists(self) -> list[Any]:
        """Return the dataset's own lists of the subjects that this catalogue knows."""
        return [] if type(None) in set(map(type, self.subjects)) else [held for held, _ in self._listings]

    def _counts_now(self) -> tuple[list[Any], list[Any]]:
        """Return each subject's `num_samples`, as an item and as an attribute."""
        name = itertools.repeat(NUM_SAMPLES)
        return list(map(dict.get, self._listed, name)), list(map(dict.get, self._attributes, name))

    def _checked_count(self, index: int, count: Any) -> int:
        if type(count) is int and 0 <= count <= sys.maxsize:
            return count
        return whole_number(f"{self.name(index)}: num_samples", count, 0, sys.maxsize)

    def distinct_bases(self) -> list[BaseDataset]:
        """Return one base dataset for each different transform. Many datasets may share a transform."""
        ways = {id(one.transform if one.stock else type(one.dataset)): one for one in self.bases.values()}
        return list(ways.values())

    def locate(self, index: int) -> tuple[BaseDataset, int]:
        dataset = self.dataset
        while _passes_through(dataset):
            if isinstance(dataset, Subset):
                index, dataset = int(dataset.indices[index]), dataset.dataset
            else:
                part = bisect.bisect_right(dataset.cumulative_sizes, index := index % len(dataset))
                index -= dataset.cumulative_sizes[part - 1] if part else 0
                dataset = dataset.datasets[part]
        return self.bases[id(dataset)], index

    def paths(self, index: int) -> list[Path]:
        return paths_in(self.subjects[index] or {})

    def files(self, index: int) -> list[str]:
        return list(map(str, self.paths(index)))

    def name(self, index: int) -> str:
        files = self.files(index)
        return f"Subject {index} ({', '.join(files)})" if files else f"Subject {index}"

    def marks(self) -> list[tuple[object, ...]]:
        """Return values that identify each subject across datasets: its files, or else its plain values and voxels.

        Subjects of one dataset that are alike in all of that can only be told apart as objects.
        """
        marks = [tuple(self.files(index) or _contents(subject)) for index, subject in enumerate(self.subjects)]
        objects = Counter(mark for mark, _ in set(zip(marks, map(id, self.subjects), strict=True)))
        pairs = enumerate(zip(marks, self.subjects, strict=True))
        return [mark if objects[mark] == 1 or self.files(index) else (id(one),) for index, (mark, one) in pairs]

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        """Values that identify this dataset. They stay the same when its folder is moved."""
        files = [list(map(_portable, self.files(index))) for index in range(len(self.subjects))]
        folders = {posixpath.dirname(file) for own in files for file in own}
        root = len(posixpath.commonpath(list(folders)).rstrip("/")) if folders else 0
        names = [
            [file[root:] for file in own] or _traits(subject) for own, subject in zip(files, self.subjects, strict=True)
        ]
        return {
            "dataset size": len(self.subjects),
            "dataset files (hash)": _digest(repr(names).encode()),
            "patch counts (hash)": _digest(self.counts.astype("<i8").tobytes()),
        }


def paths_in(subject: Subject) -> list[Path]:
    return [path for image in images_of(subject).values() for path in paths_of(image)]


def files_in(subject: Subject) -> tuple[str, ...]:
    return tuple(map(str, paths_in(subject)))


def ignored_in(subject: Metadata, name: str) -> int | None:
    """Return the value that marks unlabelled voxels in the label map `name`, or None if the subject names none."""
    value = subject.items.get(IGNORE_LABEL)
    return value if name == "label" and isinstance(value, int) else None


def replaceable_parts(dataset: Any) -> list[Any]:
    """Return the objects that change a dataset's subjects when they are replaced. There are few, for any size."""
    if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__"):
        raise error_like(
            ArgumentError,
            TypeError,
            f"subjects_dataset must be a tio.SubjectsDataset or a list of subjects, not {type(dataset).__name__}.",
        )
    names = (*REPLACEABLE, "indices")
    return [
        part
        for node in _nodes(dataset, every=True)
        for part in (node, len(node), *(getattr(node, "__dict__", {}).get(name) for name in names))
    ]


def _listings_in(dataset: Any) -> Iterator[Any]:
    """Yield the lists and arrays that say which subjects a dataset has."""
    for node in _nodes(dataset, every=True):
        held = [node, *(getattr(node, "__dict__", {}).get(name) for name in (*REPLACEABLE, "indices"))]
        yield from (one for one in held if isinstance(one, list | np.ndarray | torch.Tensor))


def _copy_of(listing: Any) -> list[Any]:
    return list(listing if isinstance(listing, list) else listing.tolist())


def _holds_the_same(listing: Any, before: list[Any]) -> bool:
    if not isinstance(listing, list):
        return _copy_of(listing) == before
    return len(listing) == len(before) and all(map(operator.is_, listing, before))


def _are_none(values: list[Any]) -> bool:
    return all(map(operator.is_, values, itertools.repeat(None)))


def _passes_through(dataset: Any) -> bool:
    return type(dataset).__getitem__ in (Subset.__getitem__, ConcatDataset.__getitem__)


def _nodes(dataset: Any, every: bool = False) -> Iterator[Any]:
    yield dataset
    if isinstance(dataset, Subset | ConcatDataset) and (every or _passes_through(dataset)):
        for child in [dataset.dataset] if isinstance(dataset, Subset) else dataset.datasets:
            yield from _nodes(child, every)


def _unloaded(dataset: Any) -> list[Any]:
    if isinstance(dataset, Subset):
        whole = _unloaded(dataset.dataset)
        if (bad := next((i for i in dataset.indices if not -len(whole) <= i < len(whole)), None)) is not None:
            message = f"The Subset has index {bad}, out of range for its dataset of {len(whole)} subjects."
            raise error_like(ArgumentError, IndexError, message)
        subjects = [whole[int(index)] for index in dataset.indices]
    elif isinstance(dataset, ConcatDataset):
        subjects = [subject for part in dataset.datasets for subject in _unloaded(part)]
    elif isinstance(dataset, list | tuple):
        subjects = list(dataset)
        if not all(issubclass(kind, Subject) for kind in set(map(type, subjects))):
            index, odd = next((index, one) for index, one in enumerate(subjects) if not isinstance(one, Subject))
            message = f"Item {index} of the subjects list is a {type(odd).__name__}, not a tio.Subject."
            raise error_like(ArgumentError, TypeError, message + f" {DATASET_FIX}" * isinstance(odd, dict))
    elif gives_dicts(dataset):
        raise ArgumentError(f"The dataset is MONAI's {type(dataset).__name__}, which gives dicts. {DATASET_FIX}")
    else:
        subjects = listed_subjects(dataset)
    if len(subjects) == len(dataset):
        return subjects
    if BaseDataset.of(dataset).stock and len(subjects) > len(dataset):
        return subjects[: len(dataset)]
    if any(_own_count(subject) is not None for subject in subjects):
        raise ArgumentError(
            f"The dataset has length {len(dataset)} but lists {len(subjects)} subjects, so num_samples cannot be "
            "matched to its items. Override dry_iter() to give one subject for each index."
        )
    return [None] * len(dataset)


def _own_count(subject: Any) -> Any:
    return None if subject is None else subject.get(NUM_SAMPLES, vars(subject).get(NUM_SAMPLES))


def _portable(file: str) -> str:
    """Return an absolute path in the same form on every system. A drive of Windows becomes its first folder."""
    path = absolute_name(file).replace(os.sep, "/").replace("://", ":/")
    return path if path.startswith("/") else f"/{path}"


def _traits(subject: Any) -> list[str]:
    """Return values that identify a subject that has no files."""
    return [
        f"{key}={tuple(voxels(value).shape) if isinstance(value, Image) else value}"
        for key, value in ({} if subject is None else subject).items()
        if isinstance(value, Image | str | int) and key != NUM_SAMPLES
    ]


def _contents(subject: Any) -> list[object]:
    images = images_of(subject or {}).values()
    return [*_traits(subject), *(xxhash.xxh3_64_intdigest(bits_of(voxels(image)).tobytes()) for image in images)]


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
