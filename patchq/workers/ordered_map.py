"""Run a handler over many subjects, in any order."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from patchq.core import system
from patchq.core.errors import SubjectError
from patchq.workers.pool import Pool, Ticket, WorkerOptions
from patchq.workers.process import Handler


def spare_cores() -> int:
    """Return the number of cores to use. It is at most 8, as a login node is shared and each worker holds a volume."""
    return min(8, system.usable_cores())


def map_in_workers(handler: Handler, requests: Sequence[Any], workers: int, options: WorkerOptions) -> Iterator[Ticket]:
    """Yield each request's ticket once it is done. A failure or a crash fails one ticket, and the others continue.

    Without workers, this process does the work.
    """
    if not (workers := min(workers, len(requests)) if system.HAS_WORKERS else 0):
        no_slots: Any = None  # These handlers answer by value.
        for number, request in enumerate(requests):
            ticket = Ticket(number, request, 1)
            try:
                ticket.finish(handler.run(request, no_slots, lambda: False))
            except SubjectError as error:
                ticket.finish(error)
            yield ticket
        return
    waiting, running = deque(requests), list[Ticket]()
    with contextlib.closing(Pool(handler, workers, options)) as pool:
        while waiting or running:
            while waiting and pool.loads[worker := min(range(workers), key=pool.backlog)] < 2:
                running.append(pool.submit(worker, waiting.popleft()))
            pool.poll(block=True)
            yield from (ticket for ticket in running if ticket.done)
            running = [ticket for ticket in running if not ticket.done]
