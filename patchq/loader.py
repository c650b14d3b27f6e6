"""`SubjectsLoader`, which reads a queue in batches."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from patchq.core.errors import ArgumentError, whole_number
from patchq.data import subjects
from patchq.queue import Queue
from patchq.serving.batches.batcher import collate
from patchq.serving.batches.chain import Batch, Batching
from patchq.serving.batches.device import Mover, on_a_thread, one_ahead, pinned, pinning_device
from patchq.serving.batches.layout import is_stock_collation
from patchq.serving.engine import engine_of
from patchq.serving.epochs.single_pass import one_by_one
from patchq.serving.frameworks import accelerate, recognising
from patchq.serving.frameworks.lightning import EpochSampler


class SubjectsLoader(subjects.SubjectsLoader):  # type: ignore[misc]
    """A `DataLoader` that gives a queue's patches in TorchIO's batch layout.

    Over a `Queue` it starts no workers of its own. The queue's workers make each batch before it is requested.
    Over any other dataset it is `tio.SubjectsLoader`, with `device` added.

    Args:
        dataset: A `Queue`, or any dataset of subjects. The arguments below are described for a queue.
        batch_size: Patches in each batch. With None, each patch comes alone as a `tio.Subject`.
        shuffle: No effect: the queue decides the order.
        sampler: Refused. Give the queue `shard=True` or a `subject_sampler`.
        batch_sampler: Refused, like `sampler`.
        num_workers: Sets the queue's `num_workers`, if that is 0.
        collate_fn: Makes a batch from a list of subjects, in the trainer's process.
        pin_memory: Deliver batches in pinned memory. With workers, a helper thread copies them there.
        drop_last: Leave out an epoch's last batch if it is short.
        timeout: Sets the queue's `timeout`, if that is None.
        worker_init_fn: A function that each of the queue's workers calls with its id, unless the queue has one already.
        multiprocessing_context: Sets the queue's `multiprocessing_context`, if that is None.
        generator: No effect: the queue has its own seed.
        prefetch_factor: The number of subjects that each worker may prepare ahead, 2 by default.
        persistent_workers: No effect: the queue's workers always persist.
        device: Move each batch to this device, one batch ahead. Tensors in lists, tuples, mappings and dataclasses
            are moved, and any other object that has a `to` method is moved with it.
        **kwargs: `DataLoader`'s other keywords.

    Raises:
        ArgumentError: If a loader over a queue is given a sampler, or a count is out of range.
        SubjectError: While iterating, if a subject fails or patches cannot share a batch.

    Example:
        >>> import torch, torchio as tio
        >>> subjects = [tio.Subject(t1=tio.ScalarImage(tensor=torch.rand(1, 8, 8, 8))) for _ in range(3)]
        >>> loader = SubjectsLoader(Queue(subjects, 16, 2, tio.UniformSampler(4)), batch_size=4)
        >>> [tuple(batch["t1"][tio.DATA].shape) for batch in loader]
        [(4, 1, 4, 4, 4), (2, 1, 4, 4, 4)]
    """

    pin_memory: bool

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Any = None,
        batch_sampler: Any = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        device: torch.device | str | int | None = None,
        **kwargs: Any,
    ) -> None:
        self.device = None if device is None else torch.device(device)
        kwargs.update(batch_size=batch_size, collate_fn=collate_fn, drop_last=drop_last, generator=generator)
        kwargs.update(pin_memory=pin_memory or (self.device is not None and self.device.type == "cuda"))
        if not isinstance(dataset, Queue):
            kwargs.update(shuffle=shuffle, sampler=sampler, batch_sampler=batch_sampler)
            kwargs.update(num_workers=num_workers, timeout=timeout, worker_init_fn=worker_init_fn)
            kwargs.update(multiprocessing_context=multiprocessing_context, prefetch_factor=prefetch_factor)
            super().__init__(dataset, persistent_workers=persistent_workers, **kwargs)
            return
        if sampler is not None or batch_sampler is not None:
            raise ArgumentError(
                "A Queue decides its own order, so its loader takes no sampler. "
                "Pass shard=True or subject_sampler to the Queue instead."
            )
        super().__init__(dataset, **kwargs)
        queue, engine = dataset, engine_of(dataset)  # The queue takes these options where it has none of its own.
        queue.num_workers = queue.num_workers or whole_number("num_workers", num_workers)
        queue.timeout = queue.timeout or timeout or None
        queue.multiprocessing_context = queue.multiprocessing_context or multiprocessing_context
        engine.worker_init_fn = engine.worker_init_fn or worker_init_fn
        engine.batch_size = max(engine.batch_size, batch_size or 1)
        if prefetch_factor is not None:
            engine.prefetch_factor = whole_number("prefetch_factor", prefetch_factor, 1)
        self.__dict__.update(sampler=EpochSampler(dataset), num_workers=dataset.num_workers)  # DataLoader forbids it.
        self.use_stateful_dataloader = True  # Accelerate then saves the loader's state with the rest.

    def __iter__(self) -> Iterator[Any]:
        if isinstance(self.dataset, Queue):
            return self._from_queue(self.dataset)
        batches: Iterator[Any] = super().__iter__()
        if self.device is None:
            return batches
        mover = Mover(self.device)
        return map(mover.receive, one_ahead(map(mover.send, batches)))

    @property
    def sampler(self) -> Any:
        """The loader's sampler. Fabric reads it when it would split TorchIO's queue, and so tells this one to split."""
        if isinstance(self.dataset, Queue):
            engine = engine_of(self.dataset)
            engine.framework = recognising.asking_for_sampler(engine.framework)
        return vars(self)["sampler"]

    @sampler.setter
    def sampler(self, value: Any) -> None:
        self.__dict__.update(sampler=value)

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Whether Accelerate must leave the loader as it is. It asks in `prepare`, and so tells the queue to split."""
        if not isinstance(self.dataset, Queue):
            return False
        if (prepared := accelerate.preparing()) is not None:
            self._take_from_accelerate(*prepared)
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        """Do nothing. Accelerate sets this on all that it has prepared."""

    def set_epoch(self, epoch: int) -> None:
        """Set the queue's epoch. Over any other dataset, set the sampler's epoch if it has one.

        Args:
            epoch: The epoch's number, 0 or more.
        """
        target = self.dataset if isinstance(self.dataset, Queue) else self.sampler
        if hasattr(target, "set_epoch"):
            target.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the queue's state, or an empty dict if the dataset is not a queue."""
        return self.dataset.state_dict() if isinstance(self.dataset, Queue) else {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the queue continue from a saved position.

        Args:
            state_dict: What `state_dict()` returned, on any rank.

        Raises:
            StateError: If it is damaged, or was saved with another dataset or other settings.
            ArgumentError: If the dataset is not a queue, and the state is not empty.
        """
        if isinstance(self.dataset, Queue):
            self.dataset.load_state_dict(state_dict)
        elif state_dict:
            raise ArgumentError("Only a loader over a patchq.Queue can load a state.")

    def _take_from_accelerate(self, framework: accelerate.Accelerate, device: torch.device | None) -> None:
        if not ((engine := engine_of(self.dataset)).is_split_by_user or self.dataset.evaluation):
            framework.require_plain_split()
        engine.framework = framework
        if self.device is None and device is not None:
            self.device = device
            self.pin_memory |= device.type == "cuda"

    def _from_queue(self, queue: Queue) -> Iterator[Any]:
        engine = engine_of(queue)
        batches = self._through_overrides(queue) if engine.overrides.any else self._batches(queue)
        if engine.framework is None:
            return batches

        def is_last(number: int) -> bool:
            return engine.clock().latest.is_complete or (engine.overrides.any and number == len(self))

        return engine.framework.tracked(batches, is_last, was_split=engine.is_split_by_user)

    def _after_batches(self, count: int) -> Iterable[Any] | None:
        """Return the rest of the epoch after its first `count` batches, for Accelerate's `skip_first_batches`."""
        if not isinstance(self.dataset, Queue):
            return None
        engine, batching = engine_of(self.dataset), Batching(self.batch_size or 1, self.drop_last)
        if count >= len(self) and self.dataset.epoch and engine.batches_left(batching) is None:  # It is over already.
            return []
        engine.skip_batches(count, batching)
        return self

    def _batches(self, queue: Queue, held: int | None = None, *, is_known: bool = False) -> Iterator[Any]:
        """Yield one pass. A mix says how many rows of the first batch it has `held` since the pass before."""
        pinned_for = self._pinning_device()
        own_collation = not is_stock_collation(self)
        stacked = self.batch_size is not None and not own_collation
        batching = Batching(self.batch_size or 1, self.drop_last, stacked, pinned_for if stacked else None, held)

        mover = None if self.device is None else Mover(self.device)
        send, has_workers = functools.partial(_send, pinned_for, mover), engine_of(queue).setup().workers > 0

        def stages(batches: Iterator[Batch]) -> Iterator[Batch]:
            if self.batch_size is None:
                batches = one_by_one(batches)
            if own_collation:
                batches = _each(self.collate_fn, batches)
            if pinned_for is not None and has_workers:
                batches = on_a_thread(send, batches)
            elif mover is not None:
                batches = one_ahead(_each(send, batches))
            elif pinned_for is not None:
                batches = _each(send, batches)
            if mover is not None:
                batches = _each(mover.receive, batches)
            return batches

        yield from engine_of(queue).begin_pass(batching, is_known=is_known).deliver(stages)

    def _through_overrides(self, queue: Queue) -> Iterator[Any]:
        """Yield batches through a subclass's methods, in the trainer's process. Nothing is made ahead of its turn."""

        def collated(items: Any) -> Any:
            are_subjects = all(isinstance(item, subjects.Subject) for item in items)
            return collate(items) if are_subjects and is_stock_collation(self) else self.collate_fn(items)

        def alone(item: Any) -> Any:
            return item if is_stock_collation(self) else self.collate_fn(item)

        collate_fn = alone if self.batch_size is None else collated
        # With a generator of its own, a loader draws nothing from the trainer's.
        options: dict[str, Any] = {"drop_last": self.drop_last, "generator": torch.Generator()}
        for batch in DataLoader(queue, self.batch_size, collate_fn=collate_fn, **options):
            yield self._delivered(batch)

    def _delivered(self, batch: Any) -> Any:
        """Pin and move a batch now. Tensors that are pinned or moved already stay as they are."""
        mover = None if self.device is None else Mover(self.device)
        batch = _send(self._pinning_device(), mover, batch)
        return batch if mover is None else mover.receive(batch)

    def _pinning_device(self) -> torch.device | None:
        if self.pin_memory and not torch.cuda.is_available():
            warnings.warn("pin_memory is set, but there is no CUDA device to pin memory for.", stacklevel=3)
            return None
        return pinning_device(self.device) if self.pin_memory else None


def _send(pinned_for: torch.device | None, mover: Mover | None, batch: Any) -> Any:
    """Pin a batch if `pinned_for` is given, and start its copy to the device if `mover` is given."""
    batch = batch if pinned_for is None else pinned(batch, pinned_for)
    return batch if mover is None else mover.send(batch)


def _each(convert: Callable[[Any], Any], batches: Iterator[Batch]) -> Iterator[Batch]:
    return (batch.converted(convert) for batch in batches)
