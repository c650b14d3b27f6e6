"""A queue's arguments, and the checks of each one and of their combinations."""

from __future__ import annotations

import math
import os
import reprlib
import sys
from dataclasses import dataclass
from multiprocessing.context import BaseContext
from typing import Any

import numpy as np
import torch

from patchq.core.errors import ArgumentError, error_like, one_of, whole_number
from patchq.data.datasets.catalogue import Catalogue
from patchq.plan.subject_order import SubjectOrder
from patchq.plan.weights import Weights
from patchq.plan.world import World

MOST_WORKERS = 4096
LONGEST_EPOCH = 10**9
"""The most patches in an epoch that has `patches_per_epoch` or `subject_weights`."""


@dataclass(frozen=True, eq=False)
class Arguments:
    """The values of a queue's arguments at one moment."""

    subjects_dataset: Any
    max_length: int
    samples_per_volume: int
    sampler: Any
    subject_sampler: Any
    num_workers: int
    shuffle_subjects: bool
    shuffle_patches: bool
    seed: int
    order_seed: int
    shard: bool | World | None
    static: bool
    uneven: str | None
    patches_per_epoch: int | None
    subject_weights: Weights | None
    evaluation: bool
    cache_dir: str | os.PathLike[str] | None
    cache_compression: bool
    cache_limit: int | float | str | None
    patch_transform: Any
    allow: Any
    on_error: str
    timeout: float | None
    multiprocessing_context: str | BaseContext | None
    prefetch_factor: int
    worker_init_fn: Any


def validate(given: Arguments, order: SubjectOrder | None) -> None:
    """Raise an error for any argument or combination of arguments that cannot work with any dataset."""
    whole_number("num_workers", given.num_workers, 0, MOST_WORKERS)
    for name in ("seed", "order_seed"):
        whole_number(name, getattr(given, name))
    if given.patches_per_epoch is not None:
        whole_number("patches_per_epoch", given.patches_per_epoch, 1, LONGEST_EPOCH)
    one_of("uneven", given.uneven, None, "keep", "pad", "drop")
    one_of("on_error", given.on_error, "raise", "skip")
    for name, fits, wanted in (
        ("sampler", callable(given.sampler) and not isinstance(given.sampler, type), "a patch sampler"),
        ("subject_sampler", order is None or _is_iterable(order.sampler), "an iterable of indices"),
        ("patch_transform", given.patch_transform is None or callable(given.patch_transform), "callable"),
        ("shard", isinstance(given.shard, bool | World | None), "True, False, None or a patchq.World"),
        ("static", isinstance(given.static, bool | np.bool_), "True or False"),
        ("evaluation", isinstance(given.evaluation, bool | np.bool_), "True or False"),
        ("cache_dir", isinstance(given.cache_dir, str | os.PathLike | None), "a path"),
        ("cache_compression", isinstance(given.cache_compression, bool | np.bool_), "True or False"),
        ("timeout", isinstance(given.timeout, int | float | None), "a number of seconds"),
    ):
        if not fits:
            raise error_like(ArgumentError, TypeError, f"{name} must be {wanted}, not {getattr(given, name)!r}.")
    if given.timeout is not None and not 0 < given.timeout <= math.inf:
        raise ArgumentError(f"timeout must be above 0 seconds, or None for no limit, not {given.timeout}.")
    if not isinstance(given.multiprocessing_context, BaseContext | None):
        one_of("multiprocessing_context", given.multiprocessing_context, "fork", "spawn", "forkserver")
    if given.static and not given.shard:
        fix = "Use patchq.ShardSampler(dataset, static=True) as the subject_sampler" if order else "Pass shard=True too"
        raise ArgumentError(f"static=True keeps the ranks' shards the same, and this queue is not sharded. {fix}.")
    if given.evaluation:
        _validate_evaluation(given, order)
    if order is not None:
        _validate_subject_sampler(given, order)


