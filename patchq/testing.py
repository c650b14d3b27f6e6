"""Unit-test an epoch on every rank, with no processes and no voxels."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import operator
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch.distributed as dist

from patchq.core.errors import ArgumentError, whole_number
from patchq.data.datasets.catalogue import Catalogue
from patchq.mixed import MixedLoader
from patchq.plan.position import Position
from patchq.plan.schedule import Plan
from patchq.plan.visits import Visit, Visits
from patchq.plan.world import World, assume
from patchq.queue import Queue
from patchq.serving.engine import engine_of
from patchq.serving.setup import Setup
from patchq.tools.ranks import MixedRankEpoch, RankEpoch, rank_epoch, ranks_table

__all__ = ["assert_even_epoch", "simulate_epoch"]

_SHOWN = 10


def simulate_epoch(make_queue: Callable[[int, int], Any], world_size: int, epoch: int = 0) -> list[RankEpoch]:
    """Return each rank's `rank`, `subjects`, `counts`, `patches` and `steps` in one epoch.

    While `make_queue` runs, `torch.distributed` and the variables `RANK` and `WORLD_SIZE` give the simulated rank. So
    `shard=True`, a `ShardSampler` and a `DistributedSampler` find it by themselves.

    Args:
        make_queue: A function that takes `rank` and `world_size`, and returns that rank's queue or a loader over it.
            With a loader, each batch is one step. For a `MixedLoader`, each rank also has its `sources` by their names.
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
    With `static=True`, each subject must then belong to a rank instead.
    Ranks that each draw their own subjects at random only need the same number of steps.
    For a `MixedLoader`, that is asserted of each source's own epoch in which this one begins.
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
    summaries, faults = [rank.summary for rank in ranks], []
    is_evaluation = list(ranks[0].queues) == [""] and ranks[0].queues[""].setup.planner.evaluation
    if len({summary.steps for summary in summaries}) > 1 and not is_evaluation:
        faults.append("The ranks take different numbers of steps.")
    for name in ranks[0].queues:
        faults += [f"In {name!r}: " * bool(name) + fault for fault in _faults([rank.queues[name] for rank in ranks])]
    if faults:
        heading = f"Epoch {epoch} is not even on {world_size} ranks."
        raise AssertionError("\n".join([heading, *faults, "", ranks_table(summaries)]))


class _Rank(NamedTuple):
    """One epoch of one queue on a simulated rank."""

    epoch: int
    setup: Setup
    visits: Visits


class _Simulated(NamedTuple):
    """One simulated rank. A queue that is not in a mix has the name ""."""

    summary: RankEpoch
    queues: dict[str, _Rank]


def _faults(ranks: list[_Rank]) -> list[str]:
    epoch, planner, faults = ranks[0].epoch, ranks[0].setup.planner, []
    is_drawn = planner.order is not None and planner.order.is_stock_random
    missing, repeated = _against_one_rank(ranks, epoch) if planner.is_resampled or is_drawn else _against_counts(ranks)
    if planner.splits and not all(_splits_like(rank.setup, ranks[0].setup) for rank in ranks):
        faults.append("The ranks split different subjects or orders. Give them the same subjects, seeds and weights.")
    for fault, names in (("Missing", missing), ("Duplicated", repeated)):
        if names:
            more = f"; and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
            faults.append(f"{fault}: {'; '.join(names[:_SHOWN])}{more}.")
    return faults


def _against_counts(ranks: list[_Rank]) -> tuple[list[str], list[str]]:
    """Return the subjects that lack some of their patches, and the subjects that give a patch twice."""
    wanted: dict[Hashable, tuple[Catalogue, int]] = {}
    served: dict[Hashable, Counter[int]] = defaultdict(Counter)
    one_dataset = all(_has_subjects_of(rank.setup, ranks[0].setup) for rank in ranks)
    for _, setup, visits in ranks:
        catalogue, is_trimmed = setup.catalogue, setup.planner.uneven == "drop" and not setup.planner.shard
        # Ranks that were given different datasets number their subjects differently.
        keys: Sequence[Hashable] = range(len(catalogue.counts)) if one_dataset else catalogue.marks()
        if not (one_dataset and wanted):
            wanted.update({key: (catalogue, index) for index, key in enumerate(keys)})
        for visit in visits:
            numbers = range(visit.quota) if is_trimmed else visit.numbers
            served[keys[visit.subject]].update(number for number in numbers if number < visit.quota)
    missing = [one.name(index) for key, (one, index) in wanted.items() if len(served[key]) < one.counts[index]]
    repeated = (wanted[key] for key, numbers in served.items() if numbers.total() > len(numbers))
    return missing, [one.name(index) for one, index in repeated]


