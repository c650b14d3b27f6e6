"""Keep a sampler's index of an image, so that it is built only once."""

from __future__ import annotations

import contextlib
import hashlib
import os
from typing import Any, cast

import numpy as np

from patchq.cache import container
from patchq.cache.fingerprint import Fingerprint
from patchq.cache.folder import Cache, CacheEntry
from patchq.files.array_reader import StoredVoxels
from patchq.files.trees import store_stamps
from patchq.sampling.centres import Index, Weighted
from patchq.sampling.foreground import Foreground
from patchq.stats import Metrics
from patchq.voxels import Voxels, tensor_of

_of_stores: dict[str, tuple[str, Index]] = {}
"""For each store and purpose that this process has met, the store's latest key and its index."""


def index_for(rule: Weighted, image: Voxels, entry: CacheEntry | None, cache: Cache | None, metrics: Metrics) -> Index:
    """Return a rule's index. In the cache, each index has its own file, so that samplers share the voxels."""
    purpose = repr(("foreground", rule.name) if isinstance(rule, Foreground) else rule)
    if isinstance(image, StoredVoxels):
        return _of_store(rule, purpose, image, cache, metrics)
    if entry is None or cache is None:
        return rule.index(tensor_of(image))
    if purpose not in entry.indexes:
        name = f"{entry.key}.{_digest(purpose)[:16]}"
        found = container.identity_of(cache.path(name))
        if (file := container.read(cache.path(name))) is not None:
            entry.indexes[purpose] = _decoded(file.blobs, file.value)
        else:
            index = entry.indexes[purpose] = rule.index(tensor_of(image))
            cache.store(name, [array.shape for array in index[:3]], _encoded(index)[:3], metrics, found)
    return cast(Index, entry.indexes[purpose])


def _of_store(rule: Weighted, purpose: str, image: StoredVoxels, cache: Cache | None, metrics: Metrics) -> Index:
    paths = list(map(os.path.realpath, image.paths))
    name = _digest(paths, purpose, repr(image.reader), Fingerprint(image.reader, strict=False).digest())
    key = _digest(name, image.shape, stamps := list(map(store_stamps, image.paths)))
    if name not in _of_stores or _of_stores[name][0] != key:
        cache = cache if all(stamps) else None  # Nothing would tell another job that such a store has changed.
        with cache.locked(key, metrics) if cache else contextlib.nullcontext():
            found = container.identity_of(cache.path(key)) if cache else None
            if cache and (file := container.read(cache.path(key))) is not None:
                index = _decoded(file.blobs, file.value["shapes"])
            else:
                index = rule.index_in_pieces(image)
                value = {"transform": "The sampler's index of a store", "sources": paths}
                if cache:
                    cache.store(key, {**value, "shapes": [a.shape for a in index]}, _encoded(index), metrics, found)
        _of_stores[name] = key, index
    return _of_stores[name][1]


def _digest(*facts: Any) -> str:
    return hashlib.sha256((facts[0] if len(facts) == 1 else ascii(facts)).encode()).hexdigest()[:40]


def _encoded(index: Index) -> list[Any]:
    return [np.frombuffer(array.astype("<f8").tobytes(), np.uint8) for array in index]


def _decoded(blobs: list[Any], shapes: list[Any]) -> Index:
    return Index(*(blob.copy().view("<f8").reshape(shape) for blob, shape in zip(blobs, shapes, strict=True)))
