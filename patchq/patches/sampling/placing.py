"""Place the patches of the samplers that patchq knows, without calling those samplers."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from patchq.core.errors import ArgumentError, SubjectError
from patchq.core.records import Volume
from patchq.core.visit_log import VisitLog
from patchq.core.voxels import Triple
from patchq.data.files.stores.overlap import overlapped
from patchq.patches.sampling.centres import ByClass, Labelled, OnGrid, Uniform, Weighted
from patchq.patches.sampling.foreground import ForegroundSampler, rule_of
from patchq.patches.sampling.indexes import index_for
from patchq.patches.sampling.space import common_shape, require_fit
from patchq.patches.sampling.torchio_samplers import grid_of, grid_starts, name_of_map, settings_of
from patchq.plan.seeds import uniforms
from patchq.plan.visits import Visit
from patchq.transforms.methods import has_replaced_methods
from patchq.volumes.cache.folder import Cache, CacheEntry


def rule_for(sampler: Any) -> Uniform | None:
    """Return the rule that `sampler` places patches by. Return None for an unknown class, even a subclass."""
    if type(sampler) is ForegroundSampler and not has_replaced_methods(sampler):
        return rule_of(sampler)
    if (grid := grid_of(sampler)) is not None:
        return OnGrid(*grid)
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


def too_few_patches(count: int, visit: Visit) -> SubjectError:
    return SubjectError(
        f"The sampler gave {count} patches, and {visit.quota} were asked for. "
        "Lower samples_per_volume, or this subject's num_samples."
    )


class Placer:
    """Draws the starts of one visit's patches."""

    def __init__(
        self,
        rule: Uniform,
        visit: Visit,
        volume: Volume,
        entry: CacheEntry | None,
        cache: Cache | None,
        log: VisitLog,
    ) -> None:
        self._rule, self._visit = rule, visit
        self._shape = common_shape(volume)
        require_fit(rule, self._shape)
        if isinstance(rule, Weighted):
            rule = rule.for_subject(volume.metadata)
            self._image = volume.voxels[rule.image_name(volume.metadata)]
            self._index = rule.narrowed(index_for(rule, self._image, entry, cache, log), volume.metadata)
            log.warnings += rule.warnings_for(volume.metadata)

    def starts(self, numbers: Sequence[int]) -> list[Triple]:
        if isinstance(rule := self._rule, OnGrid):
            starts = grid_starts(self._shape, rule.size, rule.overlap)
            if any(len(starts) <= number < self._visit.quota for number in numbers):
                raise too_few_patches(len(starts), self._visit)
            return [(i, j, k) for i, j, k in (starts[number % len(starts)] for number in numbers)]
        patches = uniforms(self._visit, numbers)
        if isinstance(rule, Weighted):
            return list(overlapped(functools.partial(rule.place, self._image, self._index), patches, [self._image]))
        return [rule.anywhere(self._shape, draws) for draws in patches]
