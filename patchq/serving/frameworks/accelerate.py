"""Accelerate. Its `prepare` leaves a `SubjectsLoader` as it is, so the loader does what its own would do."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

from patchq.core.errors import ArgumentError
from patchq.plan.world import World
from patchq.serving.frameworks.base import Framework
from patchq.serving.frameworks.callers import caller


class Accelerate(Framework):
    """An accelerator that has prepared a loader over a queue."""

    def __init__(self, accelerator: Any) -> None:
        super().__init__(World(accelerator.process_index, accelerator.num_processes))
        self._accelerator = accelerator

    def require_plain_split(self) -> None:
        """Refuse the settings under which Accelerate would not give each process its own whole batches."""
        others = getattr(getattr(self._accelerator, "parallelism_config", None), "non_data_parallel_size", 1)
        if self.world is not None and (self._accelerator.split_batches or others > 1):
            raise ArgumentError(
                "The queue cannot follow Accelerate's split_batches or its model parallelism. Pass shard=True or a "
                "patchq.World to the queue, and give the loader the batch size of one process."
            )

    def tracked(self, batches: Iterator[Any], is_last: Callable[[int], bool], *, was_split: bool) -> Iterator[Any]:
        """Yield the batches, and mark the last, which ends a gradient accumulation.

        If the queue `was_split` before `prepare`, a schedule that steps once for each process is refused.
        """
        state, status, steps = self._accelerator.gradient_state, _LoaderStatus(), self._fast_schedules()
        state._add_dataloader(status)
        try:
            for number, batch in enumerate(batches, 1):
                if was_split and number > 1 and self._fast_schedules() != steps:
                    raise ArgumentError(
                        f"Accelerate steps a prepared scheduler {self._accelerator.num_processes} times a batch, "
                        "because it expects prepare() to shorten the loader. This queue's length was one rank's "
                        "already, so the schedule would end too early. Build the accelerator with "
                        "step_scheduler_with_optimizer=False, or remove shard and subject_sampler and let it split."
                    )
                status.end_of_dataloader = is_last(number)
                yield batch
        finally:
            state._remove_dataloader(status)

    def _fast_schedules(self) -> list[int]:
        """Return the step count of each prepared scheduler that steps once for each process."""
        schedulers = self._accelerator._schedulers if self.world is not None else ()
        is_fast = (one for one in schedulers if getattr(one, "step_with_optimizer", False) and not one.split_batches)
        return [getattr(one.scheduler, "last_epoch", 0) for one in is_fast]


class _LoaderStatus:
    """What Accelerate reads of the loader that is being iterated."""

    end_of_dataloader = False
    remainder = 0


def preparing() -> tuple[Accelerate, Any] | None:
    """If an accelerator is preparing the caller's loader, return the framework and the device for the batches."""
    if (found := caller("accelerate.accelerator", "prepare_data_loader", depth=3)) is None:
        return None
    accelerator, places = found["self"], found["device_placement"]
    if "skip_first_batches" not in vars(accelerator):
        accelerator.skip_first_batches = functools.partial(_skip_first_batches, accelerator.skip_first_batches)
    is_placed = (accelerator.device_placement if places is None else places) and accelerator.device.type != "cpu"
    return Accelerate(accelerator), accelerator.device if is_placed else None


def refuse_stock_loader(*, is_split: bool) -> None:
    """Refuse the loaders that Accelerate builds around a queue, where they would lose patches."""
    kind = None
    if found := caller("accelerate.data_loader", None, depth=21):
        kind = type(loader := found.get("self")).__name__
        if getattr(loader, "skip_batches", 0) and kind == "SkipDataLoader":
            raise ArgumentError(
                "A loaded state has skipped the finished batches already, and skip_first_batches would skip as many "
                "again. Call accelerator.skip_first_batches(loader, n), which knows that, or use the loader as it is."
            )
    if kind == "IterableDatasetShard" or (kind == "DataLoaderDispatcher" and is_split):
        raise ArgumentError(
            "Accelerate is splitting a queue by dropping patches, which would lose a part of each epoch. Pass a "
            "patchq.SubjectsLoader to accelerator.prepare(): its queue is split by subjects."
        )


def _skip_first_batches(original: Callable[..., Any], dataloader: Any, num_batches: int = 0) -> Any:
    rest = dataloader._after_batches(num_batches) if hasattr(dataloader, "_after_batches") else None
    return original(dataloader, num_batches) if rest is None else rest
