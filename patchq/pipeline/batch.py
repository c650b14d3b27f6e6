"""TorchIO's batch layout, with each patch copied once, straight into its place."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import torchio as tio

from patchq.adapter.subjects import images_of, voxels
from patchq.errors import SubjectError
from patchq.sampling.centres import dimensions
from patchq.sampling.crop import copy_into


def collate(patches: Iterable[tio.Subject], count: int, pin: bool) -> dict[str, Any]:
    """Each borrowed patch is done with before the next is asked for."""
    columns: dict[str, torch.Tensor] = {}
    rows: list[tio.Subject] = []
    for row, patch in enumerate(patches):
        images = images_of(patch)
        if row and images.keys() != columns.keys():
            raise _mismatch(rows[0], patch, f"the images {list(columns)} and {list(images)}")
        for name, image in images.items():
            data, column = voxels(image), columns.get(name)
            if column is None:
                column = torch.empty((count, *data.shape), dtype=data.dtype, pin_memory=pin)
            elif column.shape[1:] != data.shape:
                shapes = f"{dimensions(column.shape[1:])} and {dimensions(data.shape)}"
                raise _mismatch(rows[0], patch, f"the shapes {shapes} in {name!r}")
            elif (wider := torch.promote_types(column.dtype, data.dtype)) != column.dtype:
                narrow, column = column, torch.empty(column.shape, dtype=wider, pin_memory=pin)
                column[:row] = narrow[:row]
            copy_into(column[row], data)
            columns[name] = column
        rows.append(patch)
    batch = {}
    for key in _keys(rows):
        values = [row.get(key) for row in rows]
        if key in columns:
            stacked = {"data": columns[key]}
            batch[key] = {k: stacked[k] if k in stacked else _stack([v.get(k) for v in values]) for k in _keys(values)}
        else:
            batch[key] = _stack(values)
    return batch


def _keys(mappings: list[Any]) -> Iterable[Any]:
    return {key: None for mapping in mappings for key in mapping}


def _stack(values: list[Any]) -> Any:
    """Values that have no common form, as when only some subjects have a key, stay a list."""
    first = values[0]
    if all(type(value) is str for value in values):
        return values
    if isinstance(first, torch.Tensor | np.ndarray):
        if all(isinstance(value, type(first)) and value.shape == first.shape for value in values):
            return torch.stack(values) if isinstance(first, torch.Tensor) else np.array(values)
    elif all(isinstance(value, dict) for value in values):
        return {key: _stack([value.get(key) for value in values]) for key in _keys(values)}
    elif isinstance(first, int | float) and all(isinstance(value, int | float | np.number) for value in values):
        return torch.tensor(values)
    return [copy.deepcopy(value) for value in values]


def _mismatch(first: tio.Subject, other: tio.Subject, what: str) -> SubjectError:
    one, two = (next(iter(images_of(patch).values()))["path"] or "a subject in memory" for patch in (first, other))
    return SubjectError(
        f"Patches of {one} and {two} cannot share a batch: they have {what}. "
        "Make the subjects alike, or pass a collate_fn. queue.check() lists all that differ."
    )
