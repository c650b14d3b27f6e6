"""The queue."""

from __future__ import annotations

import copy
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from multiprocessing.context import BaseContext
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch.utils.data import IterableDataset

from patchq.adapter import Subject
from patchq.datasets.catalogue import parts_of
from patchq.errors import ArgumentError, whole_number
from patchq.machine import pretty_size
from patchq.pipeline import callers, overrides, resume
from patchq.pipeline.chain import Batching
from patchq.pipeline.delivery import Delivery, one_by_one
from patchq.pipeline.overrides import Overrides
from patchq.pipeline.passes import Passes
from patchq.pipeline.setup import Arguments, Setup
from patchq.plan.clock import Clock
from patchq.plan.order import SubjectOrder
from patchq.plan.position import Position
from patchq.plan.schedule import Plan, Schedule
from patchq.plan.state import State
from patchq.plan.world import World
from patchq.stats import Stats
from patchq.tools.check import Report, check
from patchq.tools.max_memory import max_memory
from patchq.tools.prepare import prepare

if TYPE_CHECKING:
    from matplotlib.figure import Figure


_SET_BY_LOADER = ("prefetch_factor", "worker_init_fn")
_ARGUMENTS = [
    f"_{field.name}" if field.name in _SET_BY_LOADER else field.name for field in dataclasses.fields(Arguments)
]
_NOT_COPIED = ("_passes", "_frozen", "_cursor")


