"""Worker processes that answer in order, and are replaced when they die or hang."""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
import os
import pickle
import signal
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Any

import torch

from patchq.core.errors import SubjectError, error_like
from patchq.workers import starting
from patchq.workers.process import Handler, Message, WorkerSetup, work
from patchq.workers.slots import Slots

logger = logging.getLogger("patchq")

_GRACE = 5.0  # For work that is no longer wanted to end by itself.


@dataclass(frozen=True)
class WorkerOptions:
    """The start method of the workers, their time limit, and the function that each worker calls first."""

    context: Any = None
    timeout: float | None = None
    init: Callable[[int], None] | None = None
    seed: int = 0
    dataset: Any = None
    """The dataset that `get_worker_info()` reports in a worker, together with the seed."""


@dataclass(eq=False)
class Ticket:
    """A request, and later its answer or its error."""

    number: int
    request: Any
    weight: int
    done: bool = False
    answer: Any = None
    error: SubjectError | None = None
    cancelled_at: float | None = None
    deaths: int = 0
    timeouts: int = 0

    def finish(self, answer: Any) -> None:
        """Store the answer, which may be an error."""
        self.done = True
        self.answer, self.error = (None, answer) if isinstance(answer, SubjectError) else (answer, None)

    def result(self) -> Any:
        """Return the answer of a ticket that is done, or raise its error."""
        if self.error is not None:
            raise self.error
        return self.answer


class _Worker(starting.Child):
    """One worker process, and the tickets that it has not answered."""

    def __init__(self, context: Any, number: int, setup: WorkerSetup, slots: Slots) -> None:
        self.has_imported = is_forked = context.get_start_method() == "fork"
        super().__init__(context, f"patchq-{number}", work, number, setup if is_forked else None, slots)
        self.tickets: deque[Ticket] = deque()
        self.ready, self.false_starts, self.waits_logged = False, 0, 0
        self.since = time.monotonic()
        """When the worker began to start, or began the work on its first ticket."""

    def send(self, message: bytes) -> None:
        with contextlib.suppress(OSError):  # If it has died, the next poll finds out.
            self.connection.send_bytes(message)

    def end(self) -> int:
        if self.process.is_alive():
            with contextlib.suppress(OSError):  # It may not lead its group yet.
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()
        return self.close()


