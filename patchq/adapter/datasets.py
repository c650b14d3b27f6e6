"""What a `tio.SubjectsDataset` holds."""

from __future__ import annotations

from typing import Any, NamedTuple

import torchio as tio

REPLACEABLE = ("_transform", "transform", "_subjects")
"""The attributes whose replacement changes what a dataset gives."""


class BaseDataset(NamedTuple):
    """The dataset that really holds a subject, under any `Subset` or `ConcatDataset`."""

    dataset: Any
    stock: bool
    """Whether all it does is load and transform, so that the queue can do both in its place."""
    transform: Any
    preloads: bool

    @classmethod
    def of(cls, dataset: Any) -> BaseDataset:
        getter = type(dataset).__getitem__
        if getter is tio.SubjectsDataset.__getitem__:
            return cls(dataset, stock=True, transform=dataset._transform, preloads=dataset.load_getitem)
        is_list = getter in (list.__getitem__, tuple.__getitem__)
        return cls(dataset, stock=is_list, transform=getattr(dataset, "_transform", None), preloads=True)

    @property
    def getter_name(self) -> str:
        """The name of the one step that a dataset is, unless it is stock."""
        return f"{type(self.dataset).__name__}.__getitem__"


def listed_subjects(dataset: Any) -> list[Any]:
    """The subjects that a dataset shows without loading them."""
    return list(dataset.dry_iter()) if hasattr(dataset, "dry_iter") else []
