"""Read the call stack, to learn what loaders and frameworks know and do not pass on.

Each use has a test against the real framework. If one stops recognising its caller, the queue behaves as it does for
any unknown caller.
"""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from patchq.core.errors import ArgumentError
from patchq.workers.process import in_a_loaders_worker


def caller(module: str, function: str | None, depth: int) -> dict[str, Any] | None:
    """Return the variables of the nearest of the last `depth` callers that is this function, or any in this module."""
    frame: FrameType | None = sys._getframe(1)
    for _ in range(depth + 1):
        if frame is None:
            break
        if function in (None, frame.f_code.co_name) and frame.f_globals.get("__name__", "").endswith(module):
            return dict(frame.f_locals)
        frame = frame.f_back
    return None


def outer_batching(queue: object) -> tuple[int, bool]:
    """Return the `batch_size` and `drop_last` of a stock loader that is fetching from `queue`.

    Without them, the loader's first batch would look like several steps of a pass, and not like a peek.
    """
    found = caller("torch.utils.data._utils.fetch", "fetch", depth=8) or {}
    if isinstance(indices := found.get("possibly_batched_index"), list):
        return len(indices), bool(found["self"].drop_last) and found["self"].dataset is queue
    return 1, False


def refuse_outer_workers() -> None:
    if in_a_loaders_worker():
        raise ArgumentError(
            "The loader around a Queue must have num_workers=0, or each of its workers would serve its own copy of "
            "the queue. Give num_workers to the Queue, or use patchq.SubjectsLoader, which passes it on. With "
            "Accelerate, call skip_first_batches on the accelerator."
        )


def called_by_getitem(queue: object) -> bool:
    """Tell whether a subclass's `__getitem__` is iterating over its own queue. The iterator must not call it back."""
    return (caller("", "__getitem__", depth=4) or {}).get("self") is queue
