"""The facts about a dataset's subjects that are known without reading a voxel."""

from __future__ import annotations

import bisect
import functools
import hashlib
import os
import posixpath
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from patchq.adapter import Image, Subject
from patchq.adapter.datasets import REPLACEABLE, BaseDataset, listed_subjects
from patchq.adapter.monai_steps import DATASET_FIX, gives_dicts
from patchq.adapter.subjects import images_of, paths_of, voxels
from patchq.errors import ArgumentError, error_like, whole_number
from patchq.plan.shuffle import Ints
from patchq.records import Metadata

NUM_SAMPLES = "num_samples"
IGNORE_LABEL = "ignore_label"


class Catalogue:
    """A snapshot of a dataset's unloaded subjects. A subject is None if the dataset does not list it."""

    def __init__(self, dataset: Any, samples_per_volume: Any) -> None:
        self.dataset = dataset
        self.subjects = _unloaded(dataset)
        if not self.subjects:
            raise ArgumentError("The subjects dataset is empty. Give the queue at least one subject.")
        self.bases = {id(leaf): BaseDataset.of(leaf) for leaf in _nodes(dataset) if not _passes_through(leaf)}
        self.has_counts = any(subject is not None and NUM_SAMPLES in subject for subject in self.subjects)
        """Whether any subject has the item `num_samples`. Then every patch needs it, so that batches can be made."""
        counts = list(map(_own_count, self.subjects))
        if any(count is None for count in counts):  # Otherwise it may be anything, as in TorchIO.
            samples_per_volume = whole_number("samples_per_volume", samples_per_volume, 0, sys.maxsize)
        for index, count in enumerate(counts):
            if count is None:
                counts[index] = samples_per_volume
            elif type(count) is not int or not 0 <= count <= sys.maxsize:
                counts[index] = whole_number(f"{self.name(index)}: num_samples", count, 0, sys.maxsize)
        if (total := sum(counts)) > sys.maxsize:
            raise ArgumentError(
                f"The subjects ask for {total} patches, and an epoch can have at most {sys.maxsize}. "
                "Lower samples_per_volume or num_samples."
            )
        self.counts: Ints = np.array(counts, np.int64)
        if not self.counts.any():
            raise ArgumentError("Every subject asks for 0 patches. Raise samples_per_volume or num_samples.")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "bases": list(self.bases.values())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, bases={id(base.dataset): base for base in state["bases"]})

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

    def files(self, index: int) -> list[str]:
        subject = self.subjects[index]
        return [] if subject is None else list(files_in(subject))

    def name(self, index: int) -> str:
        files = self.files(index)
        return f"Subject {index} ({', '.join(files)})" if files else f"Subject {index}"

    def mark(self, index: int) -> tuple[object, ...]:
        """Return values that identify a subject across datasets."""
        return tuple(self.files(index) or _traits(self.subjects[index]))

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


def files_in(subject: Subject) -> tuple[str, ...]:
    return tuple(str(path) for image in images_of(subject).values() for path in paths_of(image))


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
        for index, subject in enumerate(subjects):
            if not isinstance(subject, Subject):
                message = f"Item {index} of the subjects list is a {type(subject).__name__}, not a tio.Subject."
                message += f" {DATASET_FIX}" * isinstance(subject, dict)
                raise error_like(ArgumentError, TypeError, message)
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
    path = os.path.abspath(file).replace(os.sep, "/")
    return path if path.startswith("/") else f"/{path}"


def _traits(subject: Any) -> list[str]:
    """Return values that identify a subject that has no files."""
    return [
        f"{key}={tuple(voxels(value).shape) if isinstance(value, Image) else value}"
        for key, value in ({} if subject is None else subject).items()
        if isinstance(value, Image | str | int) and key != NUM_SAMPLES
    ]


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
