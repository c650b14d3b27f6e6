"""Copy a patch's metadata, so that each caller gets values of its own.

A user's subclass of a subject or an image may have its own way to be copied or pickled, so that way is always used.
TorchIO's own classes are copied as records, which is five times as fast.
"""

from __future__ import annotations

import copy
import types
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchio as tio

from patchq.core.records import ImageMetadata, Metadata, Patch
from patchq.core.voxels import Triple
from patchq.data.subjects.access import STOCK_IMAGES, deep_copy
from patchq.data.subjects.convert import metadata_of, subject_of, volume_of
from patchq.data.subjects.history import shared_arrays

_UNCHANGING = frozenset({type(None), bool, int, float, str, bytes, type, types.FunctionType, type(Path())})


def own_subject(metadata: Metadata, data: Mapping[str, torch.Tensor], start: Triple | None = None) -> tio.Subject:
    """Build a subject that holds `data`. It shares only the large arrays in its history with other subjects."""
    if not _is_stock(metadata):
        return deep_copy(subject_of(metadata, data, start))
    subject = subject_of(_copy_of(metadata, ()), data, start)
    if start is not None:  # The entry of its crop was made from a shared one.
        subject.applied_transforms[-1] = _copied(subject.applied_transforms[-1], {})
    return subject


def patch_of(index: int, subject: tio.Subject, volume: Metadata) -> Patch:
    """Return a record of a patch from users' code, which may change it later. Only the `volume`'s values are shared."""
    metadata, voxels = volume_of(subject)
    if not _is_stock(metadata):
        return Patch(index, *volume_of(deep_copy(subject)))
    return Patch(index, _copy_of(metadata, [*volume.items.values(), *volume.history]), voxels)


def reduction_of(metadata: Metadata) -> Any:
    """Return a pickle recipe that goes through the user's classes, or `NotImplemented` if there are none."""
    if _is_stock(metadata):
        return NotImplemented
    layouts = {name: (image.shape, image.dtype) for name, image in metadata.images.items()}
    return metadata_of, (subject_of(metadata, dict.fromkeys(layouts)), layouts, metadata.cut_from)


def _is_stock(metadata: Metadata) -> bool:
    return metadata.kind is tio.Subject and all(image.kind in STOCK_IMAGES for image in metadata.images.values())


def _copy_of(metadata: Metadata, shared: Iterable[Any]) -> Metadata:
    memo = {id(value): value for value in (*shared, *shared_arrays(metadata.history))}
    items, attributes, history = (
        _copied(part, memo) for part in (metadata.items, metadata.attributes, metadata.history)
    )
    return Metadata(metadata.kind, items, attributes, history, metadata.cut_from)


def _copied(value: Any, memo: dict[int, Any]) -> Any:
    """Copy a value as `copy.deepcopy` does, with short cuts for the types that most metadata has."""
    kind = type(value)
    if kind in _UNCHANGING:
        return value
    if id(value) in memo:
        return memo[id(value)]
    if kind is dict:
        memo[id(value)] = items = {}
        items.update({key: _copied(item, memo) for key, item in value.items()})
    elif kind is list:
        memo[id(value)] = parts = []
        parts += [_copied(item, memo) for item in value]
    elif kind is tuple:
        memo[id(value)] = tuple([_copied(item, memo) for item in value])
    elif kind is ImageMetadata:
        own = _copied(value.items, memo), _copied(value.attributes, memo)
        memo[id(value)] = ImageMetadata(value.shape, value.dtype, own[0]["affine"], value.is_label, value.kind, *own)
    elif kind is np.ndarray and not value.dtype.hasobject:
        memo[id(value)] = value.copy(order="K")
    elif kind is torch.Tensor and not (value.requires_grad or vars(value)):
        memo[id(value)] = value.clone()
    else:
        return copy.deepcopy(value, memo)
    return memo[id(value)]
