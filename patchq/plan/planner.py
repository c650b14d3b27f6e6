"""From patch counts and settings to one rank's schedule for any epoch."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from patchq.errors import ArgumentError
from patchq.plan.line import cut_again, cut_epoch
from patchq.plan.order import SubjectOrder
from patchq.plan.position import Position
from patchq.plan.schedule import Schedule, Visit
from patchq.plan.shuffle import Ints, key_of, permutation
from patchq.plan.world import World


@dataclass(frozen=True, eq=False)
class Planner:
    """Every rank has one of these and consults no other rank."""

    counts: Ints
    world: World
    order: SubjectOrder | None
    shard: bool
    shuffle_subjects: bool
    window: int
    uneven: str
    seed: int
    order_seed: int

    @property
    def predictable(self) -> bool:
        """Whether an epoch can be planned before it begins."""
        return self.order is None or self.order.predictable

    @property
    def splits(self) -> bool:
        """Whether ranks divide the subjects in a way that each of them knows."""
        return self.shard or (self.order is not None and self.order.splits)

    @property
    def ranks_need_one_epoch(self) -> bool:
        """Whether the ranks' shares fit together only while all are in one epoch."""
        may_split = self.order is not None and not (self.order.constant or self.order.draws_alone)
        return self.world.size > 1 and (self.shard or may_split)

    @property
    def shuffles(self) -> bool:
        if self.order is None:
            return self.shuffle_subjects
        return bool(self.order.sampler.shuffle) if self.order.splits else not self.order.constant

    def schedule(self, position: Position) -> Schedule:
        """The schedule that `position.delivered` counts in."""
        if self.shard:
            return self._sharded(position)
        epoch, rank = position.keyed_epoch, self.world.rank
        if self.order is not None:
            subjects = self.order.draw(epoch, self.seed, rank, len(self.counts))
        else:
            subjects = self._shuffled(key_of("subjects", self.seed, epoch, rank))
        counts = self.counts[subjects]
        if self.order is not None and self.uneven != "keep":
            subjects, counts = self._evened(subjects, counts, epoch)
        rows = zip(subjects.tolist(), counts.tolist(), self.counts[subjects].tolist(), strict=True)
        visits = [
            Visit(subject, range(count), quota, self.seed, (epoch, 1 + rank, turn))
            for turn, (subject, count, quota) in enumerate(rows)
        ]
        seed = self.seed if self.order is None else self.order_seed
        return Schedule(self.world, visits, self.window, key_of("mixing", seed, epoch, rank))

    def full_length(self, schedule: Schedule) -> int:
        """The epoch's length, which is more than the schedule's after a change of world."""
        return self._shard_length if self.shard else schedule.length

    def rank_lengths(self, epoch: int) -> list[int]:
        """Each rank's length, where a subject sampler can make them differ. Otherwise nothing."""
        if self.order is None or not self.order.splits or self.uneven != "keep":
            return []
        if self._uniform and getattr(self.order.sampler, "pad", True):
            return []
        return [int(self.counts[share].sum()) for share in self.order.shares(epoch)]

    def describe(self) -> dict[str, Any]:
        """The settings that decide the order."""
        sampler = {"subject_sampler": None} if self.order is None else self.order.describe()
        names = ("shard", "shuffle_subjects", "uneven", "order_seed")
        return {**{name: getattr(self, name) for name in names}, **sampler}

    @functools.cached_property
    def _uniform(self) -> bool:
        return bool(self.counts.min() == self.counts.max())

    @functools.cached_property
    def _shard_length(self) -> int:
        return -(-int(self.counts.sum()) // self.world.size)

    @functools.cached_property
    def _even_length(self) -> int:
        """One length for all ranks and epochs, so that "pad" never drops and "drop" never pads."""
        assert self.order is not None
        fewest, most = self.order.length_range(self.counts)
        if self.uneven == "drop" and not fewest:
            raise ArgumentError(
                'uneven="drop" would leave every epoch empty, because a rank can get no patches at all. '
                'Use uneven="pad", or shard=True in place of the subject sampler.'
            )
        return fewest if self.uneven == "drop" else most

    def _shuffled(self, key: int) -> Ints:
        return permutation(len(self.counts), key) if self.shuffle_subjects else np.arange(len(self.counts))

    def _evened(self, subjects: Ints, counts: Ints, epoch: int) -> tuple[Ints, Ints]:
        """Scale `counts` to the even length. Who gains from the rounding changes with the epoch."""
        if not counts.any():
            lender = np.argmax(self.counts[: len(self.order.sampler.dataset)])  # type: ignore[union-attr]
            subjects, counts = np.append(subjects, lender), np.append(counts, 1)
        total = int(counts.sum())
        offset = key_of("even", self.order_seed, epoch, self.world.rank) % total
        return subjects, np.diff((np.cumsum(counts) * self._even_length + offset) // total, prepend=0)

    def _sharded(self, position: Position) -> Schedule:
        epoch = position.keyed_epoch
        order = self._shuffled(key_of("subjects", self.order_seed, epoch))
        left: list[Visit] | None = None

        def part(world: World, changes: int) -> Schedule:
            visits = cut_epoch(order, self.counts, world, self.seed, epoch) if left is None else cut_again(left, world)
            key = key_of("mixing", self.order_seed, epoch, world.rank, changes)
            return Schedule(world, visits, self.window, key)

        for changes, (size, delivered) in enumerate(position.earlier):
            parts = [part(World(rank, size), changes) for rank in range(size)]
            left = [visit for schedule in parts for visit in schedule.after(delivered).visits]
        return part(self.world, len(position.earlier))


def stand_ins(failed: Visit, planned: list[int]) -> Iterator[Visit]:
    """Visits to the other `planned` subjects that can fill the places of `failed`, in the order to try."""
    for turn in permutation(len(planned), key_of("stand-in", failed.seed, *failed.key)).tolist():
        if planned[turn] != failed.subject:
            # A quota of 0 makes every patch padding, so a sampler that runs out starts again.
            yield failed._replace(subject=planned[turn], quota=0, key=(*failed.key, 1 + planned[turn]))
