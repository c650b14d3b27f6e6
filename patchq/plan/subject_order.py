"""Draw the subject indices of each epoch and each rank from a user's subject sampler."""

from __future__ import annotations

import copy
from collections.abc import Sized
from typing import Any

import numpy as np
import torch
from torch.utils import data
from torch.utils.data import DistributedSampler

from patchq.core.errors import ArgumentError, error_like
from patchq.core.isolation.generators import generators_in, noting_draws
from patchq.core.isolation.scope import isolated, on_the_cpu
from patchq.core.isolation.snapshot import Snapshot
from patchq.plan.first_state import DATA, FirstState
from patchq.plan.seeds import Use
from patchq.plan.shards import ShardSampler, owned_by, share_of
from patchq.plan.shuffle import Ints, key_of
from patchq.plan.world import World

_CONSTANT = (range, list, tuple, np.ndarray, torch.Tensor, data.SequentialSampler)
_RANDOM = tuple(kind.__iter__ for kind in (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler))

_length_ranges: dict[object, tuple[int, int]] = {}


class SubjectOrder:
    """Draws a subject sampler once an epoch."""

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler
        kind = type(sampler)
        self.splits = getattr(kind, "set_epoch", None) is DistributedSampler.set_epoch and (
            kind.__iter__ in (DistributedSampler.__iter__, ShardSampler.__iter__)
        )
        """Whether every rank's share of every epoch can be worked out here."""
        self.constant = kind in _CONSTANT
        self.predictable = self.splits or self.constant
        self.drawn: dict[int, Ints] = {}
        """The latest draws of a sampler that is not predictable, by epoch."""
        self.drawn_for: tuple[int, int] | None = None
        """The seed and the rank that the draws in `drawn` belong to."""
        self.history: tuple[range, ...] = ()
        """The epochs of all draws so far, in order. It is kept only if the sampler's draws depend on earlier ones."""
        self.generator_paths: frozenset[str] = frozenset()
        self._first: FirstState | None = None
        self._as_drawn: tuple[int, Snapshot] | None = None
        """The epoch of the latest draw, and the sampler just after it."""

    def __len__(self) -> int:
        if not isinstance(self.sampler, Sized):
            raise ArgumentError(
                f"The subject sampler, a {type(self.sampler).__name__}, must have a __len__ method. "
                "Add one, or pass a list of indices."
            )
        return len(self.sampler)

    @property
    def is_stock_random(self) -> bool:
        """Whether the sampler is one of torch's random samplers. They do not split, so each rank needs its own draw."""
        return getattr(type(self.sampler), "__iter__", None) in _RANDOM

    @property
    def is_distributed(self) -> bool:
        return isinstance(self.sampler, DistributedSampler)

    @property
    def is_exact(self) -> bool:
        """Whether the sampler is known never to pad, drop or draw subjects at random."""
        sampler = self.sampler
        return self.constant or (self.splits and not (getattr(sampler, "pad", True) or sampler.drop_last))

    def contents(self) -> Any:
        """Return a copy of what decides a predictable sampler's indices, since that may change in place."""
        if isinstance(self.sampler, np.ndarray | torch.Tensor):
            return self.sampler.tolist()
        if self.splits:
            return self.describe(), len(self.sampler)
        if type(self.sampler) is list:
            return self.sampler.copy()
        return len(self) if self.constant else None

    def forget_if_changed(self, epoch: int) -> bool:
        """Drop the draw of an epoch that has not begun, if the sampler has changed since. Tell whether it has."""
        if self._as_drawn is None or self._as_drawn[0] != epoch or not self._as_drawn[1].has_changed():
            return False
        self.drawn.pop(epoch, None)
        self._as_drawn = None
        return True

    def world(self) -> World:
        if self.is_distributed:
            return World(self.sampler.rank, self.sampler.num_replicas)
        return World.detect()

    def tell_epoch(self, epoch: int) -> None:
        """Tell the sampler which epoch is about to be drawn. The subclass that a queue uses does this."""

    def draw(self, epoch: int, seed: int, rank: int, size: int) -> Ints:
        """Return this rank's indices for `epoch`, checked against a dataset of `size`."""
        len(self)  # This refuses a sampler that has no length.
        if isinstance(self.sampler, ShardSampler) and self.splits:
            indices = share_of(self.sampler, self.sampler.rank, epoch)
        elif self.predictable:
            indices = _integers(self._at(epoch) if self.splits else self.sampler)
        else:
            if self.drawn_for not in (None, (seed, rank)):
                self.drawn = {}
            self.drawn_for = seed, rank
            if epoch not in self.drawn:
                self.draw_anew(epoch, seed, rank)
            indices = self.drawn[epoch]
        if len(outside := indices[(indices < -size) | (indices >= size)]):
            raise error_like(
                ArgumentError,
                IndexError,
                f"The subject sampler gave index {outside[0]}, out of range for a dataset of {size} subjects. "
                "Build the sampler on the subjects dataset, not on the queue.",
            )
        return indices % size

    def draw_anew(self, epoch: int, seed: int, rank: int) -> None:
        """Draw an epoch from a sampler that is not predictable, and keep the draw in `drawn`."""
        self.tell_epoch(epoch)
        before, first = Snapshot([self.sampler], opaque=DATA), None if self.history else FirstState(self.sampler)
        with noting_draws("sampler", self.sampler, DATA) as used:
            self.drawn = {**dict(list(self.drawn.items())[-1:]), epoch: self._seeded_draw(epoch, seed, rank)}
        self.generator_paths |= frozenset(used)
        keeps_state = before.has_changed()
        self._as_drawn = epoch, Snapshot([self.sampler], opaque=DATA) if keeps_state else before
        if self.history and self.history[-1].stop == epoch:
            self.history = (*self.history[:-1], range(self.history[-1].start, epoch + 1))
        elif self.history or keeps_state or self.generator_paths:
            self.history += (range(epoch, epoch + 1),)
            self._first = self._first if first is None else first.changed_in(self.sampler)

    def was_drawn_twice(self, epoch: int) -> bool:
        """Tell whether an epoch may now have another order than when it was first drawn."""
        return sum(epoch in run for run in self.history) > 1

    def rewind(self) -> None:
        """Undo the draws' changes to the sampler, as far as they are to its generators and its own attributes."""
        if self._first is not None:
            self._first.restore(self.sampler)
            self.history = ()

    def forget_draws(self) -> None:
        self.drawn, self._as_drawn = {}, None

    def used_generators(self) -> dict[str, Any]:
        """Return the sampler's own random generators that it has drawn from, by their attribute paths."""
        found = generators_in("sampler", self.sampler, DATA)
        return {path: generator for path, generator in found.items() if path in self.generator_paths}

    def draw_once_each(self, size: int) -> Ints:
        """Return this rank's indices for an evaluation, which are the same in every epoch."""
        indices = self.draw(0, 0, 0, size)
        distinct, times = np.unique(indices, return_counts=True)
        if len(distinct) < len(indices):
            raise ArgumentError(
                f"evaluation=True serves each subject once, and the subject sampler gives index "
                f"{distinct[times.argmax()]} more than once. Remove the repeats."
            )
        return distinct if self.splits else indices

    def on_rank(self, rank: int) -> SubjectOrder:
        """Return this order as another rank sees it."""
        sampler = copy.copy(self.sampler)
        setattr(sampler, "_rank" if isinstance(sampler, ShardSampler) else "rank", rank)
        return SubjectOrder(sampler)

    def shares(self, epoch: int) -> list[Ints]:
        """Return every rank's indices for `epoch`."""
        ranks = self.sampler.num_replicas
        if isinstance(self.sampler, ShardSampler):
            return [share_of(self.sampler, rank, epoch) for rank in range(ranks)]
        whole = self._at(epoch)
        whole.rank, whole.num_replicas, whole.num_samples = 0, 1, whole.total_size
        dealt = _integers(whole)
        return [dealt[rank::ranks] for rank in range(ranks)]

    def length_range(self, counts: Ints) -> tuple[int, int]:
        """Return the fewest and the most patches that any rank can get in any epoch.

        The result is the same on every rank, so it is remembered for a simulation that asks on each.
        """
        key = repr(self.describe()), len(self.sampler.dataset), self.sampler.num_replicas, counts.tobytes()
        if key not in _length_ranges:
            _length_ranges.clear()
            _length_ranges[key] = self._length_range(counts)
        return _length_ranges[key]

    def _length_range(self, counts: Ints) -> tuple[int, int]:
        sampler, shares = self.sampler, self.shares(0)
        if not sampler.shuffle:
            sums = [int(counts[share].sum()) for share in shares]
            return min(sums), max(sums)
        static = isinstance(sampler, ShardSampler) and sampler.static
        everyone = np.sort(counts[: len(sampler.dataset)])
        fewest, most = [], []
        for rank, share in enumerate(shares):
            pool = np.sort(counts[owned_by(sampler, rank)]) if static else everyone
            distinct = len(np.unique(share))
            repeats = len(share) - distinct
            fewest.append(int(pool[:distinct].sum() + repeats * pool[0]))
            most.append(int(pool[len(pool) - distinct :].sum() + repeats * pool[-1]))
        return min(fewest), max(most)

    def describe(self) -> dict[str, Any]:
        """Return the settings that a saved state must match.

        A list's indices are not among them, as ranks may differ.
        """
        if not self.splits:
            return {"subject_sampler": type(self.sampler).__name__}
        names = ["shuffle", "seed", "drop_last"]
        kind = "ShardSampler" if isinstance(self.sampler, ShardSampler) else "DistributedSampler"
        if kind == "ShardSampler":
            names += ["layout", "pad", "static"]
        values = {f"subject_sampler.{name}": getattr(self.sampler, name) for name in names}
        plain = {name: value.item() if hasattr(value, "item") else value for name, value in values.items()}
        return {"subject_sampler": kind, **plain}

    def _seeded_draw(self, epoch: int, seed: int, rank: int) -> Ints:
        # Ranks that share a seed may count on sharing the draw of a sampler of unknown class, to split it.
        sampler, key = self.sampler, [int(Use.SUBJECTS), epoch]
        with isolated(np.random.SeedSequence(seed, spawn_key=[*key, rank] if rank and self.is_stock_random else key)):
            if rank and self.is_stock_random and sampler.generator is not None:  # Every rank may have seeded it alike.
                shared = int(torch.randint(1 << 62, (), generator=sampler.generator, device=sampler.generator.device))
                sampler = copy.copy(sampler)
                sampler.generator = torch.Generator(self.sampler.generator.device).manual_seed(key_of(shared, rank))
            return _integers(sampler)

    def _at(self, epoch: int) -> Any:
        sampler = copy.copy(self.sampler)
        sampler.epoch = epoch
        return sampler


def _integers(sampler: Any) -> Ints:
    with on_the_cpu():
        indices = list(sampler)
    try:
        return np.array([index.__index__() for index in indices], dtype=np.int64)
    except OverflowError:
        message = f"The subject sampler gave index {max(indices, key=abs)}, out of range for any dataset."
        raise error_like(ArgumentError, IndexError, message) from None
    except (AttributeError, TypeError):
        bad = next((index for index in indices if not isinstance(index, int | np.integer)), None)
        raise ArgumentError(f"The subject sampler must give integer indices, but gave {bad!r}.") from None
