"""Run a handler over many subjects, in any order."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from patchq import system
from patchq.workers.pool import Pool, Ticket, WorkerOptions
from patchq.workers.process import Handler


def spare_cores() -> int:
    """Return the number of cores to use. It is at most 8, as a login node is shared and each worker holds a volume."""
    return min(8, system.usable_cores())


def map_in_workers(handler: Handler, requests: Sequence[Any], workers: int, options: WorkerOptions) -> Iterator[Ticket]:
    """Yield each request's ticket once it is done. A crash fails only one ticket, and the others continue."""
    if not system.HAS_WORKERS:
        no_slots: Any = None  # These handlers answer by value.
        for number, request in enumerate(requests):
            yield Ticket(number, request, 1, done=True, answer=handler.run(request, no_slots, lambda: False))
        return
    workers = max(1, min(workers, len(requests)))
    pool, waiting = Pool(handler, workers, options), deque(requests)
    running: list[Ticket] = []
    try:
        while waiting or running:
            while waiting and pool.loads[worker := min(range(workers), key=pool.backlog)] < 2:
                running.append(pool.submit(worker, waiting.popleft()))
            pool.poll(block=True)
            yield from (ticket for ticket in running if ticket.done)
            running = [ticket for ticket in running if not ticket.done]
    finally:
        pool.close()