def weights_of(value: Any) -> Weights | None:
    """Return a copy of `subject_weights` as an array."""
    if value is None:
        return None
    try:
        array = np.asarray(value.detach().cpu().double() if isinstance(value, torch.Tensor) else value)
        if array.ndim == 1 and array.dtype.kind in "biufO":
            return array.astype(np.float64)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    message = f"subject_weights must be a flat list of numbers in the dataset's order, not {reprlib.repr(value)}."
    raise error_like(ArgumentError, TypeError, message)


def validate_weights(weights: Weights, catalogue: Catalogue, patches_per_epoch: int | None) -> None:
    counts = catalogue.counts
    if len(weights) != len(counts):
        raise ArgumentError(
            f"subject_weights has {len(weights)} numbers, and the dataset has {len(counts)} subjects. "
            "Give one for each subject of the whole dataset, on every rank."
        )
    if len(bad := np.flatnonzero(~np.isfinite(weights) | (weights < 0))):
        raise ArgumentError(
            f"{catalogue.name(int(bad[0]))} has {weights[bad[0]]} in subject_weights. "
            "Give each subject a finite number, 0 or more."
        )
    if not weights[counts > 0].any():
        which = "subject that has any patches" if weights.any() else "subject"
        raise ArgumentError(f"subject_weights is 0 for every {which}, so an epoch would be empty. Raise at least one.")
    if patches_per_epoch is None and counts.sum() > LONGEST_EPOCH:
        raise ArgumentError(
            f"The subjects ask for {counts.sum()} patches, and an epoch with subject_weights can have at most "
            f"{LONGEST_EPOCH}. Set patches_per_epoch."
        )


def _resampling(given: Arguments) -> str:
    """Return the names of the given arguments that change the subjects' shares."""
    return " and ".join(name for name in ("patches_per_epoch", "subject_weights") if getattr(given, name) is not None)


def _validate_evaluation(given: Arguments, order: SubjectOrder | None) -> None:
    for conflict, is_given in (
        (_resampling(given), _resampling(given)),
        (f"uneven={given.uneven!r}", given.uneven in ("pad", "drop")),
        ('on_error="skip", which serves other subjects in place of one that fails', given.on_error == "skip"),
    ):
        if is_given:
            raise ArgumentError(f"evaluation=True serves each subject's patches exactly once. Remove {conflict}.")
    if order is not None and not order.is_exact:
        raise ArgumentError(
            f"evaluation=True serves each subject's patches exactly once, and this {type(order.sampler).__name__} may "
            "repeat or drop subjects. Use shard=True, patchq.ShardSampler(dataset, pad=False) or a list of indices."
        )


def _validate_subject_sampler(given: Arguments, order: SubjectOrder) -> None:
    if names := _resampling(given):
        raise ArgumentError(
            f"A subject_sampler decides the epoch, so it cannot go with {names}. To split the epoch over the ranks, "
            "pass shard=True in place of the subject_sampler."
        )
    if given.shuffle_subjects:
        raise ArgumentError("shuffle_subjects cannot be True with a subject_sampler, which decides the order.")
    if given.shard:
        raise ArgumentError("shard and subject_sampler would each split the subjects. Pass only one of them.")
    if given.uneven in ("pad", "drop") and not order.splits:
        raise ArgumentError(
            f"uneven={given.uneven!r} needs every rank's share, which only a DistributedSampler or a ShardSampler "
            f"tells, not a {type(order.sampler).__name__}. Use one of those, or shard=True."
        )


def buffer_length(value: Any) -> int:
    """Return `max_length` as an int. TorchIO also accepts floats such as 1e3 and infinity."""
    if isinstance(value, float) and (value.is_integer() or value == math.inf):
        value = int(min(value, sys.maxsize))
    return whole_number("max_length", value, 1)


def _is_iterable(value: Any) -> bool:
    """Tell whether a value is iterable without calling `iter`, which would make a random sampler draw."""
    return hasattr(value, "__iter__") or hasattr(value, "__getitem__")
