"""`Queue`, which serves the patches of a dataset's subjects."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from multiprocessing.context import BaseContext
from typing import TYPE_CHECKING, Any, Literal

import torch
from numpy.typing import NDArray
from torch.utils.data import IterableDataset

from patchq.core.errors import whole_number
from patchq.core.machine import pretty_size
from patchq.core.stats import Stats
from patchq.data.subjects import Subject
from patchq.plan.schedule import Plan
from patchq.plan.state import State
from patchq.plan.world import World
from patchq.serving.engine import Engine
from patchq.serving.epochs.overrides import Overrides, supply_for
from patchq.serving.frameworks import callers, recognising
from patchq.tools.check.report import Report, check
from patchq.tools.explain import Explanation, explain
from patchq.tools.max_memory import max_memory
from patchq.tools.prepare import prepare

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Queue(IterableDataset[Subject]):
    """Serves patches of a dataset's subjects: each subject's count, exactly once an epoch.

    The first ten arguments are the same as in `torchio.Queue`. Every argument is also an attribute. A new value, or a
    change in place, takes effect at the next pass over the queue.

    Args:
        subjects_dataset: A `tio.SubjectsDataset` or a subclass, a `Subset` or `ConcatDataset` of them, or a list
            of subjects.
        max_length: The most patches in the shuffle buffer.
        samples_per_volume: Patches from each subject that has no `num_samples`.
        sampler: Any TorchIO patch sampler, a subclass, or a `ForegroundSampler`.
        subject_sampler: This rank's dataset indices: any iterable with a length, such as a `DistributedSampler`.
        num_workers: Worker processes. With 0, and on Windows, the trainer makes the patches.
        shuffle_subjects: Shuffle the subjects in each epoch. By default True, unless there is a subject sampler.
        shuffle_patches: Shuffle the patches in the buffer. False serves patches in subject order.
        start_background: No effect. Workers start with the first patch, when the epoch is known.
        verbose: Print `stats` after each epoch.
        seed: The seed of patch locations and transforms. By default drawn from torch's RNG, or 0 with `evaluation`.
        order_seed: The seed of the subjects' order under sharding. It must be the same on every rank.
        shard: True splits the patches evenly over the job's ranks, a `World` gives that rank's share, and False
            says that every rank has its own subjects already. By default, only a training framework splits them.
        static: With `shard`, give each rank the same subjects in all epochs, so that a node reads only its part.
        uneven: What to do if the ranks have different lengths: "keep" them, or "pad" or "drop" under a
            `DistributedSampler`. By default they are refused in a live process group, where they would hang.
        patches_per_epoch: The length of an epoch, for the whole job under `shard`. Each epoch continues through the
            dataset from where the last one stopped.
        subject_weights: A number for each subject: its share of an epoch's patches, met to within one visit.
        evaluation: Serve the same patches in every pass and on any number of ranks, unshuffled and unpadded.
        cache_dir: A folder for volumes after the transform's deterministic steps, from which patches are then read.
        cache_compression: Compress the cached volumes, without loss. It saves disk, and costs time.
        cache_limit: The most that the cache's folder may hold: bytes, or text such as "200GB". The cache fills and
            then keeps its entries. Other subjects are served uncached, with the same patches.
        patch_transform: A transform for each patch. Its leading spatial steps see the volume around the patch.
        allow: The kinds of problem in the data that you intend, as `check` and the errors name them.
        on_error: Whether to "raise" when a subject fails, or to "skip" it and serve other subjects in its place.
        timeout: The time limit, in seconds, for a worker's start, for one subject, and for making one batch. A subject
            with many patches is split into jobs, and each job has this limit.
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
        static: bool = False,
        uneven: Literal["keep", "pad", "drop"] | None = None,
        patches_per_epoch: int | None = None,
        subject_weights: Sequence[float] | NDArray[Any] | torch.Tensor | None = None,
        evaluation: bool = False,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_compression: bool = False,
        cache_limit: float | str | None = None,
        patch_transform: Callable[[Subject], Subject] | None = None,
        allow: Iterable[str] = (),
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
        if seed is None:
            seed = 0 if evaluation else int(torch.empty((), dtype=torch.int64, device="cpu").random_())
        self.seed = seed
        self.order_seed = order_seed
        self.shard = shard
        self.static = static
        self.uneven = uneven
        self.patches_per_epoch = patches_per_epoch
        self.subject_weights = subject_weights
        self.evaluation = evaluation
        self.cache_dir = cache_dir
        self.cache_compression = cache_compression
        self.cache_limit = cache_limit
        self.patch_transform = patch_transform
        self.allow = tuple(allow) if isinstance(allow, Iterator) else allow
        self.on_error = on_error
        self.timeout = timeout
        self.multiprocessing_context = multiprocessing_context
        self._patchq = Engine(self, Overrides(type(self), Queue))
        if (order := self._patchq.setup().planner.order) is not None and order.constant:
            self._patchq.schedule()  # Its indices can be checked now.
        self._patchq.setup().reserve()

    def __len__(self) -> int:
        return self.iterations_per_epoch

    def __iter__(self) -> Iterator[Subject]:
        callers.refuse_outer_workers()
        return self._patchq.patches(self)

    def __getitem__(self, index: object) -> Subject:
        """Return the next patch, and continue into the next epoch when one ends. As in TorchIO, `index` is ignored."""
        callers.refuse_outer_workers()
        supply = supply_for(self)
        return self._patchq.next_patch() if supply is None else supply.take()

    def __repr__(self) -> str:
        names = ("max_length", "num_subjects", "num_patches", "samples_per_volume", "iterations_per_epoch")
        return f"Queue({', '.join(f'{name}={getattr(self, name)}' for name in names)})"

    def __enter__(self) -> Queue:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_patchq": self._patchq.for_a_copy()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._patchq = Engine(self, Overrides(type(self), Queue), state["_patchq"])

    @property
    def shuffle_subjects(self) -> bool:
        """Whether the subjects are shuffled.

        By default they are, unless there is a subject sampler or an evaluation.
        """
        if self._shuffle_subjects is None:
            return self.subject_sampler is None and not self.evaluation
        return self._shuffle_subjects

    @shuffle_subjects.setter
    def shuffle_subjects(self, value: bool | None) -> None:
        self._shuffle_subjects = value

    @property
    def iterations_per_epoch(self) -> int:
        """The number of patches that this rank serves in the current epoch."""
        engine = self._patchq
        engine.framework = recognising.asking_for_length(self, engine.framework)
        schedule = engine.schedule()
        return engine.setup().planner.full_length(schedule)

    @property
    def num_subjects(self) -> int:
        """The number of subjects that this rank visits in the current epoch. A subject counts once for each visit."""
        order = self._patchq.setup().planner.order
        return len(self._patchq.schedule().visits) if order is None else len(order)

    @property
    def num_patches(self) -> int:
        """The number of patches in the buffer now."""
        return self._patchq.runners.buffered

    @property
    def epoch(self) -> int:
        """The current epoch: the one that was last set or begun."""
        return self._patchq.clock().current.epoch

    @property
    def stats(self) -> Stats:
        """The timings and counts of the epoch that was last begun."""
        return self._patchq.stats

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass serve `epoch`, from its start or from a position that was just loaded.

        Args:
            epoch: The epoch's number, 0 or more. Without this call, each pass serves the next epoch. A number above
                the one that was set last always gives new patches, and any other replays its epoch.

        Raises:
            ArgumentError: If `epoch` is negative or not an integer.
        """
        self._patchq.set_epoch(whole_number("epoch", epoch))

    def plan(self) -> Plan:
        """Return this rank's dataset indices and patch counts for the current epoch."""
        return self._patchq.schedule().plan()

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last delivered patch, as a dict of JSON types for a checkpoint."""
        return self._patchq.state()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass continue from a saved position, with the saved seed.

        Args:
            state_dict: What `state_dict()` returned. Under sharding, any rank's state works on every rank.

        Raises:
            StateError: If it is damaged, was saved with another dataset or other settings, or cannot resume this rank.
        """
        self._patchq.load(State.from_dict(state_dict))

    def get_max_memory(self, subject: Subject | None = None) -> int:
        """Return the most bytes that undelivered patches can take: in the buffer, in the workers and in batches.

        Args:
            subject: A typical subject, which is read. By default this rank's first subject.

        Raises:
            SubjectError: If it cannot be read, transformed or sampled.
        """
        return max_memory(self._patchq.fresh_setup(), self._patchq.schedule(), self._patchq.batch_size, subject)

    def get_max_memory_pretty(self, subject: Subject | None = None) -> str:
        """Return `get_max_memory` as text, such as "1.2 GiB".

        Args:
            subject: A typical subject, as for `get_max_memory`.
        """
        return pretty_size(self.get_max_memory(subject))

    def prepare(self) -> None:
        """Fill `cache_dir` in parallel, for every subject that an epoch may visit. With `static`, for this rank's.

        It stops early when `cache_limit` is reached.

        Raises:
            ArgumentError: If there is no `cache_dir`.
            SubjectError: At the end, with every subject that failed, unless `on_error` is "skip".
        """
        self._patchq.notices.log_cache(self._patchq.fresh_setup())
        prepare(self._patchq.setup(), self._patchq.notices.warn)

    def check(self, *, batch_size: int = 1) -> Report:
        """Read every subject, then print and return every problem, the dataset's figures and each rank's epoch.

        Args:
            batch_size: The batch size that the report's steps and memory are worked out for.
        """
        report = check(self._patchq.fresh_setup(), self.epoch, whole_number("batch_size", batch_size, 1))
        print(report)
        return report

    def explain(self) -> Explanation:
        """Print and return a row for each transform: its `step`, `where` it runs and the `reason`. No file is read."""
        explanation = explain(self._patchq.fresh_setup().maker)
        print(explanation)
        return explanation

    def plot(self, num_patches: int = 6) -> Figure:
        """Draw the epoch's first patches and where they lie in their volumes. The stream is not disturbed.

        Args:
            num_patches: The number of patches to draw.

        Raises:
            PatchqError: If matplotlib is not installed.
        """
        from patchq.tools.plot import plot

        return plot(self._patchq.fresh_setup(), self._patchq.schedule(), whole_number("num_patches", num_patches, 1))

    def refresh(self) -> None:
        """Start afresh from the arguments. The queue notices most changes by itself, so this is rarely needed."""
        self.close()
        self._patchq.forget()

    def close(self) -> None:
        """End the workers and empty the buffer. The next batch starts them again. A signal handler may call this."""
        self._patchq.close()
