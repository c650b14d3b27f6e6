"""Recognise MONAI's objects without importing MONAI."""

from __future__ import annotations

import sys
from typing import Any

import torchio as tio

DATASET_FIX = "Pass tio.SubjectsDataset(patchq.load_subjects(your list of dicts), transform=your transform)."


def monai_kinds(thing: Any) -> set[str]:
    """Return the names of MONAI's classes among an object's class and its bases."""
    if "monai" not in sys.modules:
        return set()
    return {kind.__name__ for kind in type(thing).__mro__ if kind.__module__.startswith("monai.")}


def leaves_of(step: Any) -> list[Any]:
    if isinstance(step, tio.Compose) or "Compose" in monai_kinds(step):
        return [leaf for child in step.transforms for leaf in leaves_of(child)]
    return [step]


def gives_dicts(dataset: Any) -> bool:
    """Tell whether a dataset is one of MONAI's, with nothing in it that could make a subject."""
    if "Dataset" not in monai_kinds(dataset) or not isinstance(data := getattr(dataset, "data", None), list | tuple):
        return False
    steps = [] if dataset.transform is None else leaves_of(dataset.transform)
    return all(type(case) is dict for case in data) and all(type(one).__module__.startswith("monai.") for one in steps)
