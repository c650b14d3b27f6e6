"""The loader."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torchio as tio

from patchq.errors import ArgumentError, whole_number
from patchq.pipeline import callers
from patchq.pipeline.batch import collate
from patchq.pipeline.device import Mover, pinned
from patchq.queue import Queue
from patchq.sampling.crop import owned


class _EpochSampler:
    """What a loader over a queue has for a `sampler`, since that is where frameworks set the epoch."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue

    def __iter__(self) -> Iterator[None]:
        return itertools.repeat(None)

    def set_epoch(self, epoch: int) -> None:
        if not callers.called_by_fabric():
            self._queue.set_epoch(epoch)


class SubjectsLoader(tio.SubjectsLoader):  # type: ignore[misc]
    """A `DataLoader` with TorchIO's batch layout. `device` delivers the batches there, one copy ahead.

    Over a `Queue` it starts no workers of its own. `num_workers`, `timeout`, `worker_init_fn` and
    `multiprocessing_context` go to a queue that has none, and `prefetch_factor` sets the subjects in flight for
    each worker. Workers always persist, and `shuffle` changes nothing, as the queue decides the order.
    Over anything else it is `tio.SubjectsLoader`.
    """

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
            kwargs.update(shuffle=shuffle, sampler=sampler, batch_sampler=batch_sampler, num_workers=num_workers)
            kwargs.update(timeout=timeout, worker_init_fn=worker_init_fn, prefetch_factor=prefetch_factor)
            kwargs.update(multiprocessing_context=multiprocessing_context, persistent_workers=persistent_workers)
            super().__init__(dataset, **kwargs)
            return
        if sampler is not None or batch_sampler is not None:
            raise ArgumentError(
                "A Queue decides its own order, so its loader takes no sampler. "
                "Pass shard=True or subject_sampler to the Queue instead."
            )
        super().__init__(dataset, **kwargs)
        dataset.num_workers = dataset.num_workers or whole_number("num_workers", num_workers)
        dataset.timeout = dataset.timeout or timeout or None
        dataset.multiprocessing_context = dataset.multiprocessing_context or multiprocessing_context
        dataset._worker_init_fn = dataset._worker_init_fn or worker_init_fn
        if prefetch_factor is not None:
            dataset._prefetch_factor = whole_number("prefetch_factor", prefetch_factor, 1)
        self.__dict__.update(sampler=_EpochSampler(dataset), num_workers=dataset.num_workers)
        # Accelerate then leaves this loader whole, and saves its state with the rest.
        self._is_accelerate_prepared = self.use_stateful_dataloader = True

    def __iter__(self) -> Iterator[Any]:
        if isinstance(self.dataset, Queue):
            return self._batches(self.dataset)
        batches: Iterator[Any] = super().__iter__()
        return batches if self.device is None else _moved(batches, Mover(self.device))

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the queue, or else of a sampler that has one."""
        target = self.dataset if isinstance(self.dataset, Queue) else self.sampler
        if hasattr(target, "set_epoch"):
            target.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The queue's state. It is empty over any other dataset."""
        return self.dataset.state_dict() if isinstance(self.dataset, Queue) else {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if isinstance(self.dataset, Queue):
            self.dataset.load_state_dict(state_dict)
        elif state_dict:
            raise ArgumentError("Only a loader over a patchq.Queue can load a state.")

    def _batches(self, queue: Queue) -> Iterator[Any]:
        pin = self.pin_memory and torch.cuda.is_available()
        if self.pin_memory and not pin:
            warnings.warn("pin_memory is set, but there is no CUDA device to pin memory for.", stacklevel=2)
        mover = None if self.device is None else Mover(self.device)

        def gather(patches: Iterator[tio.Subject], count: int) -> Any:
            own_collation = self.collate_fn is not self._collate
            if self.batch_size is None:
                (batch,) = map(owned, patches)
                batch = self.collate_fn(batch) if own_collation else batch
            else:
                batch = self.collate_fn(list(map(owned, patches))) if own_collation else collate(patches, count, pin)
            batch = pinned(batch) if pin else batch
            return batch if mover is None else mover.send(batch)

        size = self.batch_size or 1
        batches = queue._begin(size, self.drop_last).serve(size, gather, early=mover is not None)
        yield from batches if mover is None else map(mover.receive, batches)


def _moved(batches: Iterator[Any], mover: Mover) -> Iterator[Any]:
    sent = itertools.chain(map(mover.send, batches), [None])
    for current, _ in itertools.pairwise(sent):
        assert current is not None
        yield mover.receive(current)
