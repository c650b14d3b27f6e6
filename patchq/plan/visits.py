"""A rank's visits in order. The visits of a long epoch are not listed, but worked out when they are needed."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from patchq.plan.patch_sequence import PatchSequence
from patchq.plan.shards import even_part
from patchq.plan.world import World

_MOST_LISTED = 10_000


class Visit(NamedTuple):
    """One subject's turn on one rank in one epoch. Each patch depends on the seed, the key and the patch's number."""

    subject: int
    """The subject's index in the dataset."""
    numbers: Sequence[int]
    """The numbers of the patches to cut, in rising order. Numbers from `quota` up are padding."""
    quota: int
    """The subject's `num_samples`, or else `samples_per_volume`."""
    seed: int
    key: tuple[int, ...]
    """The key that makes this visit's draws differ from those of all other visits, in any epoch and on any rank."""
    epoch: int = 0


class EpochKeys(NamedTuple):
    """Gives each visit of one epoch its seed and its key."""

    seed: int
    epoch: int
    evaluation: bool

    def visit(self, subject: int, numbers: range, quota: int, rank: int | None, position: int) -> Visit:
        """Make a visit.

        `position` is its turn on `rank`, or its place in the whole job's sequence if `rank` is None.
        """
        key = (subject,) if self.evaluation else (self.epoch, 0 if rank is None else 1 + rank, position)
        return Visit(subject, numbers, quota, self.seed, key, self.epoch)


class SharedSubject(NamedTuple):
    """A subject of which a sequence has only some patches, since other ranks have the rest."""

    subject: int
    first_number: int
    quota: int


@dataclass(frozen=True)
class LazyVisits:
    """The visits in a range of places of a patch sequence. They are worked out when they are needed."""

    sequence: PatchSequence
    places: range
    keys: EpochKeys
    rank: int | None
    """The rank that has this sequence to itself, or None for the whole job's sequence."""
    origin: int
    """The place where the rank's part began before it was cut, so that a cut does not change the visits' keys."""
    shared: tuple[SharedSubject, ...] = ()

    def __iter__(self) -> Iterator[Visit]:
        first_turn = self.sequence.part_at(self.origin).turn if self.places else 0
        shared = {subject: (first, quota) for subject, first, quota in self.shared}
        for subject, numbers, place, turn in self.sequence.parts(self.places):
            position = max(self.origin, place - numbers.start) if self.rank is None else turn - first_turn
            first, quota = shared.get(subject) or (0, int(self.sequence.counts[subject]))
            numbers = range(first + numbers.start, first + numbers.stop)
            yield self.keys.visit(subject, numbers, quota, self.rank, position)

    def __len__(self) -> int:
        part_at, places = self.sequence.part_at, self.places
        return part_at(places[-1]).turn + 1 - part_at(places[0]).turn if places else 0

    def start_of_visit(self, offset: int) -> int:
        """Return the offset at which the visit with the patch at `offset` begins."""
        return max(0, offset - self.sequence.part_at(self.places[offset]).numbers.start)


