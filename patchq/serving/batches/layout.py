"""Build TorchIO's batch layout from patch records, without making a `tio.Subject` for each patch."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torchio as tio

from patchq.core.records import Patch
from patchq.core.voxels import Array
from patchq.data.subjects.convert import box_of


def is_stock_collation(loader: tio.SubjectsLoader) -> bool:
    """Tell whether a loader uses TorchIO's default `collate_fn`, which `batch_of` can replace."""
    return loader.collate_fn is tio.SubjectsLoader._collate


def batch_of(patches: Sequence[Patch], stacked: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """Return a batch with the patches' metadata, and with their voxels, which are `stacked` already."""
    rows = [patch.metadata.items for patch in patches]
    batch: dict[str, Any] = {}
    for key in _keys(rows):
        values: list[Any] = [row.get(key) for row in rows]
        if key in stacked:
            made = {"data": stacked[key], "affine": _affines(patches, key)}
            items = [image.items for image in values]
            batch[key] = {k: made[k] if k in made else _stack([one.get(k) for one in items]) for k in _keys(items)}
        elif key == tio.LOCATION and (boxes := [box_of(p.metadata, p.start) for p in patches if p.start is not None]):
            batch[key] = torch.from_numpy(np.array(boxes, np.int64))
        else:
            batch[key] = _stack(values)
    return batch


def file_of_patch(patch: Patch) -> str:
    """Return the file that a patch comes from, for messages."""
    paths = (image.items["path"] for image in patch.metadata.images.values())
    return str(next(paths, None) or "a subject in memory")


def _affines(patches: Sequence[Patch], name: str) -> Array:
    """Stack an image's affines. The crops of a volume share its affine, so each is moved to its start here."""
    own = [(patch.metadata.images[name].affine, patch.start) for patch in patches]
    affines = np.array([affine for affine, _ in own])
    if shifts := [affine[:3, :3].dot(start) for affine, start in own if start is not None]:
        affines[:, :3, 3] += shifts
    return affines


def _keys(mappings: list[Any]) -> Iterable[Any]:
    return {key: None for mapping in mappings for key in mapping}


def _stack(values: list[Any]) -> Any:
    """Stack one item of every patch. Values that have no common form, as when some lack the item, stay a list."""
    first = values[0]
    if all(type(value) is str for value in values):
        return values
    if isinstance(first, torch.Tensor | np.ndarray):
        if all(isinstance(value, type(first)) and value.shape == first.shape for value in values):
            return torch.stack(values) if isinstance(first, torch.Tensor) else np.array(values)
    elif all(isinstance(value, dict) for value in values):
        return {key: _stack([value.get(key) for value in values]) for key in _keys(values)}
    elif isinstance(first, int | float) and all(isinstance(value, int | float | np.number) for value in values):
        return torch.tensor(values, device="cpu")
    return [copy.deepcopy(value) for value in values]
