"""Run a task over many requests, in workers that run ahead, and give the answers in order.

`prepare`, `check`, `Preprocess.fit`, `predict` and nnU-Net's trainer all work through this.
"""

from __future__ import annotations

import abc
import functools
import itertools
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from numpy.typing import NDArray

from patchq.core import system
from patchq.core.errors import SubjectError
from patchq.workers.pool import Pool, Ticket, WorkerOptions
from patchq.workers.slots import InSlot, Slots

Put = Callable[[Iterable[NDArray[Any]]], Iterator[InSlot | NDArray[Any]]]
"""Writes arrays into shared memory, and yields what `Slots.take` needs to read each one."""

_SLOT_STRIDE = 1 << 40  # An answer may hold a whole volume.
_MOST_WAITING = 2  # Requests for one worker. The others wait here, for whichever worker is free first.
_MOST_EXPECTED = 5  # The same, for a task that prepares for its next requests.


class Task(abc.ABC):
    """The work that is done for each request. Every worker has a copy."""

    looks_ahead = False
    """Whether `expect` saves time."""

    @abc.abstractmethod
    def make(self, request: Any, /) -> Any:
        """Return the answer to a request. A `SubjectError` fails only this request."""

    @abc.abstractmethod
    def name(self, request: Any, /) -> str:
        """Return the name of a request's subject, for messages."""

    def expect(self, requests: Sequence[Any], /) -> None:  # noqa: B027
        """Take note of the request that is about to be made, and of some that follow it in this process."""

    def user_objects(self) -> list[tuple[str, Any]]:
        """Return the user's objects in the task, with their names, to find the one that cannot be pickled."""
        return []

    def sent(self, answer: Any, put: Put, /) -> Any:
        """Return an answer as a worker sends it. A task can `put` its large arrays into shared memory here."""
        return answer


class OrderedMap:
    """Yields a finished `Ticket` for each request. A failure or a crash fails one ticket, and the others go on.

    Without workers, this process does the work when the ticket is asked for. The workers end with the last ticket.
    """

    def __init__(
        self,
        task: Task,
        requests: Iterable[Any],
        workers: int,
        options: WorkerOptions,
        *,
        ahead: int = 16,
        receive: Callable[[Any, Slots], Any] = lambda answer, _: answer,
        early: bool = False,
    ) -> None:
        """Start the workers. At most `ahead` answers for each worker are made before they are taken.

        `receive` undoes `task.sent`. If it is `early`, it runs on a thread while the caller uses the answer before.
        """
        self._task, self._requests, self._receive = task, enumerate(requests), receive
        self._listed = requests if isinstance(requests, Sequence) else ()
        self.workers = min(workers, operator.length_hint(requests, workers)) if system.HAS_WORKERS else 0
        self._window, self._tickets = ahead * self.workers, deque[Ticket]()
        self._pool = Pool(_Handler(task), self.workers, options) if self.workers else None
        self._helper = ThreadPoolExecutor(1, "patchq-receive") if early else None
        self._next_received: Future[None] | None = None
        self._run_ahead()

    def __iter__(self) -> OrderedMap:
        return self

    def __next__(self) -> Ticket:
        if self._pool is None:
            return self._made_here(*next(self._requests))
        if not self._tickets:
            raise StopIteration
        while not self._tickets[0].done:
            self._pool.poll(block=True)
            self._submit(self._pool)
        if self._next_received is None:
            self._take_in(self._tickets[0], self._pool.slots)
        else:
            self._next_received.result()
        ticket, self._next_received = self._tickets.popleft(), None
        self._run_ahead()
        return ticket

    def close(self) -> None:
        """End the workers, and drop the answers that have not been taken."""
        if self._helper is not None:
            self._helper.shutdown()
        if self._pool is not None:
            self._pool.close()
        self._tickets.clear()

    def _made_here(self, number: int, request: Any) -> Ticket:
        ticket = Ticket(number, request, 1)
        self._task.expect(self._listed[number : number + _MOST_EXPECTED])
        try:
            ticket.finish(self._task.make(request))
        except SubjectError as error:
            ticket.finish(error)
        return ticket

    def _run_ahead(self) -> None:
        if self._pool is None:
            return
        self._pool.poll(block=False)
        self._submit(self._pool)
        if not self._tickets:
            self.close()
        elif self._helper is not None and self._tickets[0].done:
            self._next_received = self._helper.submit(self._take_in, self._tickets[0], self._pool.slots)

    def _submit(self, pool: Pool) -> None:
        """Give each further request to the least busy worker. Workers that are equally busy take turns."""
        waiting = _MOST_EXPECTED if self._task.looks_ahead else _MOST_WAITING
        room = min(self._window - len(self._tickets), waiting * self.workers - sum(pool.loads))
        for number, request in itertools.islice(self._requests, room):
            turns = ((number + later) % self.workers for later in range(self.workers))
            self._tickets.append(pool.submit(min(turns, key=pool.backlog), (number % self._window, request)))

    def _take_in(self, ticket: Ticket, slots: Slots) -> None:
        """Read an answer out of its slot, which the next request may then use."""
        if ticket.error is None:
            ticket.answer = self._receive(ticket.answer, slots)


class _Handler:
    """Runs a task in a pool's worker. Each request comes with the number of a slot that no other request is using."""

    def __init__(self, task: Task) -> None:
        self._task = task

    def run(self, request: tuple[int, Any], slots: Slots, cancelled: Callable[[], bool]) -> Any:
        slot, own = request
        return self._task.sent(self._task.make(own), functools.partial(slots.put, slot * _SLOT_STRIDE))

    def expect(self, requests: Sequence[tuple[int, Any]]) -> None:
        self._task.expect([own for _, own in requests])

    def name(self, request: tuple[int, Any]) -> str:
        return self._task.name(request[1])

    def user_objects(self) -> list[tuple[str, Any]]:
        return self._task.user_objects()


def spare_cores() -> int:
    """Return the number of cores to use. It is at most 8, as a login node is shared and each worker holds a volume."""
    return min(8, system.usable_cores())
