"""Read several boxes of a slow store at the same time."""

from __future__ import annotations

import contextvars
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from patchq.core.voxels import Voxels
from patchq.data.files.stores.array_reader import StoredVoxels

T = TypeVar("T")
R = TypeVar("R")

_AT_ONCE, _MOST_BYTES = 8, 128 << 20
_LONG_WAIT = 0.005


def overlapped(read: Callable[[T], R], boxes: Iterable[T], images: Iterable[Voxels], size: int = 1) -> Iterator[R]:
    """Yield `read(box)` for each box in order. Each result takes `size` bytes, and comes from these `images`.

    Threads take over if the store is remote, or once a read has spent most of its time waiting.
    """
    stored, left = [image for image in images if isinstance(image, StoredVoxels)], iter(boxes)
    width = min(_AT_ONCE, _MOST_BYTES // size) if stored and all(one.allows_threads for one in stored) else 1
    if width <= 1:
        yield from map(read, left)
        return
    for box in () if any(one.is_remote for one in stored) else left:
        began, worked = time.perf_counter(), time.process_time()
        result = read(box)
        worked = time.process_time() - worked
        waited = time.perf_counter() - began - worked
        yield result
        if waited > max(_LONG_WAIT, 2 * worked):
            break
    # All reads of a round have ended before its first result is used, so no thread runs beside users' code or a fork.
    while some := list(itertools.islice(left, width)):
        with ThreadPoolExecutor(len(some), "patchq-boxes") as pool:
            reads = deque(pool.submit(contextvars.copy_context().run, read, box) for box in some)
        while reads:
            yield reads.popleft().result()