class Queue(IterableDataset[Subject]):
    """Serves patches of a dataset's subjects: each subject's count, exactly once an epoch.

    The first ten arguments are those of `torchio.Queue`. All are attributes too, and a new value counts from the
    next pass.

    Args:
        subjects_dataset: A `tio.SubjectsDataset` or a subclass, a `Subset` or `ConcatDataset` of them, or a list
            of subjects.
        max_length: The most patches in the shuffle buffer.
        samples_per_volume: Patches from each subject that has no `num_samples`.
        sampler: Any TorchIO patch sampler, a subclass, or a `ForegroundSampler`.
        subject_sampler: This rank's dataset indices: any iterable with a length, such as a `DistributedSampler`.
        num_workers: Worker processes. With 0 the trainer makes the patches.
        shuffle_subjects: By default true, unless there is a subject sampler.
        shuffle_patches: Mix the buffer. False serves patches in subject order.
        start_background: Accepted for TorchIO's sake. Workers start with the first patch, when the epoch is known.
        verbose: Print `stats` after each epoch.
        seed: Seeds locations and transforms. By default one draw from torch's generator.
        order_seed: Seeds the order under sharding. It must be the same on every rank.
        shard: True splits the patches evenly over the job's ranks, a `World` does so as that rank, and False says
            that every rank has its own subjects already.
        uneven: When a subject sampler gives the ranks different lengths: "keep" them, "pad" or "drop".
        cache_dir: A folder for volumes after the transform's deterministic steps, from which patches are then read.
        patch_transform: A transform for each patch. Its leading spatial steps see the volume around the patch.
        on_error: Whether to "raise" when a subject fails, or to "skip" it and let others fill its places.
        timeout: Seconds that one subject may take in a worker.
        multiprocessing_context: "fork", "forkserver", "spawn" or a context. By default Python's.

    Raises:
        ArgumentError: If an argument or a combination cannot work. At the first patch, if the buffer cannot fit.
        SubjectError: While iterating, if a subject cannot be read, transformed or sampled.
        WorkerError: While iterating, if the workers cannot run at all.

    Example:
        >>> import torch, torchio as tio
        >>> subjects = [tio.Subject(t1=tio.ScalarImage(tensor=torch.rand(1, 8, 8, 8))) for _ in range(5)]
        >>> queue = Queue(subjects, 16, 2, tio.UniformSampler(4), shard=World(rank=0, size=2))
        >>> len(queue), queue.plan().counts
        (5, [2, 2, 1])
        >>> {patch["t1"].shape for patch in queue}
        {(1, 4, 4, 4)}
    """

    _frozen: tuple[list[Any], Setup] | None
    _cursor: tuple[Delivery, Iterator[Subject]] | None
    _batch_size = 1
    """The largest that it has been asked for, for `get_max_memory`."""

    def __init__(
        self,
        subjects_dataset: Any,
        max_length: int,
        samples_per_volume: int,
        sampler: Callable[[Subject], Iterable[Subject]],
        subject_sampler: Iterable[int] | None = None,
        num_workers: int = 0,
        shuffle_subjects: bool | None = None,
        shuffle_patches: bool = True,
        start_background: bool = True,
        verbose: bool = False,
        *,
        seed: int | None = None,
        order_seed: int = 0,
        shard: bool | World | None = None,
        uneven: Literal["keep", "pad", "drop"] = "keep",
        cache_dir: str | os.PathLike[str] | None = None,
        patch_transform: Callable[[Subject], Subject] | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        timeout: float | None = None,
        multiprocessing_context: str | BaseContext | None = None,
    ) -> None:
        self.subjects_dataset = subjects_dataset
        self.max_length = max_length
        self.samples_per_volume = samples_per_volume
        self.sampler = sampler
        self.subject_sampler = subject_sampler
        self.num_workers = num_workers
        self._shuffle_subjects = shuffle_subjects
        self.shuffle_patches = shuffle_patches
        self.start_background = start_background
        self.verbose = verbose
        self.seed = int(torch.empty((), dtype=torch.int64, device="cpu").random_()) if seed is None else seed
        self.order_seed = order_seed
        self.shard = shard
        self.uneven = uneven
        self.cache_dir = cache_dir
        self.patch_transform = patch_transform
        self.on_error = on_error
        self.timeout = timeout
        self.multiprocessing_context = multiprocessing_context
        self._prefetch_factor = 2
        self._worker_init_fn: Callable[[int], None] | None = None
        self._order: SubjectOrder | None = None
        self._start_afresh(Passes(Clock()))
        setup = self._setup()
        if self._order is not None and self._order.constant:
            setup.schedule(self._clock.current)  # Its indices can be checked now.

    def __len__(self) -> int:
        return self.iterations_per_epoch

    def __iter__(self) -> Iterator[Subject]:
        callers.refuse_outer_workers()
        return self._patches()

    def __getitem__(self, index: object) -> Subject:
        """The next patch of a cursor that rolls into the next epoch. As in TorchIO, `index` is ignored."""
        callers.refuse_outer_workers()
        if (supply := overrides.supply_for(self)) is not None:
            return supply.take()
        with self._passes.lock:
            cursor, self._cursor = self._cursor, None
            if cursor is None or not cursor[0].is_under_way(self._setup(), self._clock):
                delivery = begin_pass(self, Batching(), is_cursor=True)
                if not delivery.is_under_way(self._setup(), self._clock):
                    raise ArgumentError(f"Epoch {self.epoch} has no patches on this rank, so there is no next one.")
                cursor = delivery, delivery.hand_over(one_by_one)
            patch = next(cursor[1])
            self._cursor = cursor
        return patch

    def __repr__(self) -> str:
        names = ("max_length", "num_subjects", "num_patches", "samples_per_volume", "iterations_per_epoch")
        return f"Queue({', '.join(f'{name}={getattr(self, name)}' for name in names)})"

    def __enter__(self) -> Queue:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in _NOT_COPIED}
        clock = self._passes.clock
        position = None if clock.reached.at_start else self._passes.state(self._setup())
        return {**state, "_clock": copy.copy(clock), "_position": position}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._start_afresh(Passes(state.pop("_clock"), state.pop("_position", None)))
        vars(self).update(state)

    @property
    def shuffle_subjects(self) -> bool:
        """As given, or else whether there is no subject sampler."""
        return self.subject_sampler is None if self._shuffle_subjects is None else self._shuffle_subjects

    @shuffle_subjects.setter
    def shuffle_subjects(self, value: bool | None) -> None:
        self._shuffle_subjects = value

    @property
    def iterations_per_epoch(self) -> int:
        """This rank's patches in the epoch last set or begun."""
        return self._setup().planner.full_length(self._schedule())

    @property
    def num_subjects(self) -> int:
        """This rank's subjects in that epoch."""
        order = self._setup().planner.order
        return len(self._schedule().visits) if order is None else len(order)

    @property
    def num_patches(self) -> int:
        """The patches in the buffer now."""
        return self._passes.server.buffered

    @property
    def epoch(self) -> int:
        """The epoch last set or begun."""
        return self._clock.current.epoch

    @property
    def stats(self) -> Stats:
        """Where the time of the epoch last begun has gone."""
        return self._passes.stats

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass serve `epoch`, from its start or from a position that was just loaded.

        Args:
            epoch: 0 or more. Without this call, each pass serves the epoch after the last.

        Raises:
            ArgumentError: If `epoch` is negative or not an integer.
        """
        self._clock.set_epoch(epoch := whole_number("epoch", epoch))
        if self._order is not None:
            self._order.announce(epoch)

    def plan(self) -> Plan:
        """This rank's dataset indices and patch counts for the epoch last set or begun."""
        return self._schedule().plan()

    def state_dict(self) -> dict[str, Any]:
        """The position after the last delivered patch, as JSON types."""
        self._hear_the_sampler()
        return self._passes.state(self._setup())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved position, with that state's seed.

        Args:
            state_dict: What `state_dict()` returned. Under sharding, any rank's state serves every rank.

        Raises:
            StateError: If it is damaged, or was saved with another dataset or other settings.
        """
        state = State.from_dict(state_dict)
        self._hear_the_sampler()
        resume.admit(self._setup(), state, self._passes.notices.warn)
        self.seed, self._frozen = state.seed, None
        if self._order is not None:
            self._order.announce(state.position.keyed_epoch)
        self._passes.load(self._setup(), state)

    def get_max_memory(self, subject: Subject | None = None) -> int:
        """The most bytes that patches take before they are handed over: in the buffer, in flight and in batches.

        Args:
            subject: One like those to be served, which is read. By default this rank's first.

        Raises:
            SubjectError: If it cannot be read, transformed or sampled.
        """
        return max_memory(self._setup(), self._schedule(), self._batch_size, subject)

    def get_max_memory_pretty(self, subject: Subject | None = None) -> str:
        """`get_max_memory` as text, such as "1.2 GiB".

        Args:
            subject: As for `get_max_memory`.
        """
        return pretty_size(self.get_max_memory(subject))

    def prepare(self) -> None:
        """Fill `cache_dir` for the whole dataset, in parallel.

        Raises:
            ArgumentError: If there is no `cache_dir`.
            SubjectError: At the end, with every subject that failed, unless `on_error` is "skip".
        """
        self._passes.notices.log_cache(self._setup())
        prepare(self._setup(), self._passes.notices.warn)

    def check(self, *, batch_size: int = 1) -> Report:
        """Read every subject, then print and return every problem and what each rank will serve.

        Args:
            batch_size: For the steps and the memory in the report.
        """
        report = check(self._setup(), self.epoch, whole_number("batch_size", batch_size, 1))
        print(report)
        return report

    def plot(self, num_patches: int = 6) -> Figure:
        """Draw the epoch's first patches and where they lie in their volumes. The stream is not disturbed.

        Args:
            num_patches: How many to draw.

        Raises:
            PatchqError: If matplotlib is not installed.
        """
        from patchq.tools.plot import plot

        return plot(self._setup(), self._schedule(), whole_number("num_patches", num_patches, 1))

    def refresh(self) -> None:
        """Take in changes made in place to the dataset, its subjects, a transform or a sampler."""
        self.close()
        self._frozen = None
        if self._order is not None:
            self._order.drawn = {}

    def close(self) -> None:
        """End the workers and empty the buffer. A later pass starts them again."""
        with self._passes.lock:
            self._passes.server.close()

    def _start_afresh(self, passes: Passes) -> None:
        self._passes = passes
        self._frozen = self._cursor = None

    @property
    def _clock(self) -> Clock:
        self._hear_the_sampler()
        return self._passes.clock

    def _hear_the_sampler(self) -> None:
        """Tell the clock of any `set_epoch` on the subject sampler."""
        order = self._subject_order()
        if order is not None and (epoch := order.requested_epoch()) is not None:
            self._passes.clock.set_epoch(epoch)

    def _subject_order(self) -> SubjectOrder | None:
        if self.subject_sampler is None:
            self._order = None
        elif self._order is None or self._order.sampler is not self.subject_sampler:
            self._order = SubjectOrder(self.subject_sampler)
        return self._order

    def _setup(self) -> Setup:
        """The arguments as they are now. The world is looked up each time, as the group may come later."""
        order = self._subject_order()
        world = self.shard if isinstance(self.shard, World) else World.detect() if order is None else order.world()
        values = [getattr(self, name) for name in _ARGUMENTS]
        parts = [*values, world, *parts_of(self.subjects_dataset)]
        if self._frozen is None or not _same(parts, self._frozen[0]):
            self._frozen = parts, Setup(Arguments(*values), order, world)
        return self._frozen[1]

    def _schedule(self) -> Schedule:
        setup, current = self._setup(), self._clock.current
        return setup.schedule(current) if current.at_start else self._passes.loaded_terms(setup, current).schedule

    def _patches(self) -> Iterator[Subject]:
        batching, changed = Batching(*callers.outer_batching(self)), overrides_of(self)
        if not changed.by_index:
            yield from begin_pass(self, batching).hand_over(one_by_one)
            return
        for warning in changed.doubled():
            self._passes.notices.warn(warning)
        start = self._clock.upcoming
        yield from overrides.by_index(
            self, lambda: self._indices(start, batching), lambda again: begin_pass(self, batching, again=again)
        )

    def _indices(self, start: Position, batching: Batching) -> range:
        """Those that a loader would ask for, less what a loaded position has delivered."""
        length, setup, done = len(self), self._setup(), 0
        if not start.at_start:
            start = start.on(setup.planner.world.size)
            terms = self._passes.loaded_terms(setup, start)
            whole = terms.planner.full_length(terms.schedule)
            done = whole - terms.schedule.length + start.delivered
            if length > whole:
                done = (done + start.round * whole) % length
        if batching.drop_last:
            length -= (length - done) % batching.size
        return range(done, length)


# What the rest of the package needs of a queue. They are not methods, since a queue's methods are public for ever.


def begin_pass(queue: Queue, batching: Batching, *, is_cursor: bool = False, again: bool = False) -> Delivery:
    """Begin the queue's next pass, or `again` a further round of its latest epoch."""
    with queue._passes.lock:
        setup = queue._setup()
        if setup.planner.splits and setup.planner.world.size > 1:
            callers.refuse_second_split()
        queue._batch_size, queue._cursor = max(queue._batch_size, batching.size), None
        for warning in overrides_of(queue).never_called():
            queue._passes.notices.warn(warning)
        start = queue._clock.next_round if again else queue._clock.upcoming
        delivery = Delivery(queue._passes, setup, start, batching, is_cursor=is_cursor, verbose=queue.verbose)
        if again:
            delivery.claim()
        return delivery


