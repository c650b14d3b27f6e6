"""The fast path of the samplers that are known here: from a volume to its patches' starts."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torchio as tio

from patchq.adapter.subjects import voxels
from patchq.cache import container
from patchq.cache.folder import Cache, CacheEntry
from patchq.errors import ArgumentError, SubjectError
from patchq.plan.schedule import Visit
from patchq.plan.seeds import uniforms
from patchq.sampling.centres import ByClass, Index, Labelled, Triple, Uniform, Weighted, as_array, dimensions
from patchq.sampling.crop import common_shape
from patchq.sampling.foreground import Foreground, ForegroundSampler, rule_of
from patchq.stats import Metrics
from patchq.visits.source import Volume


def rule_for(sampler: Any) -> Uniform | None:
    """None for any other class, a subclass included: it may have changed anything."""
    kind = type(sampler)
    if kind is ForegroundSampler:
        return rule_of(sampler)
    if kind not in (tio.UniformSampler, tio.WeightedSampler, tio.LabelSampler):
        return None
    size = tuple(sampler.patch_size.tolist())
    if kind is tio.UniformSampler:
        return Uniform(size)
    if kind is tio.WeightedSampler:
        return Weighted(size, sampler.probability_map_name)
    if sampler.label_probabilities_dict is None:
        return Labelled(size, sampler.probability_map_name)
    shares = {np.asarray(key).item(): float(share) for key, share in sampler.label_probabilities_dict.items()}
    if not any(shares.values()) or not all(0 <= share < math.inf for share in shares.values()):
        raise ArgumentError(f"label_probabilities must be 0 or more, and not all 0: {shares}.")
    return ByClass(size, sampler.probability_map_name, shares)


def require_fit(rule: Uniform, shape: Sequence[int]) -> None:
    if not rule.pads and any(n < p for n, p in zip(shape, rule.size, strict=True)):
        raise SubjectError(
            f"It is {dimensions(shape)}, smaller than the {dimensions(rule.size)} patch. "
            "Use patchq.ForegroundSampler, which pads, or add tio.CropOrPad to the transform."
        )


class Placer:
    """Draws the starts of one visit's patches."""

    def __init__(self, rule: Uniform, visit: Visit, volume: Volume, cache: Cache | None, metrics: Metrics) -> None:
        self._rule, self._visit = rule, visit
        self._shape = common_shape(volume.subject)
        require_fit(rule, self._shape)
        if isinstance(rule, Weighted):
            image = rule.image(volume.subject)
            self._data = as_array(voxels(image))
            if cache is None or volume.entry is None:
                self._index = rule.index(image)
            else:
                self._index = _stored_index(rule, image, volume.entry, cache, metrics)

    def starts(self, numbers: Sequence[int]) -> list[Triple]:
        rule, patches = self._rule, uniforms(self._visit, numbers)
        if isinstance(rule, Weighted):
            return [rule.place(self._data, self._index, draws) for draws in patches]
        return [rule.anywhere(self._shape, draws) for draws in patches]


def _stored_index(rule: Weighted, image: tio.Image, entry: CacheEntry, cache: Cache, metrics: Metrics) -> Index:
    """An index depends on the sampler, so it has a small file of its own and samplers share the voxels."""
    purpose = repr(("foreground", rule.name) if isinstance(rule, Foreground) else rule)
    if purpose not in entry.indexes:
        name = f"{entry.key}.{hashlib.sha256(purpose.encode()).hexdigest()[:16]}"
        if (file := container.read(cache.path(name))) is not None:
            arrays = zip(file.blobs, file.value, strict=True)
            index = Index(*(blob.copy().view("<f8").reshape(shape) for blob, shape in arrays))
        else:
            index = rule.index(image)
            blobs = [np.frombuffer(array.astype("<f8").tobytes(), np.uint8) for array in index]
            with cache.locked(entry.key, metrics):
                cache.store(name, [array.shape for array in index], blobs, metrics)
        entry.indexes[purpose] = index
    return cast(Index, entry.indexes[purpose])