def _splits_like(setup: Setup, first: Setup) -> bool:
    own, other = setup.planner, first.planner
    has_same_weights = own.weights is other.weights or np.array_equal(own.weights, other.weights)  # type: ignore[arg-type]
    return _has_subjects_of(setup, first) and own.describe() == other.describe() and has_same_weights


def _has_subjects_of(setup: Setup, first: Setup) -> bool:
    """Tell whether a rank has the first rank's subjects, in the same order."""
    own, other = setup.catalogue, first.catalogue
    if len(own.subjects) == len(other.subjects) and all(map(operator.is_, own.subjects, other.subjects)):
        return True
    return own.identity == other.identity and not (setup.arguments.shard is False and setup.planner.order is None)


def _against_one_rank(ranks: list[_Rank], epoch: int) -> tuple[list[str], list[str]]:
    """Return the subjects that give fewer patches than in a job of one rank, and the subjects that give more."""
    setup = ranks[0].setup
    if not setup.planner.shard:  # Each rank draws an epoch of its own.
        return [], []

    def tally(visits: Iterable[Visit]) -> Counter[int]:
        return Counter(visit.subject for visit in visits for number in visit.numbers if number < visit.quota)

    def names(subjects: Iterable[int]) -> list[str]:
        return [setup.catalogue.name(i) if i < len(setup.planner.counts) else f"Subject {i}" for i in sorted(subjects)]

    if setup.planner.static:  # Each rank goes through its own subjects.
        held = (rank.setup.planner.own_subjects.tolist() for rank in ranks)
        return names(set(setup.planner.eligible.tolist()).difference(*held)), []
    wanted = tally(dataclasses.replace(setup.planner, world=World(0, 1)).schedule(Position(epoch)).visits)
    served = tally(visit for rank in ranks for visit in rank.visits)
    return names(wanted - served), names(served - wanted)


def _simulate(make_queue: Callable[[int, int], Any], world_size: int, epoch: int) -> list[_Simulated]:
    ranks = []
    for rank in range(whole_number("world_size", world_size, 1)):
        with _as_in_a_job(World(rank, world_size)):
            made = make_queue(rank, world_size)
            ranks.append((_of_mix if isinstance(made, MixedLoader) else _of_queue)(made, rank, epoch))
    return ranks


def _of_queue(made: Any, rank: int, epoch: int) -> _Simulated:
    queue = getattr(made, "dataset", made)
    if not isinstance(queue, Queue):
        raise ArgumentError(f"make_queue must return a patchq.Queue or a loader over one, not {made!r}.")
    queue.set_epoch(epoch)
    size, drop_last = getattr(made, "batch_size", None) or 1, getattr(made, "drop_last", False)
    schedule, setup = engine_of(queue).schedule(), engine_of(queue).setup()
    visits = schedule.visits
    if queue.evaluation and drop_last:
        visits = visits.cut(0, schedule.length - schedule.length % size)
    return _Simulated(rank_epoch(rank, schedule.plan(), size, drop_last), {"": _Rank(epoch, setup, visits)})


def _of_mix(made: Any, rank: int, epoch: int) -> _Simulated:
    steps, sources, queues, subjects, counts, first_index = len(made), {}, {}, list[int](), list[int](), 0
    for source in made.dataset.sources:
        setup, rows = engine_of(source.queue).setup(), steps * source.size
        own_epoch, passed = divmod(whole_number("epoch", epoch) * rows, source.length)
        served = Counter(itertools.islice(_subjects_served(setup, own_epoch), passed, passed + rows))
        sources[source.name] = rank_epoch(rank, Plan(list(served), list(served.values())), source.size)
        queues[source.name] = _Rank(own_epoch, setup, setup.schedule(Position(own_epoch)).visits)
        subjects += [first_index + index for index in served]
        counts += served.values()
        first_index += len(setup.catalogue.subjects)
    return _Simulated(MixedRankEpoch(rank, subjects, counts, sum(counts), steps, sources), queues)


def _subjects_served(setup: Setup, first_epoch: int) -> Iterator[int]:
    """Yield the subject of each patch in the order of delivery, epoch after epoch."""
    for epoch in itertools.count(first_epoch):
        plan = (schedule := setup.schedule(Position(epoch))).plan()
        yield from map(np.repeat(plan.subjects, plan.counts).tolist().__getitem__, schedule.after(0).departures)


@contextlib.contextmanager
def _as_in_a_job(world: World) -> Iterator[None]:
    """Answer the questions that a script asks about its rank, as a job under torchrun would."""
    answers = {"is_initialized": True, "get_rank": world.rank, "get_world_size": world.size, "barrier": None}
    functions: dict[str, Any] = {name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()}
    variables = {"RANK": str(world.rank), "WORLD_SIZE": str(world.size)}
    with assume(world), mock.patch.multiple(dist, create=True, **functions), mock.patch.dict(os.environ, variables):
        yield