def overrides_of(queue: Queue) -> Overrides:
    return Overrides(type(queue), Queue)


def hold_epoch(queue: Queue) -> None:
    """Make every pass a round of the epoch just set, until another is set."""
    if queue._clock.under_way is None:
        queue._clock.hold_epoch()


def adopt_loader_options(
    queue: Queue,
    *,
    batch_size: int,
    num_workers: int,
    timeout: float,
    worker_init_fn: Callable[[int], None] | None,
    multiprocessing_context: str | BaseContext | None,
    prefetch_factor: int | None,
) -> None:
    """Take a loader's options for its workers, where the queue has none of its own."""
    queue.num_workers = queue.num_workers or whole_number("num_workers", num_workers)
    queue.timeout = queue.timeout or timeout or None
    queue.multiprocessing_context = queue.multiprocessing_context or multiprocessing_context
    queue._worker_init_fn = queue._worker_init_fn or worker_init_fn
    queue._batch_size = max(queue._batch_size, batch_size)
    if prefetch_factor is not None:
        queue._prefetch_factor = whole_number("prefetch_factor", prefetch_factor, 1)


def setup_of(queue: Queue) -> Setup:
    return queue._setup()


def schedule_of(queue: Queue) -> Schedule:
    """The schedule of the epoch last set or begun."""
    return queue._schedule()


def _same(now: list[Any], before: list[Any]) -> bool:
    return len(now) == len(before) and all(
        a is b or (type(a) is type(b) and isinstance(a, int | float | str | World) and a == b)
        for a, b in zip(now, before, strict=True)
    )
