"""Work out one rank's schedule for any epoch, from the patch counts and the settings."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xxhash

from patchq.core.errors import ArgumentError
from patchq.plan.dealing import dealt_counts, dealt_weights
from patchq.plan.patch_sequence import Cycles, PatchSequence
from patchq.plan.position import Position
from patchq.plan.schedule import Schedule
from patchq.plan.shards import even_part
from patchq.plan.shuffle import Ints, key_of, permutation
from patchq.plan.subject_order import SubjectOrder
from patchq.plan.visits import EpochKeys, LazyVisits, Visit, Visits, cut_again
from patchq.plan.weights import Weights, weighted
from patchq.plan.world import World


@dataclass(frozen=True, eq=False)
class Planner:
    """Plans one rank's epochs. Every rank has its own planner, and needs nothing from the others."""

    counts: Ints
    world: World
    order: SubjectOrder | None
    shard: bool
    shuffle_subjects: bool
    window: int
    uneven: str
    seed: int
    order_seed: int
    patches_per_epoch: int | None
    weights: Weights | None
    evaluation: bool
    static: bool = False

    @functools.cached_property
    def length(self) -> int:
        """The number of patches in an epoch without a subject sampler. With `shard`, it is for the whole job."""
        return self.patches_per_epoch or int(self.counts.sum())

    @property
    def is_resampled(self) -> bool:
        """Whether an epoch may differ from serving each subject's count exactly once."""
        return self.patches_per_epoch is not None or self.weights is not None

    @property
    def listed_weights(self) -> list[float] | None:
        return None if self.weights is None else list(self.weights.tolist())

    @property
    def eligible(self) -> Ints:
        """The subjects that an epoch may visit."""
        return np.flatnonzero((self.counts > 0) & (self.weights is None or self.weights > 0))

    @property
    def own_subjects(self) -> Ints:
        """The subjects that this rank may visit in a whole epoch."""
        if not self.static:
            return self.eligible
        if self.weights is not None:
            return np.flatnonzero(self._own_weights(self.world))
        return np.flatnonzero(dealt_counts(self.counts, self._dealing_order, self.world).counts)

    @property
    def predictable(self) -> bool:
        """Whether an epoch can be planned before it begins."""
        return self.order is None or self.order.predictable

    @property
    def splits(self) -> bool:
        """Whether the ranks divide the subjects in a way that every rank can work out."""
        return self.shard or (self.order is not None and self.order.splits)

    @property
    def shares_subjects(self) -> bool:
        """Whether each rank takes its part of one list of subjects."""
        return self.splits or (self.order is not None and self.order.is_distributed)

    @property
    def ranks_need_one_epoch(self) -> bool:
        """Whether the ranks' shares cover the dataset only if all ranks are in the same epoch."""
        may_split = self.order is not None and not (self.order.constant or self.order.is_stock_random)
        changes = self.shuffles or self.is_resampled or not self.splits
        return self.world.size > 1 and (self.shard or may_split) and changes and not self.evaluation

    @property
    def shuffles(self) -> bool:
        """Whether each epoch is known to have a new random order."""
        if self.order is None:
            return self.shuffle_subjects
        return bool(self.order.sampler.shuffle) if self.order.splits else self.order.is_stock_random

    def fitted(self, position: Position) -> Position:
        """Return a position in this planner's world, without the parts that its epochs do not use."""
        if self.evaluation:
            position = replace(position, shift=0, redraw=0, redraw_until=0)
        elif position.shift and self.shuffles:
            position = replace(position, shift=0)
        return position.on(self.world.size)

    def redrawn(self, schedule: Schedule, position: Position) -> Schedule:
        """Give a schedule other random draws, if the position has a `redraw` or has its patches in other places."""
        if not (position.redraw or position.shift):
            return schedule
        seed = key_of("redraw", self.seed, position.redraw, position.shift)
        return replace(schedule, visits=schedule.visits.reseeded(seed))

    @functools.cached_property
    def places(self) -> int:
        """A digest of what decides the place of each patch in an epoch."""
        arrays = (b"" if array is None else array.tobytes() for array in (self.counts, self.weights))
        return key_of(repr((self.world, self.window, self.describe())), *map(xxhash.xxh3_64_intdigest, arrays))

    def schedule(self, position: Position) -> Schedule:
        """Return the schedule of a position's epoch. `position.delivered` counts the patches of this schedule."""
        position = self.fitted(position)
        if self.shard:
            return self._sharded(position)
        epoch, rank = position.keyed_epoch, self.world.rank
        keys = EpochKeys(self.seed, epoch, self.evaluation)
        if self.is_resampled:
            visits = Visits.of([LazyVisits(self._sequence(epoch, self.seed, rank), range(self.length), keys, rank, 0)])
        else:
            turns = enumerate(self._own_turns(epoch))
            visits = Visits(tuple(keys.visit(i, numbers, int(self.counts[i]), rank, n) for n, (i, numbers) in turns))
        seed = self.seed if self.order is None else self.order_seed
        return Schedule(self.world, visits.shifted(position.shift), self.window, key_of("mixing", seed, epoch, rank))

    def full_length(self, schedule: Schedule) -> int:
        """Return the length of the whole epoch. After a change of world size, the schedule holds only the rest."""
        if not self.shard:
            return schedule.length
        return len(even_part(self.length, self.world)) if self.evaluation else -(-self.length // self.world.size)

    def has_same_shares(self, other: Planner) -> bool:
        """Tell whether two planners have the same epoch length and the same subject weights."""
        return self.length == other.length and self.listed_weights == other.listed_weights

    def rank_lengths(self, epoch: int) -> list[int]:
        """Return each rank's length if a subject sampler can make them differ. Otherwise return an empty list."""
        if self.order is None or not self.order.splits or self.uneven != "keep":
            return []
        if self._uniform and getattr(self.order.sampler, "pad", True):
            return []
        return [int(self.counts[share].sum()) for share in self.order.shares(0 if self.evaluation else epoch)]

    def describe(self) -> dict[str, Any]:
        """Return the settings that decide the order."""
        sampler = {"subject_sampler": None} if self.order is None else self.order.describe()
        names = ("shard", "shuffle_subjects", "uneven", "order_seed")
        # Left out where they are not used, so that such a state opens in any release.
        optional = {
            "patches_per_epoch": self.patches_per_epoch,
            "subject_weights": self.weights is not None,
            "evaluation": self.evaluation,
            "static": self.static,
        }
        used = {name: value for name, value in optional.items() if value}
        return {**{name: getattr(self, name) for name in names}, **sampler, **used}

    @functools.cached_property
    def _uniform(self) -> bool:
        return bool(self.counts.min() == self.counts.max())

    @functools.cached_property
    def _even_length(self) -> int:
        """The one length for all ranks and epochs under `uneven`. With it, "pad" never drops and "drop" never pads."""
        assert self.order is not None
        fewest, most = self.order.length_range(self.counts)
        if self.uneven == "drop" and not fewest:
            raise ArgumentError(
                'uneven="drop" would leave every epoch empty, because a rank can get no patches at all. '
                'Use uneven="pad", or shard=True in place of the subject sampler.'
            )
        return fewest if self.uneven == "drop" else most

    def _sequence(self, epoch: int, seed: int, *rank: int) -> PatchSequence:
        """Return an epoch's patch sequence: for the whole job, or for one `rank` if that is given."""
        if self.weights is not None:
            key = key_of("weights", seed, *rank)
            return weighted(self.counts, self.weights, self.length, epoch, key, shuffle=self.shuffle_subjects)
        return Cycles(self.counts, epoch * self.length, seed if self.shuffle_subjects else None, *rank)

    def _own_turns(self, epoch: int) -> Iterable[tuple[int, range]]:
        """Return each subject with its patch numbers, for a rank that has its own order of subjects."""
        rank = self.world.rank
        if self.order is None:
            key = key_of("subjects", self.seed, epoch, rank)
            subjects = permutation(len(self.counts), key) if self.shuffle_subjects else np.arange(len(self.counts))
        elif self.evaluation:
            subjects = self.order.draw_once_each(len(self.counts))
        else:
            subjects = self.order.draw(epoch, self.seed, rank, len(self.counts))
        counts = self.counts[subjects]
        if self.order is not None and self.uneven != "keep":
            subjects, counts = self._evened(subjects, counts, epoch)
        return zip(subjects.tolist(), map(range, counts.tolist()), strict=True)

    def _evened(self, subjects: Ints, counts: Ints, epoch: int) -> tuple[Ints, Ints]:
        """Scale `counts` to the even length. The rounding favours other subjects in each epoch."""
        if not counts.any():
            lender = np.argmax(self.counts[: len(self.order.sampler.dataset)])  # type: ignore[union-attr]
            subjects, counts = np.append(subjects, lender), np.append(counts, 1)
        total = int(counts.sum())
        offset = key_of("even", self.order_seed, epoch, self.world.rank) % total
        return subjects, np.diff((np.cumsum(counts) * self._even_length + offset) // total, prepend=0)

    def _sharded(self, position: Position) -> Schedule:
        epoch = position.keyed_epoch
        is_dealt = self.static and not self.evaluation  # An evaluation has the same parts in all epochs anyway.
        cut = self._dealt if is_dealt else functools.partial(self._cut, self._sequence(epoch, self.order_seed))
        left: list[Visits] | None = None

        def part(world: World, changes: int) -> Schedule:
            if left is None:
                visits = cut(epoch, world).shifted(position.shift)
            else:
                visits = cut_again(left, world, pad=not self.evaluation)
            key = key_of("mixing", self.order_seed, epoch, world.rank, changes)
            return Schedule(world, visits, self.window, key)

        for changes, (size, delivered) in enumerate(position.earlier):
            parts = [part(World(rank, size), changes) for rank in range(size)]
            left = [schedule.after(delivered).visits for schedule in parts]
        return part(self.world, len(position.earlier))

    def _cut(self, sequence: PatchSequence, epoch: int, world: World) -> Visits:
        """Return one rank's part of the job's sequence. A visit's key is its first place in that sequence."""
        keys, places = EpochKeys(self.seed, epoch, self.evaluation), even_part(self.length, world)
        visits = Visits.of([LazyVisits(sequence, places, keys, None, places.start)])
        if self.evaluation:
            return visits
        if not places:
            last = sequence.part_at(self.length - 1).subject
            visits = Visits.of([keys.visit(last, range(0), int(self.counts[last]), world.rank, 0)])
        return visits.padded(self.length, world)

    @functools.cached_property
    def _dealing_order(self) -> Ints:
        size = len(self.counts)
        return permutation(size, key_of("dealing", self.order_seed)) if self.shuffle_subjects else np.arange(size)

    def _own_weights(self, world: World) -> Weights:
        assert self.weights is not None
        return dealt_weights(self.weights * (self.counts > 0), self._dealing_order, world)

    def _dealt(self, epoch: int, world: World) -> Visits:
        """Return one rank's visits to the subjects that it keeps. With a fixed length or weights, none is padding."""
        keys, rank, length = EpochKeys(self.seed, epoch, evaluation=False), world.rank, -(-self.length // world.size)
        if self.weights is not None:
            key, weights = key_of("weights", self.order_seed, rank), self._own_weights(world)
            sequence = weighted(self.counts, weights, length, epoch, key, shuffle=self.shuffle_subjects)
            return Visits.of([LazyVisits(sequence, range(length), keys, rank, 0)])
        counts, shared = dealt_counts(self.counts, self._dealing_order, world)
        length = length if self.is_resampled else int(counts.sum())
        sequence = Cycles(counts, epoch * length, self.order_seed if self.shuffle_subjects else None, rank)
        visits = Visits.of([LazyVisits(sequence, range(length), keys, rank, 0, shared)])
        if self.is_resampled:
            return visits
        if not even_part(self.length, world):  # Its one patch is another rank's.
            visits = Visits.of(visit._replace(numbers=()) for visit in visits)
        return visits.padded(self.length, world)


def stand_ins(failed: Visit, planned: list[int]) -> Iterator[Visit]:
    """Yield visits to the other `planned` subjects that can replace the `failed` visit, in the order to try them."""
    for turn in permutation(len(planned), key_of("stand-in", failed.seed, *failed.key)).tolist():
        if planned[turn] != failed.subject:
            # A quota of 0 makes every patch padding, so a sampler that runs out starts again.
            yield failed._replace(subject=planned[turn], quota=0, key=(*failed.key, 1 + planned[turn]))