@dataclass(frozen=True)
class Visits:
    """Visits laid end to end. A patch's *place* is the number of patches before it."""

    pieces: tuple[Visit | LazyVisits, ...]

    @classmethod
    def of(cls, pieces: Iterable[Visit | LazyVisits]) -> Visits:
        """Join these pieces. A few lazy visits are listed, since a list is faster to go through and to send."""
        lists = (one if isinstance(one, LazyVisits) and len(one) <= _MOST_LISTED else [one] for one in pieces)
        return cls(tuple(itertools.chain.from_iterable(lists)))

    def __iter__(self) -> Iterator[Visit]:
        return itertools.chain.from_iterable(one if isinstance(one, LazyVisits) else [one] for one in self.pieces)

    def __len__(self) -> int:
        return sum(len(one) if isinstance(one, LazyVisits) else 1 for one in self.pieces)

    @functools.cached_property
    def patches(self) -> int:
        return sum(map(_patches_in, self.pieces))

    @property
    def longest(self) -> int:
        """An upper bound on the number of patches in one visit."""
        lengths = (
            int(one.sequence.counts.max()) if isinstance(one, LazyVisits) else len(one.numbers) for one in self.pieces
        )
        return max(lengths, default=0)

    def subjects(self) -> list[int]:
        """Return the subjects that give any patch, in rising order."""
        found = {one.subject for one in self.pieces if isinstance(one, Visit) and one.numbers}
        lazy = (one.sequence.subjects_at(one.places) for one in self.pieces if isinstance(one, LazyVisits))
        return sorted(found.union(*lazy))

    def has_same_order(self, other: Visits) -> bool:
        """Tell whether both have the same patches of the same subjects in the same order, whatever their seeds."""

        def order(piece: Visit | LazyVisits | None) -> object:
            return (piece.sequence, piece.places) if isinstance(piece, LazyVisits) else piece and piece[:2]

        ways = ((self.pieces, other.pieces), (self, other))  # The first way is enough for equal lazy pieces.
        return any(all(order(a) == order(b) for a, b in itertools.zip_longest(*both)) for both in ways)

    def cut(self, start: int, stop: int) -> Visits:
        """Return the patches at the places from `start` to before `stop`. Their visits keep their keys."""
        kept: list[Visit | LazyVisits] = []
        for piece, first in self._with_places():
            part = slice(max(0, start - first), max(0, stop - first))
            if isinstance(piece, LazyVisits):
                kept.append(replace(piece, places=piece.places[part]))
            elif numbers := piece.numbers[part]:
                kept.append(piece._replace(numbers=numbers))
        return Visits.of(kept)

    def shifted(self, patches: int) -> Visits:
        """Move this many patches from the start to the end."""
        if not (start := patches % (self.patches or 1)):
            return self
        return Visits((*self.cut(start, self.patches).pieces, *self.cut(0, start).pieces))

    def reseeded(self, seed: int) -> Visits:
        """Return the same visits with other random draws."""
        return Visits(
            tuple(
                replace(one, keys=one.keys._replace(seed=seed))
                if isinstance(one, LazyVisits)
                else one._replace(seed=seed)
                for one in self.pieces
            )
        )

    def start_of_visit(self, place: int) -> int:
        """Return the place at which the visit with the patch at `place` begins."""
        piece, first = next((one, first) for one, first in self._with_places() if place < first + _patches_in(one))
        return first + (piece.start_of_visit(place - first) if isinstance(piece, LazyVisits) else 0)

    def padded(self, total: int, world: World) -> Visits:
        """If this rank's part of `total` patches is one short, add a patch from a volume that it opens anyway."""
        if len(even_part(total, world)) * world.size >= total:
            return self
        *others, last = self.pieces
        if isinstance(last, LazyVisits):
            start = last.start_of_visit(len(last.places) - 1)
            others.append(replace(last, places=last.places[:start]))
            (last,) = replace(last, places=last.places[start:])
        return Visits.of([*others, last._replace(numbers=[*last.numbers, last.quota])])

    def _with_places(self) -> Iterator[tuple[Visit | LazyVisits, int]]:
        return zip(self.pieces, itertools.accumulate(map(_patches_in, self.pieces), initial=0), strict=False)


def cut_again(left: Sequence[Visits], world: World, *, pad: bool) -> Visits:
    """Return this rank's part of what the ranks of another world have `left`, without their padding."""
    real = Visits.of(_without_padding(piece) for visits in left for piece in visits.pieces)
    part = even_part(real.patches, world)
    visits = real.cut(part.start, part.stop)
    if not (pad and real.patches):
        return visits
    if not part:
        (last,) = real.cut(real.patches - 1, real.patches)
        visits = Visits.of([last._replace(numbers=())])
    return visits.padded(real.patches, world)


def _without_padding(one: Visit | LazyVisits) -> Visit | LazyVisits:
    return one if isinstance(one, LazyVisits) else one._replace(numbers=[n for n in one.numbers if n < one.quota])


def _patches_in(piece: Visit | LazyVisits) -> int:
    return len(piece.places if isinstance(piece, LazyVisits) else piece.numbers)
