"""Read the subjects and the transform of a `tio.SubjectsDataset`."""

from __future__ import annotations

from typing import Any, NamedTuple

import torchio as tio

REPLACEABLE = ("_transform", "transform", "_subjects")
"""The attributes of a dataset that change its subjects when they are replaced."""


class BaseDataset(NamedTuple):
    """The dataset that really holds a subject, under any `Subset` or `ConcatDataset`."""

    dataset: Any
    stock: bool
    """Whether the dataset only loads and transforms, so that the queue can do both in its place."""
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
        """The name under which a dataset's own `__getitem__` is shown as a step."""
        return f"{type(self.dataset).__name__}.__getitem__"


def listed_subjects(dataset: Any) -> list[Any]:
    """Return the subjects that a dataset lists without loading them."""
    return list(dataset.dry_iter()) if hasattr(dataset, "dry_iter") else []
