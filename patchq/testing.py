"""Unit-test an epoch on every rank, with no processes and no voxels."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

from patchq.config.setup import Setup
from patchq.errors import ArgumentError, whole_number
from patchq.plan.position import Position
from patchq.plan.visits import Visit, Visits
from patchq.plan.world import World, assume
from patchq.queue import Queue, engine_of
from patchq.tools.ranks import RankEpoch, rank_epoch, ranks_table

__all__ = ["assert_even_epoch", "simulate_epoch"]

_SHOWN = 10


def simulate_epoch(make_queue: Callable[[int, int], Any], world_size: int, epoch: int = 0) -> list[RankEpoch]:
    """Return each rank's `rank`, `subjects`, `counts`, `patches` and `steps` in one epoch.

    `shard=True` and a `ShardSampler` find the simulated rank by themselves.

    Args:
        make_queue: A function that takes `rank` and `world_size`, and returns that rank's queue or a loader over it.
            With a loader, each batch is one step.
        world_size: The number of ranks.
        epoch: The epoch to plan.

    Raises:
        ArgumentError: If `make_queue` returns anything else.

    Example:
        >>> import torch, torchio as tio
        >>> subjects = [tio.Subject(t1=tio.ScalarImage(tensor=torch.rand(1, 8, 8, 8))) for _ in range(5)]
        >>> def make_queue(rank, world_size):
        ...     return Queue(subjects, 16, 2, tio.UniformSampler(4), shard=True)
        >>> [rank.patches for rank in simulate_epoch(make_queue, 2)]
        [5, 5]
    """
    return [rank.summary for rank in _simulate(make_queue, world_size, epoch)]


def assert_even_epoch(make_queue: Callable[[int, int], Any], world_size: int, epoch: int = 0) -> None:
    """Assert that all ranks take the same number of steps, and that together they serve each subject exactly once.

    A subject counts as served once if `shard=True` splits it between ranks, or if `uneven` pads or trims it.
    With `patches_per_epoch` or `subject_weights`, sharded ranks must together serve what a single rank would.
    With `evaluation=True` the steps may differ, and `drop_last` must lose no patch.

    Args:
        make_queue: A function that returns a rank's queue or loader, as for `simulate_epoch`.
        world_size: The number of ranks.
        epoch: The epoch to plan.

    Raises:
        AssertionError: If the epoch is not even. The message has each fault, and a table of the ranks.
        ArgumentError: If `make_queue` returns neither a queue nor a loader over one.

    Example:
        >>> import torch, torchio as tio
        >>> subjects = [tio.Subject(t1=tio.ScalarImage(tensor=torch.rand(1, 8, 8, 8))) for _ in range(5)]
        >>> assert_even_epoch(lambda rank, size: Queue(subjects, 16, 2, tio.UniformSampler(4), shard=True), 3)
    """
    __tracebackhide__ = True
    ranks = _simulate(make_queue, world_size, epoch)
    summaries, planner = [rank.summary for rank in ranks], ranks[0].setup.planner
    faults = []
    if len({summary.steps for summary in summaries}) > 1 and not planner.evaluation:
        faults.append("The ranks take different numbers of steps.")
    missing, repeated = _against_one_rank(ranks, epoch) if planner.is_resampled else _against_counts(ranks)
    for fault, names in (("Missing", missing), ("Duplicated", repeated)):
        if names:
            more = f"; and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
            faults.append(f"{fault}: {'; '.join(names[:_SHOWN])}{more}.")
    if faults:
        heading = f"Epoch {epoch} is not even on {world_size} ranks."
        raise AssertionError("\n".join([heading, *faults, "", ranks_table(summaries)]))


class _Rank(NamedTuple):
    """One simulated rank."""

    summary: RankEpoch
    setup: Setup
    visits: Visits


def _against_counts(ranks: list[_Rank]) -> tuple[list[str], list[str]]:
    """Return the subjects that lack some of their patches, and the subjects that give a patch twice."""
    one_dataset = len({repr(rank.setup.catalogue.identity) for rank in ranks}) == 1
    wanted: dict[Hashable, tuple[str, int]] = {}
    served: dict[Hashable, Counter[int]] = defaultdict(Counter)
    for _, setup, visits in ranks:
        catalogue, is_trimmed = setup.catalogue, setup.planner.uneven == "drop" and not setup.planner.shard
        indices = range(len(catalogue.counts))
        # Ranks that were given different datasets number their subjects differently.
        keys: list[Any] = list(indices) if one_dataset else [catalogue.mark(index) for index in indices]
        if not (one_dataset and wanted):
            wanted.update({keys[i]: (catalogue.name(i), int(catalogue.counts[i])) for i in indices})
        for visit in visits:
            numbers = range(visit.quota) if is_trimmed else visit.numbers
            served[keys[visit.subject]].update(number for number in numbers if number < visit.quota)
    missing = [name for key, (name, count) in wanted.items() if len(served[key]) < count]
    return missing, [wanted[key][0] for key, numbers in served.items() if numbers.total() > len(numbers)]


def _against_one_rank(ranks: list[_Rank], epoch: int) -> tuple[list[str], list[str]]:
    """Return the subjects that give fewer patches than in a job of one rank, and the subjects that give more."""
    setup = ranks[0].setup
    if not setup.planner.shard:  # Each rank draws an epoch of its own.
        return [], []

    def tally(visits: Iterable[Visit]) -> Counter[int]:
        return Counter(visit.subject for visit in visits for number in visit.numbers if number < visit.quota)

    def names(subjects: Iterable[int]) -> list[str]:
        return [setup.catalogue.name(i) if i < len(setup.planner.counts) else f"Subject {i}" for i in sorted(subjects)]

    wanted = tally(dataclasses.replace(setup.planner, world=World(0, 1)).schedule(Position(epoch)).visits)
    served = tally(visit for rank in ranks for visit in rank.visits)
    return names(wanted - served), names(served - wanted)


def _simulate(make_queue: Callable[[int, int], Any], world_size: int, epoch: int) -> list[_Rank]:
    ranks = []
    for rank in range(whole_number("world_size", world_size, 1)):
        with assume(World(rank, world_size)):
            made = make_queue(rank, world_size)
            queue = getattr(made, "dataset", made)
            if not isinstance(queue, Queue):
                raise ArgumentError(f"make_queue must return a patchq.Queue or a loader over one, not {made!r}.")
            queue.set_epoch(epoch)
            size, drop_last = getattr(made, "batch_size", None) or 1, getattr(made, "drop_last", False)
            setup, schedule = engine_of(queue).setup(), engine_of(queue).schedule()
            visits = schedule.visits
            if queue.evaluation and drop_last:
                visits = visits.cut(0, schedule.length - schedule.length % size)
            ranks.append(_Rank(rank_epoch(rank, schedule.plan(), size, drop_last), setup, visits))
    return ranks
