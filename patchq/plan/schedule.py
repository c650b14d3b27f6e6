"""One rank's epoch: its visits, and the order in which their patches are served."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, compress
from typing import NamedTuple

from patchq.plan.shuffle import mixed_after
from patchq.plan.visits import Visit, Visits
from patchq.plan.world import World

DELIVERED = -1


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
    """The rest of a schedule. A patch's *place* is its index when the visits are laid end to end."""

    visits: Visits
    """The remaining visits. Some may have no patches."""
    arrivals: Iterator[int]
    """The place of each patch of `visits`, in the order that they are cut. `DELIVERED` marks a patch to drop."""
    departures: Iterator[int]
    """The place of each patch, in the order that they are served."""


@dataclass(frozen=True)
class Schedule:
    """Everything about one rank's epoch that is known without reading a voxel."""

    world: World
    visits: Visits
    window: int
    """The number of patches that are shuffled at a time. With 1 they stay in order."""
    mixing_key: int

    @property
    def length(self) -> int:
        return self.visits.patches

    def plan(self) -> Plan:
        visits = [(visit.subject, len(visit.numbers)) for visit in self.visits]
        return Plan([subject for subject, _ in visits], [count for _, count in visits])

    def has_same_order(self, other: Schedule) -> bool:
        """Tell whether two schedules serve the same patches of the same subjects in the same order."""

        def mixing(one: Schedule) -> tuple[int, int, int]:
            window = min(one.window, one.length)
            return one.length, window, window > 1 and one.mixing_key

        return mixing(self) == mixing(other) and self.visits.has_same_order(other.visits)

    def after(self, delivered: int, *, whole_visits: bool = False) -> Remainder:
        """Return the rest after `delivered` patches. With `whole_visits`, an unfinished visit keeps all its patches."""
        buffered, departures = mixed_after(self.length, self.window, self.mixing_key, delivered)
        if not delivered:
            return Remainder(self.visits, iter(range(self.length)), departures)
        if not buffered:
            return Remainder(Visits(()), iter(()), departures)
        # Only the visits from the oldest patch in the buffer to the newest may have been delivered in part.
        place, arrived = self.visits.start_of_visit(min(buffered)), delivered + len(buffered)
        waiting = set(buffered)
        begun: list[Visit] = []
        arrivals: list[int] = []
        for visit in self.visits.cut(place, self.length):
            if place >= arrived:
                break
            places = range(place, place := place + len(visit.numbers))
            own = [one if one >= arrived or one in waiting else DELIVERED for one in places]
            if any(is_left := [one != DELIVERED for one in own]):
                is_whole = whole_visits or all(is_left)
                begun.append(visit if is_whole else visit._replace(numbers=list(compress(visit.numbers, is_left))))
                arrivals += own if is_whole else compress(own, is_left)
        visits = Visits((*begun, *self.visits.cut(place, self.length).pieces))
        return Remainder(visits, chain(arrivals, range(place, self.length)), departures)
