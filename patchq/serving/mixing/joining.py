"""Join batches in TorchIO's layout, as if their patches had been stacked together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from patchq.core.errors import SubjectError
from patchq.core.voxels import dimensions


def rows_in(batch: dict[str, Any]) -> int:
    return len(next(iter(_images_in(batch).values())))


def joined(batches: Sequence[dict[str, Any]], names: Sequence[str]) -> dict[str, Any]:
    """Return one batch with the rows of all. A row has None for an item that its own batch lacks."""
    shapes = [{key: dimensions(data.shape[1:]) for key, data in _images_in(batch).items()} for batch in batches]
    for name, own in zip(names, shapes, strict=True):
        if own != shapes[0]:
            raise SubjectError(
                f"{' and '.join(dict.fromkeys([names[0], name]))} cannot share a batch: they have the images "
                f"{shapes[0]} and {own}. Give them the same images, channels and patch size, or do not merge them."
            )
    made: dict[str, Any] = _joined(list(batches), list(map(rows_in, batches)))
    return made


def _images_in(batch: dict[str, Any]) -> dict[str, torch.Tensor]:
    return {
        key: one["data"] for key, one in batch.items() if isinstance(one, dict) and one.keys() >= {"data", "affine"}
    }


def _joined(values: list[Any], counts: list[int]) -> Any:
    if all(isinstance(value, dict) for value in values):
        keys = dict.fromkeys(key for value in values for key in value)
        return {key: _joined([value.get(key) for value in values], counts) for key in keys}
    for kind, concatenate in ((torch.Tensor, torch.cat), (np.ndarray, np.concatenate)):
        if all(isinstance(value, kind) and value.shape[1:] == values[0].shape[1:] for value in values):
            return concatenate(values)
    return [row for value, count in zip(values, counts, strict=True) for row in _rows_of(value, count)]


def _rows_of(value: Any, count: int) -> list[Any]:
    if isinstance(value, dict):
        columns = {key: _rows_of(column, count) for key, column in value.items()}
        return [{key: column[row] for key, column in columns.items()} for row in range(count)]
    if isinstance(value, torch.Tensor) and value.ndim == 1:
        return value.tolist()
    return [None] * count if value is None else list(value)
