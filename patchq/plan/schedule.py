"""One rank's epoch: its visits, and the order in which their patches are served."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from patchq.plan.shuffle import mixed
from patchq.plan.world import World

DELIVERED = -1


class Visit(NamedTuple):
    """A subject's turn on one rank in one epoch. Its patches depend on its seed, its key and their numbers."""

    subject: int
    """The dataset index."""
    numbers: Sequence[int]
    """The patches to cut, rising. Those from `quota` up are padding."""
    quota: int
    """The subject's `num_samples`, or else `samples_per_volume`."""
    seed: int
    key: tuple[int, ...]
    """What sets its draws apart from those of other visits, in any epoch and on any rank."""
    epoch: int = 0


@dataclass(frozen=True)
class Plan:
    """This rank's visits in one epoch, in order: what `Queue.plan` returns.

    Attributes:
        subjects: Each visit's dataset index.
        counts: The patches that each visit gives.

    Example:
        >>> import patchq
        >>> subjects, sampler = patchq.load_subjects("data_samples"), patchq.ForegroundSampler(8)
        >>> patchq.Queue(subjects, 16, 4, sampler, shuffle_subjects=False, patches_per_epoch=10).plan()
        Plan(subjects=[0, 1, 2], counts=[4, 4, 2])
    """

    subjects: list[int]
    counts: list[int]


class Remainder(NamedTuple):
    """What is left of a schedule. A patch's place is its position when the visits are laid end to end."""

    visits: list[Visit]
    arrivals: Iterator[int]
    """The place of each patch of `visits`, in the order that they are cut. `DELIVERED` stands for one to drop."""
    departures: Iterator[int]
    """The same places, in the order that they are served."""


@dataclass(frozen=True)
class Schedule:
    """Everything about one rank's epoch that is known without a voxel."""

    world: World
    visits: list[Visit]
    window: int
    """How many patches are mixed at a time. 1 keeps them in order."""
    mixing_key: int

    @functools.cached_property
    def length(self) -> int:
        return sum(len(visit.numbers) for visit in self.visits)

    def plan(self) -> Plan:
        return Plan([visit.subject for visit in self.visits], [len(visit.numbers) for visit in self.visits])

    def has_order_of(self, other: Schedule) -> bool:
        """Whether a count of delivered patches means the same patches of the same subjects in both."""

        def order(one: Schedule) -> tuple[object, ...]:
            window = min(one.window, one.length)
            return [(visit.subject, visit.numbers) for visit in one.visits], window, window > 1 and one.mixing_key

        return order(self) == order(other)

    def after(self, delivered: int, *, whole_visits: bool = False) -> Remainder:
        """Leave out the first `delivered` patches. With `whole_visits`, a visit that has any left keeps all."""
        departures = mixed(self.length, self.window, self.mixing_key)
        if not delivered:
            return Remainder([v for v in self.visits if v.numbers], iter(range(self.length)), departures)
        left = np.ones(self.length, dtype=bool)
        left[list(islice(departures, delivered))] = False
        visits, arrivals, place = [], [np.zeros(0, int)], 0
        for visit in self.visits:
            own, places = left[place : place + len(visit.numbers)], np.arange(place, place + len(visit.numbers))
            place += len(own)
            if own.any():
                cut = np.ones_like(own) if whole_visits else own
                numbers = visit.numbers if cut.all() else [visit.numbers[i] for i in np.flatnonzero(cut).tolist()]
                visits.append(visit._replace(numbers=numbers))
                arrivals.append(np.where(own, places, DELIVERED)[cut])
        return Remainder(visits, map(int, np.concatenate(arrivals)), departures)
