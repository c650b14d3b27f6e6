"""Unit-test an epoch on every rank, with no processes and no voxels."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from typing import Any

from patchq.errors import ArgumentError, whole_number
from patchq.plan.world import World, assume
from patchq.queue import Queue, engine_of
from patchq.tools.ranks import RankEpoch, rank_epoch, ranks_table

__all__ = ["assert_even_epoch", "simulate_epoch"]

_SHOWN = 10


def simulate_epoch(make_queue: Callable[[int, int], Any], world_size: int, epoch: int = 0) -> list[RankEpoch]:
    """Return each rank's `rank`, `subjects`, `counts`, `patches` and `steps` in one epoch.

    `shard=True` and a `ShardSampler` find the simulated rank by themselves.

    Args:
        make_queue: Called with `rank` and `world_size`, it returns that rank's queue, or a loader over it, whose
            batches then count as the steps.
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
    return [summary for summary, _ in _simulate(make_queue, world_size, epoch)]


def assert_even_epoch(make_queue: Callable[[int, int], Any], world_size: int, epoch: int = 0) -> None:
    """Assert that all ranks take as many steps, and that between them they serve each subject exactly once.

    A subject that `shard=True` shares between ranks is served once, and so is one that `uneven` pads or trims.

    Args:
        make_queue: As for `simulate_epoch`.
        world_size: The number of ranks.
        epoch: The epoch to plan.

    Raises:
        AssertionError: With each fault, and a table of the ranks.
        ArgumentError: If `make_queue` returns neither a queue nor a loader over one.

    Example:
        >>> import torch, torchio as tio
        >>> subjects = [tio.Subject(t1=tio.ScalarImage(tensor=torch.rand(1, 8, 8, 8))) for _ in range(5)]
        >>> assert_even_epoch(lambda rank, size: Queue(subjects, 16, 2, tio.UniformSampler(4), shard=True), 3)
    """
    __tracebackhide__ = True
    ranks = _simulate(make_queue, world_size, epoch)
    one_dataset = len({repr(engine_of(queue).setup().catalogue.identity) for _, queue in ranks}) == 1
    wanted: dict[Hashable, tuple[str, int]] = {}
    served: dict[Hashable, Counter[int]] = defaultdict(Counter)
    for summary, queue in ranks:
        with assume(World(summary.rank, world_size)):
            catalogue, visits = engine_of(queue).setup().catalogue, engine_of(queue).schedule().visits
        indices = range(len(catalogue.counts))
        # Ranks that were given different datasets number their subjects differently.
        keys: list[Any] = list(indices) if one_dataset else [catalogue.mark(index) for index in indices]
        if not (one_dataset and wanted):
            wanted.update({keys[i]: (catalogue.name(i), int(catalogue.counts[i])) for i in indices})
        for visit in visits:
            numbers = range(visit.quota) if queue.uneven == "drop" and not queue.shard else visit.numbers
            served[keys[visit.subject]].update(number for number in numbers if number < visit.quota)
    summaries = [summary for summary, _ in ranks]
    faults = []
    if len({summary.steps for summary in summaries}) > 1:
        faults.append("The ranks take different numbers of steps.")
    missing = [name for key, (name, count) in wanted.items() if len(served[key]) < count]
    repeated = [wanted[key][0] for key, numbers in served.items() if numbers.total() > len(numbers)]
    for fault, names in (("Missing", missing), ("Duplicated", repeated)):
        if names:
            more = f"; and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
            faults.append(f"{fault}: {'; '.join(names[:_SHOWN])}{more}.")
    if faults:
        heading = f"Epoch {epoch} is not even on {world_size} ranks."
        raise AssertionError("\n".join([heading, *faults, "", ranks_table(summaries)]))


def _simulate(make_queue: Callable[[int, int], Any], world_size: int, epoch: int) -> list[tuple[RankEpoch, Queue]]:
    ranks = []
    for rank in range(whole_number("world_size", world_size, 1)):
        with assume(World(rank, world_size)):
            made = make_queue(rank, world_size)
            queue = getattr(made, "dataset", made)
            if not isinstance(queue, Queue):
                raise ArgumentError(f"make_queue must return a patchq.Queue or a loader over one, not {made!r}.")
            queue.set_epoch(epoch)
            batching = getattr(made, "batch_size", None) or 1, getattr(made, "drop_last", False)
            ranks.append((rank_epoch(rank, queue.plan(), *batching), queue))
    return ranks
