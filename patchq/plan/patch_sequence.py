"""An epoch as one sequence of patches. Any part of it can be worked out without the rest."""

from __future__ import annotations

import abc
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from patchq.plan.shuffle import Ints, key_of, permutation


class VisitPart(NamedTuple):
    """Patches of one visit that are next to each other in a sequence."""

    subject: int
    numbers: range
    place: int
    """The place of the first patch, from the start of the epoch."""
    turn: int
    """The number of visits before this one in the sequence."""


class Section(NamedTuple):
    """Whole visits that follow each other in a sequence, and are few enough to hold in memory."""

    subjects: Ints
    bounds: Ints
    """The place where each visit begins, and last the place where the section ends."""
    first_turn: int

    @classmethod
    def of(cls, subjects: Ints, lengths: Ints, first_place: int, first_turn: int) -> Section:
        return cls(subjects, first_place + np.cumsum(np.append(0, lengths), dtype=np.int64), first_turn)

    def visits_at(self, places: range) -> range:
        """Return the indices of this section's visits that have a patch at any of these places."""
        first, last = (self.bounds.searchsorted([places.start, places.stop - 1], side="right") - 1).tolist()
        return range(max(first, 0), min(last + 1, len(self.subjects)))


class PatchSequence(abc.ABC):
    """The base class of the patch sequences. A subclass says how the section around a place is made."""

    _latest: Section | None = None  # Neighbouring ranks and neighbouring calls ask for the same one.

    def __init__(self, counts: Ints, *settings: object) -> None:
        """Keep the subjects' `counts`. Two sequences of one class are equal if their counts and `settings` are."""
        self.counts, self._settings = counts, settings

    def __eq__(self, other: object) -> bool:
        is_alike = isinstance(other, type(self)) and self._settings == other._settings
        return is_alike and np.array_equal(self.counts, other.counts)  # type: ignore[attr-defined]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_latest": None}

    def parts(self, places: range) -> Iterator[VisitPart]:
        """Yield the visits at these places. The first and the last may be cut short."""
        for section in self._sections(places):
            for index in section.visits_at(places):
                first, end = section.bounds[index : index + 2].tolist()
                start, stop = max(first, places.start), min(end, places.stop)
                yield VisitPart(
                    int(section.subjects[index]), range(start - first, stop - first), start, section.first_turn + index
                )

    def part_at(self, place: int) -> VisitPart:
        """Return the one patch at this place, as a part of its visit."""
        return next(self.parts(range(place, place + 1)))

    def subjects_at(self, places: range) -> set[int]:
        """Return the subjects that have a patch at any of these places."""
        found, most = set(), np.count_nonzero(self.counts)
        for section in self._sections(places):
            visits = section.visits_at(places)
            found.update(np.unique(section.subjects[visits.start : visits.stop]).tolist())
            if len(found) == most:
                break
        return found

    @abc.abstractmethod
    def _section_at(self, place: int) -> Section: ...

    def _sections(self, places: range) -> Iterator[Section]:
        place = places.start
        while place < places.stop:
            if (section := self._latest) is None or not section.bounds[0] <= place < section.bounds[-1]:
                section = self._latest = self._section_at(place)
            yield section
            place = int(section.bounds[-1])


class Cycles(PatchSequence):
    """The dataset again and again, starting after `passed` patches. Each cycle through the dataset is a section."""

    def __init__(self, counts: Ints, passed: int, seed: int | None, *rank: int) -> None:
        """Set up the cycles. With a `seed`, each cycle has its own order."""
        super().__init__(counts, passed, seed, rank)
        self._passed, self._seed, self._rank, self._total = passed, seed, rank, int(counts.sum())

    def _section_at(self, place: int) -> Section:
        cycle = (self._passed + place) // self._total
        order = np.arange(len(self.counts))
        if self._seed is not None:
            order = permutation(len(order), key_of("subjects", self._seed, cycle, *self._rank))
        order = order[self.counts[order] > 0]
        return Section.of(order, self.counts[order], cycle * self._total - self._passed, cycle * len(order))