class Pool:
    """Runs a handler in worker processes. The caller chooses the worker for each request."""

    def __init__(
        self, handler: Handler, size: int, options: WorkerOptions, heartbeat: Callable[[float], None] = lambda _: None
    ) -> None:
        """Start the workers. Before each wait, `heartbeat` is called with any extra seconds that a start may take."""
        self._handler, self._timeout, self._heartbeat = handler, options.timeout, heartbeat
        self._context = starting.context_of(options.context)
        self._setup = WorkerSetup(handler, options.init, size, options.seed, options.dataset, torch.get_default_dtype())
        self._numbers = itertools.count()
        pickled = self._pickled()
        self.slots = Slots()
        self.loads = [0] * size
        """The total weight of each worker's unanswered tickets."""
        self._workers: list[_Worker] = []
        self.close = weakref.finalize(self, _shut_down, os.getpid(), self._workers, self.slots)
        try:
            self._workers.extend(map(self._start, range(size)))
            for worker in self._workers:
                self._send_first(worker, pickled)
        except BaseException:
            self.close()
            raise

    def backlog(self, worker: int) -> int:
        return len(self._workers[worker].tickets)

    def submit(self, number: int, request: Any, weight: int = 1) -> Ticket:
        ticket, worker = Ticket(next(self._numbers), request, weight), self._workers[number]
        if not worker.tickets:
            worker.since = time.monotonic()
        worker.tickets.append(ticket)
        self.loads[number] += weight
        worker.send(pickle.dumps((ticket.number, request)))
        return ticket

    def cancel(self, tickets: Iterable[Ticket]) -> None:
        """Cancel these tickets, and return once no worker can write to their slots."""
        pending = [ticket for ticket in tickets if not ticket.done]
        for ticket in pending:
            ticket.cancelled_at = time.monotonic()
        for worker in self._workers:
            if numbers := [ticket.number for ticket in worker.tickets if ticket.cancelled_at is not None]:
                worker.send(pickle.dumps((None, numbers)))
        while not all(ticket.done for ticket in pending):
            self.poll(block=True)

    def poll(self, block: bool) -> None:
        """Receive the workers' messages, and replace the workers that have died or passed the timeout."""
        self._heartbeat(0)
        if not (block or any(self.loads)):
            return
        spoken = wait([worker.connection for worker in self._workers], 0.1 if block else 0)
        for number, worker in enumerate(self._workers):
            try:
                while worker.connection in spoken:
                    self._handle_message(number, pickle.loads(worker.connection.recv_bytes()))
                    if not (worker.tickets and worker.connection.poll()):
                        break
            except (EOFError, OSError):
                self._handle_death(number)
                continue
            if block and worker.connection not in spoken and not worker.connection.poll():
                self._watch(number)

    def _handle_message(self, number: int, message: Message) -> None:
        worker = self._workers[number]
        if message.kind == "failed":
            raise starting.failed_start(message.body)
        if message.kind == "answer":
            self._finish_ticket(number, message.body)
        if message.kind != "loaded":
            worker.ready, worker.false_starts = True, 0
        worker.has_imported, worker.waits_logged = True, 0
        worker.since = max(worker.since, message.sent_at)

    def _finish_ticket(self, number: int, answer: Any) -> None:
        ticket = self._workers[number].tickets.popleft()
        ticket.finish(answer)
        self.loads[number] -= ticket.weight

    def _watch(self, number: int) -> None:
        worker = self._workers[number]
        if not worker.process.is_alive():  # A child of its own can hold its pipe open.
            return self._handle_death(number)
        if not worker.tickets:
            return None
        ticket, now = worker.tickets[0], time.monotonic()
        if worker.ready and ticket.cancelled_at is not None and now - max(ticket.cancelled_at, worker.since) > _GRACE:
            worker.end()
            self._replace(number)
        elif now - worker.since > (self._timeout or math.inf) + (0 if worker.has_imported else starting.IMPORT_TIME):
            self._time_out(number)
        elif now - worker.since > starting.LONG_WAIT * (worker.waits_logged + 1):
            worker.waits_logged += 1
            logger.warning(
                "Waiting for worker %d (pid %d), which has spent %.0f s on %s. Set timeout to limit this.",
                *(number, worker.process.pid, now - worker.since),
                self._handler.name(ticket.request) if worker.ready else "starting",
            )
        return None

    def _time_out(self, number: int) -> None:
        worker = self._workers[number]
        worker.end()
        if not worker.ready:
            worker.false_starts += 1
            if worker.false_starts >= starting.MOST_TIMEOUTS:
                raise starting.slow_start(self._timeout)
            logger.warning("Worker %d did not start within the timeout. Trying again in a new one.", number)
            return self._replace(number)
        worker.tickets[0].timeouts += 1
        cause, fix = f"It exceeded the timeout of {self._timeout:g} s", "Check its storage, or raise timeout."
        self._retry(number, worker.tickets[0].timeouts, starting.MOST_TIMEOUTS, TimeoutError, cause, fix)

    def _handle_death(self, number: int) -> None:
        worker = self._workers[number]
        worker.process.join(1)
        code = worker.end()
        if not worker.ready:
            worker.false_starts += 1
            if worker.false_starts >= starting.MOST_DEATHS:
                raise starting.died_starting(code)
        if not (worker.ready and worker.tickets):
            return self._replace(number)
        worker.tickets[0].deaths += 1
        fix = "The system may be out of memory." if code == -signal.SIGKILL else "Convert or remove its files."
        cause = f"Its worker ended with {starting.describe_exit(code)}"
        self._retry(number, worker.tickets[0].deaths, starting.MOST_DEATHS, RuntimeError, cause, fix)

    def _retry(self, number: int, tries: int, limit: int, kind: type[Exception], cause: str, fix: str) -> None:
        name = self._handler.name(self._workers[number].tickets[0].request)
        if tries >= limit:
            self._finish_ticket(number, error_like(SubjectError, kind, f"{name}: {cause}, {tries} times. {fix}"))
        else:
            logger.warning("%s: %s. Trying again in a new worker.", name, cause)
        self._replace(number)

    def _replace(self, number: int) -> None:
        old = self._workers[number]
        for ticket in old.tickets:
            ticket.done = ticket.cancelled_at is not None
        new = self._workers[number] = self._start(number)
        new.false_starts = old.false_starts
        new.tickets.extend(ticket for ticket in old.tickets if not ticket.done)
        self.loads[number] = sum(ticket.weight for ticket in new.tickets)
        self._send_first(new, self._pickled())
        for ticket in new.tickets:
            new.send(pickle.dumps((ticket.number, ticket.request)))

    def _start(self, number: int) -> _Worker:
        self._heartbeat(starting.time_to_start(self._timeout))
        return _Worker(self._context, number, self._setup, self.slots)

    def _send_first(self, worker: _Worker, pickled: bytes) -> None:
        self._heartbeat(starting.time_to_start(self._timeout))
        worker.send_first(pickled, self._timeout)

    def _pickled(self) -> bytes:
        return starting.pickled_for(self._context, self._setup, self._handler.user_objects)


def _shut_down(owner: int, workers: list[_Worker], slots: Slots) -> None:
    if os.getpid() != owner:
        return
    for worker in workers:
        if not worker.connection.closed:
            worker.end()
    slots.close()
