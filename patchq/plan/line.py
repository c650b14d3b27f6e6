"""An epoch as a line of patches, and `shard=True` as that line cut into equal parts."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from patchq.plan.schedule import Visit
from patchq.plan.shards import even_part
from patchq.plan.shuffle import Ints
from patchq.plan.world import World


class Run(NamedTuple):
    """Patches of one subject that lie side by side on a line."""

    subject: int
    numbers: range
    place: int
    """That of the first, from the start of the epoch."""


Line = Callable[[range], Iterator[Run]]
"""Gives the runs at a range of an epoch's places."""


def end_to_end(subjects: Ints, lengths: Ints, origin: int = 0) -> Line:
    """The line of `subjects` with these numbers of patches, which begins at the place `origin`."""
    ends = np.cumsum(lengths)

    def runs(places: range) -> Iterator[Run]:
        own = range(max(0, places.start - origin), min(int(ends[-1]), places.stop - origin))
        for item, numbers, place in _pieces(ends, own):
            yield Run(int(subjects[item]), numbers, origin + place)

    return runs


def cycles(counts: Ints, order_of: Callable[[int], Ints], passed: int) -> Line:
    """The dataset over and over, each cycle in an order of its own, from the point where `passed` patches are gone."""
    total, latest = int(counts.sum()), dict[int, Line]()

    def runs(places: range) -> Iterator[Run]:
        for cycle in range((passed + places.start) // total, -(-(passed + places.stop) // total)):
            if cycle not in latest:  # Neighbouring ranks share one.
                order = order_of(cycle)
                latest.clear()
                latest[cycle] = end_to_end(order, counts[order], cycle * total - passed)
            yield from latest[cycle](places)

    return runs


def cut_again(left: Sequence[Visit], world: World, *, pad: bool) -> list[Visit]:
    """This rank's part of what other ranks have `left`. Keys are kept, so the patches stay the same."""
    real = [visit._replace(numbers=[n for n in visit.numbers if n < visit.quota]) for visit in left]
    real = [visit for visit in real if visit.numbers]
    if not real:
        return []
    ends = np.cumsum([len(visit.numbers) for visit in real])
    visits = [
        real[item]._replace(numbers=real[item].numbers[part.start : part.stop])
        for item, part, _ in _pieces(ends, even_part(int(ends[-1]), world))
    ]
    return padded(visits or [real[-1]._replace(numbers=())], int(ends[-1]), world) if pad else visits


def padded(visits: list[Visit], total: int, world: World) -> list[Visit]:
    """A rank whose part of `total` patches is short cuts one more from a volume that it opens anyway."""
    if len(even_part(total, world)) * world.size < total:
        last = visits[-1]
        visits[-1] = last._replace(numbers=[*last.numbers, last.quota])
    return visits


def _pieces(ends: Ints, places: range) -> Iterator[tuple[int, range, int]]:
    """Each item at `places`: its index, its patches there, and the place of the first."""
    if not places:
        return
    first, last = np.searchsorted(ends, [places.start, places.stop - 1], side="right").tolist()
    for item in range(first, last + 1):
        origin = int(ends[item - 1]) if item else 0
        start, stop = max(origin, places.start), min(int(ends[item]), places.stop)
        if start < stop:
            yield item, range(start - origin, stop - origin), start
