"""The queue."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from multiprocessing.context import BaseContext
from typing import TYPE_CHECKING, Any, Literal

import torch
import torchio as tio
from torch.utils.data import IterableDataset

from patchq.datasets.catalogue import parts_of
from patchq.errors import ArgumentError, whole_number
from patchq.machine import pretty_size
from patchq.pipeline import callers, resume
from patchq.pipeline.memory import max_memory
from patchq.pipeline.server import Pass, Server
from patchq.pipeline.setup import NAMES, Arguments, Setup
from patchq.plan.clock import Clock
from patchq.plan.order import SubjectOrder
from patchq.plan.schedule import Plan, Schedule
from patchq.plan.state import State
from patchq.plan.world import World
from patchq.sampling.crop import owned
from patchq.stats import Stats
from patchq.tools.check import Report, check
from patchq.tools.prepare import prepare

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Queue(IterableDataset[tio.Subject]):
    """Serves patches of a dataset's subjects: each subject's count, exactly once an epoch.

    The first ten arguments are those of `torchio.Queue`. docs/api.md describes them all.

    >>> import torch, torchio as tio
    >>> subjects = [tio.Subject(t1=tio.ScalarImage(tensor=torch.rand(1, 8, 8, 8))) for _ in range(5)]
    >>> queue = Queue(subjects, 16, 2, tio.UniformSampler(4), shard=World(rank=0, size=2))
    >>> len(queue), queue.plan().counts
    (5, [2, 2, 1])
    """

    _frozen: tuple[list[Any], Setup] | None
    _cursor: tuple[Pass, Iterator[tio.Subject]] | None

    def __init__(
        self,
        subjects_dataset: Any,
        max_length: int,
        samples_per_volume: int,
        sampler: Callable[[tio.Subject], Iterable[tio.Subject]],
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
        patch_transform: Callable[[tio.Subject], tio.Subject] | None = None,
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
        self.start_background = start_background  # Workers wait for the first pass, when the epoch is known.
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
        self._start_afresh(Clock())
        setup = self._setup()
        if self._order is not None and self._order.constant:
            setup.schedule(self._clock.current)  # Its indices can be checked now.

    def __len__(self) -> int:
        return self.iterations_per_epoch

    def __iter__(self) -> Iterator[tio.Subject]:
        callers.refuse_outer_workers()
        return self._patches()

    def __getitem__(self, index: object) -> tio.Subject:
        """The next patch of a cursor that rolls into the next epoch. As in TorchIO, `index` is ignored."""
        callers.refuse_outer_workers()
        cursor, self._cursor = self._cursor, None
        if cursor is None or cursor[0].setup is not self._setup() or not self._clock.continues(cursor[0].lap):
            run = self._begin(None, False)
            if not run.lap.length:
                raise ArgumentError(f"Epoch {self.epoch} has no patches on this rank, so there is no next one.")
            cursor = run, run.serve(1, _one)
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
        state = {name: value for name, value in vars(self).items() if name not in ("_server", "_frozen", "_cursor")}
        return {**state, "_clock": copy.copy(self._server.clock)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._start_afresh(state.pop("_clock"))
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
        return 0 if self._server.stream is None else len(self._server.stream.buffer)

    @property
    def epoch(self) -> int:
        """The epoch last set or begun."""
        return self._clock.current.epoch

    @property
    def stats(self) -> Stats:
        """Where the time of the epoch last begun has gone."""
        return self._server.stats

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass serve `epoch`, from its start or from a position that was just loaded."""
        self._clock.set_epoch(epoch := whole_number("epoch", epoch))
        if self._order is not None:
            self._order.announce(epoch)

    def plan(self) -> Plan:
        """This rank's dataset indices and patch counts for the epoch last set or begun."""
        return self._schedule().plan()

    def state_dict(self) -> dict[str, Any]:
        """The position after the last delivered patch, as JSON types."""
        return resume.state_at(self._setup(), self._clock.reached).to_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved position, with that state's seed."""
        state, clock = State.from_dict(state_dict), self._clock
        if warning := resume.admit(self._setup(), state):
            self._server.warn(warning)
        self.seed, self._frozen = state.seed, None
        clock.load(state.position)
        if self._order is not None:
            self._order.announce(state.position.epoch)

    def get_max_memory(self, subject: tio.Subject | None = None) -> int:
        """The most bytes of patches held, in flight included, for subjects like this one or this rank's first."""
        return max_memory(self._setup(), self._schedule(), subject)

    def get_max_memory_pretty(self, subject: tio.Subject | None = None) -> str:
        return pretty_size(self.get_max_memory(subject))

    def prepare(self) -> None:
        """Fill `cache_dir` for the whole dataset, in parallel."""
        self._server.log_cache(self._setup())
        prepare(self._setup(), self._server.warn)

    def check(self, *, batch_size: int = 1) -> Report:
        """Read every subject, then print and return every problem and what each rank will serve."""
        report = check(self._setup(), self.epoch, whole_number("batch_size", batch_size, 1))
        print(report)
        return report

    def plot(self, num_patches: int = 6) -> Figure:
        """Draw the epoch's first patches and where they lie in their volumes. The stream is not disturbed."""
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
        self._server.close()

    def _start_afresh(self, clock: Clock) -> None:
        self._server = Server(clock)
        self._frozen = self._cursor = None

    @property
    def _clock(self) -> Clock:
        """The clock, told of any `set_epoch` on the subject sampler."""
        order = self._subject_order()
        if order is not None and (epoch := order.requested_epoch()) is not None:
            self._server.clock.set_epoch(epoch)
        return self._server.clock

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
        values = [getattr(self, name) for name in NAMES]
        parts = [*values, world, *parts_of(self.subjects_dataset)]
        if self._frozen is None or not _same(parts, self._frozen[0]):
            self._frozen = parts, Setup(Arguments(*values), order, world)
        return self._frozen[1]

    def _schedule(self) -> Schedule:
        return self._setup().schedule(self._clock.current)

    def _begin(self, batch_size: int | None, drop_last: bool) -> Pass:
        setup = self._setup()
        if setup.planner.splits and setup.planner.world.size > 1:
            callers.refuse_second_split()
        return Pass(self._server, setup, self._clock.upcoming, batch_size, drop_last, self.verbose)

    def _patches(self) -> Iterator[tio.Subject]:
        yield from self._begin(*callers.outer_batching(self)).serve(1, _one)


def _one(patches: Iterator[tio.Subject], count: int) -> tio.Subject:
    (patch,) = map(owned, patches)
    return patch


def _same(now: list[Any], before: list[Any]) -> bool:
    return len(now) == len(before) and all(
        a is b or (type(a) is type(b) and isinstance(a, int | float | str | World) and a == b)
        for a, b in zip(now, before, strict=True)
    )
