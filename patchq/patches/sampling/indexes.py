"""Keep a sampler's index of an image, so that it is built only once."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from patchq.core.visit_log import VisitLog
from patchq.core.voxels import Voxels, tensor_of
from patchq.data.files.remote.urls import Url
from patchq.data.files.stores.array_reader import StoredVoxels
from patchq.patches.sampling.centres import Index, Weighted
from patchq.patches.sampling.foreground import Foreground
from patchq.volumes.cache import container
from patchq.volumes.cache.folder import Cache, CacheEntry
from patchq.volumes.cache.keys.fingerprint import Fingerprint

_of_stores: dict[str, tuple[str, Index]] = {}
"""For each store and purpose that this process has met, the store's latest key and its index."""


def index_for(rule: Weighted, image: Voxels, entry: CacheEntry | None, cache: Cache | None, log: VisitLog) -> Index:
    """Return a rule's index. In the cache, each index has its own file, so that samplers share the voxels."""
    purpose = repr(("foreground", rule.name) if isinstance(rule, Foreground) else rule)
    if isinstance(image, StoredVoxels):
        return _of_store(rule, purpose, image, cache, log)
    if entry is None or cache is None:
        return rule.index(tensor_of(image))
    if purpose not in entry.indexes:
        name = f"{entry.key}.{_digest(purpose)[:16]}"
        entry.indexes[purpose] = _stored(cache, name, lambda: rule.index(tensor_of(image))[:3], None, log)
    return cast(Index, entry.indexes[purpose])


def _of_store(rule: Weighted, purpose: str, image: StoredVoxels, cache: Cache | None, log: VisitLog) -> Index:
    paths = [str(path) if isinstance(path, Url) else os.path.realpath(path) for path in image.paths]
    name = _digest(paths, purpose, repr(image.reader), Fingerprint(image.reader, strict=False).digest())
    key = _digest(name, image.shape, stamps := image.stamps())
    if name not in _of_stores or _of_stores[name][0] != key:
        if cache is None or not all(stamps):  # Nothing would tell another job that such a store has changed.
            _of_stores[name] = key, rule.index_in_pieces(image)
        else:
            with cache.locked(key, log):
                _of_stores[name] = key, _stored(cache, key, lambda: rule.index_in_pieces(image), paths, log)
    return _of_stores[name][1]


def _stored(cache: Cache, name: str, make: Callable[[], Any], sources: list[str] | None, log: VisitLog) -> Index:
    """Return the index in a file of the cache, or else make and store it. Only a store's index names its `sources`."""
    found = container.identity_of(cache.path(name))
    if (file := container.read(cache.path(name))) is not None:
        shapes = file.value if sources is None else file.value["shapes"]
        return Index(*(blob.copy().view("<f8").reshape(shape) for blob, shape in zip(file.blobs, shapes, strict=True)))
    arrays = make()
    value: Any = [array.shape for array in arrays]
    if sources is not None:
        value = {"transform": "The sampler's index of a store", "sources": sources, "shapes": value}
    cache.store(name, value, [np.frombuffer(one.astype("<f8").tobytes(), np.uint8) for one in arrays], log, found)
    return Index(*arrays)


def _digest(*facts: Any) -> str:
    return hashlib.sha256((facts[0] if len(facts) == 1 else ascii(facts)).encode()).hexdigest()[:40]
