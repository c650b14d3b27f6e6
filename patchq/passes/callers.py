"""Read the call stack, to learn what loaders and frameworks know and do not pass on.

Each function here has a test against the real framework. If one stops recognising its caller, the queue behaves as it
does for any unknown caller.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator
from types import FrameType

from patchq.errors import ArgumentError
from patchq.workers.process import in_a_loaders_worker


def outer_batching(queue: object) -> tuple[int, bool]:
    """Return the `batch_size` and `drop_last` of a stock loader that is fetching from `queue`.

    Without them, the loader's first batch would look like several steps of a pass, and not like a peek.
    """
    for frame in _frames("torch.utils.data._utils.fetch", depth=8):
        fetcher, indices = frame.f_locals.get("self"), frame.f_locals.get("possibly_batched_index")
        if fetcher is not None and isinstance(indices, list):
            return len(indices), bool(fetcher.drop_last) and fetcher.dataset is queue
    return 1, False


def refuse_outer_workers() -> None:
    if in_a_loaders_worker():
        raise ArgumentError(
            "The loader around a Queue must have num_workers=0, or each of its workers would serve its own copy of "
            "the queue. Give num_workers to the Queue, or use patchq.SubjectsLoader, which passes it on."
        )


def refuse_second_split() -> None:
    for frame in _frames("accelerate.data_loader", depth=20):
        if type(frame.f_locals.get("self")).__name__ in ("IterableDatasetShard", "DataLoaderDispatcher"):
            raise ArgumentError(
                "Accelerate is splitting a queue that is already split over the ranks, which would lose most of the "
                "epoch. Pass a patchq.SubjectsLoader to accelerator.prepare(): it is left as it is."
            )


def called_by_getitem(queue: object) -> bool:
    """Tell whether a subclass's `__getitem__` is iterating over its own queue. The iterator must not call it back."""
    frames = _frames("", depth=4)
    return any(frame.f_code.co_name == "__getitem__" and frame.f_locals.get("self") is queue for frame in frames)


def called_by_fabric() -> bool:
    """Tell whether Fabric is setting the epoch. Its count rises with each peek, and is 0 again after a restart."""
    return any(frame.f_code.co_name == "__iter__" for frame in _frames("fabric.wrappers", depth=4))


def called_by_lightning() -> bool:
    """Tell whether Lightning's trainer is setting the epoch. It may then restart a short loader within the epoch."""
    return any(frame.f_code.co_name == "_set_sampler_epoch" for frame in _frames("utilities.data", depth=4))


def lightnings_training_step() -> int:
    """Return Lightning's step count if its trainer is asking a stock loader for a training batch, or else 0."""
    for frame in _frames("loops.training_epoch_loop", depth=30):
        trainer = getattr(frame.f_locals.get("self"), "trainer", None)
        if getattr(trainer, "training", False) and any(_frames("torch.utils.data._utils.fetch", depth=20)):
            return int(getattr(trainer, "global_step", 0))
    return 0


def _frames(module: str, depth: int) -> Iterator[FrameType]:
    def stack(frame: FrameType | None) -> Iterator[FrameType]:
        while frame is not None:
            yield frame
            frame = frame.f_back

    for frame in itertools.islice(stack(sys._getframe(1)), depth + 2):
        if frame.f_globals.get("__name__", "").endswith(module):
            yield frame
