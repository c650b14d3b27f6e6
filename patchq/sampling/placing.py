"""Place the patches of the samplers that patchq knows, without calling those samplers."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from patchq.adapter.methods import has_replaced_methods
from patchq.adapter.samplers import name_of_map, settings_of
from patchq.cache import container
from patchq.cache.folder import Cache, CacheEntry
from patchq.errors import ArgumentError
from patchq.plan.seeds import uniforms
from patchq.plan.visits import Visit
from patchq.records import Volume
from patchq.sampling.centres import ByClass, Index, Labelled, Uniform, Weighted
from patchq.sampling.foreground import Foreground, ForegroundSampler, rule_of
from patchq.sampling.space import common_shape, require_fit
from patchq.stats import Metrics
from patchq.voxels import Triple, Voxels, tensor_of

Stored = tuple[CacheEntry, Cache]
"""The cache entry that a volume comes from, and its cache."""


def rule_for(sampler: Any) -> Uniform | None:
    """Return the rule that `sampler` places patches by. Return None for an unknown class, even a subclass."""
    if type(sampler) is ForegroundSampler and not has_replaced_methods(sampler):
        return rule_of(sampler)
    if (stock := settings_of(sampler)) is None:
        return None
    if stock.kind == "uniform":
        return Uniform(stock.size)
    if stock.kind == "weighted":
        return Weighted(stock.size, stock.image_name)
    if stock.probabilities is None:
        return Labelled(stock.size, stock.image_name)
    shares = {np.asarray(key).item(): float(share) for key, share in stock.probabilities.items()}
    if not any(shares.values()) or not all(0 <= share < math.inf for share in shares.values()):
        raise ArgumentError(f"label_probabilities must be 0 or more, and not all 0: {shares}.")
    return ByClass(stock.size, stock.image_name, shares)


def followed_by(sampler: Any) -> str | None:
    """Return the name of the image that a sampler was told to use. This also works for a subclass of a known one."""
    return getattr(sampler, "label_name", None) or name_of_map(sampler)


class Placer:
    """Draws the starts of one visit's patches."""

    def __init__(self, rule: Uniform, visit: Visit, volume: Volume, stored: Stored | None, metrics: Metrics) -> None:
        self._rule, self._visit = rule, visit
        self._shape = common_shape(volume)
        require_fit(rule, self._shape)
        if isinstance(rule, Weighted):
            self._image = volume.voxels[rule.image_name(volume.metadata)]
            index = _stored_index(rule, self._image, *stored, metrics) if stored else rule.index(tensor_of(self._image))
            self._index = rule.narrowed(index, volume.metadata)
            metrics.warnings += rule.warnings_for(volume.metadata)

    def starts(self, numbers: Sequence[int]) -> list[Triple]:
        rule, patches = self._rule, uniforms(self._visit, numbers)
        if isinstance(rule, Weighted):
            return [rule.place(self._image, self._index, draws) for draws in patches]
        return [rule.anywhere(self._shape, draws) for draws in patches]


def _stored_index(rule: Weighted, image: Voxels, entry: CacheEntry, cache: Cache, metrics: Metrics) -> Index:
    """Return a rule's index from the cache, or build it. Each index has its own file, so samplers share the voxels."""
    purpose = repr(("foreground", rule.name) if isinstance(rule, Foreground) else rule)
    if purpose not in entry.indexes:
        name = f"{entry.key}.{hashlib.sha256(purpose.encode()).hexdigest()[:16]}"
        found = container.identity_of(cache.path(name))
        if (file := container.read(cache.path(name))) is not None:
            arrays = zip(file.blobs, file.value, strict=True)
            index = Index(*(blob.copy().view("<f8").reshape(shape) for blob, shape in arrays))
        else:
            index = rule.index(tensor_of(image))
            blobs = [np.frombuffer(array.astype("<f8").tobytes(), np.uint8) for array in index]
            cache.store(name, [array.shape for array in index], blobs, metrics, found)
        entry.indexes[purpose] = index
    return cast(Index, entry.indexes[purpose])
