"""`shard=True`: lay the subjects' patches end to end, and cut that line into equal parts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from patchq.plan.schedule import Visit
from patchq.plan.shards import even_part
from patchq.plan.shuffle import Ints
from patchq.plan.world import World

_LINE = 0  # Visits that belong to one rank put its number plus one here.


def cut_epoch(order: Ints, counts: Ints, world: World, seed: int, epoch: int) -> list[Visit]:
    """This rank's part of the subjects in `order`. A visit is keyed on where it starts on the line."""
    lengths = counts[order]
    visits = [
        Visit(int(order[item]), part, int(lengths[item]), seed, (epoch, _LINE, place))
        for item, part, place in _pieces(lengths, world)
    ]
    if not visits:
        last = int(order[np.flatnonzero(lengths)[-1]])
        visits = [Visit(last, (), int(counts[last]), seed, (epoch, 1 + world.rank, 0))]
    return _padded(visits, int(lengths.sum()), world)


def cut_again(left: Sequence[Visit], world: World) -> list[Visit]:
    """This rank's part of what other ranks have `left`. Keys are kept, so the patches stay the same."""
    real = [visit._replace(numbers=[n for n in visit.numbers if n < visit.quota]) for visit in left]
    real = [visit for visit in real if visit.numbers]
    if not real:
        return []
    lengths = np.array([len(visit.numbers) for visit in real])
    visits = [
        real[item]._replace(numbers=real[item].numbers[part.start : part.stop])
        for item, part, _ in _pieces(lengths, world)
    ]
    return _padded(visits or [real[-1]._replace(numbers=())], int(lengths.sum()), world)


def _pieces(lengths: Ints, world: World) -> Iterator[tuple[int, range, int]]:
    """Each item in this rank's part: its index, its patches in the part, and their place on the line."""
    ends = np.cumsum(lengths)
    part = even_part(int(ends[-1]), world)
    if not part:
        return
    first, last = np.searchsorted(ends, [part.start, part.stop - 1], side="right").tolist()
    for item in range(first, last + 1):
        origin = int(ends[item] - lengths[item])
        start, stop = max(origin, part.start), min(int(ends[item]), part.stop)
        if start < stop:
            yield item, range(start - origin, stop - origin), start


def _padded(visits: list[Visit], total: int, world: World) -> list[Visit]:
    """A short rank cuts one more patch from a volume that it opens anyway."""
    if len(even_part(total, world)) * world.size < total:
        last = visits[-1]
        visits[-1] = last._replace(numbers=[*last.numbers, last.quota])
    return visits
