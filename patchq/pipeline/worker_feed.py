"""Keeps the workers busy on the visits ahead, and hands their patches over in plan order.

Patches are numbered along the plan, through the end of the epoch and into the next. Those below the
*horizon*, `max_length` past the number delivered, are the buffer's. Beyond it, each worker may have only
`prefetch` jobs. So memory is bounded, and the buffer refills for the next epoch while it drains for this one.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import torchio as tio

from patchq.errors import SubjectError
from patchq.pipeline.jobs import Job, JobHandler
from patchq.plan.schedule import Visit
from patchq.stats import Metrics
from patchq.visits.maker import Boxes, Maker
from patchq.workers.pool import Options, Pool, Ticket

LARGEST_JOB = 256
_FIRST_JOBS = 8  # Patches a job, until one has shown that the buffer fits in memory.
_BACKLOG = 64


class Held(NamedTuple):
    """A borrowed patch, valid until it is released."""

    patch: tio.Subject
    slot: int | None
    mapped: bool
    """Whether it is a view of the cache, and so takes no memory."""


@dataclass(eq=False)
class _Task:
    visit: Visit
    start: int
    lane: _Lane
    sent: int = 0
    taken: int = 0
    tickets: deque[Ticket] = field(default_factory=deque)


@dataclass(eq=False)
class _Lane:
    worker: int
    ends: deque[int] = field(default_factory=deque)
    """Where its jobs beyond the horizon end."""
    open: _Task | None = None
    """The task that it has been sent only a part of."""


class WorkerFeed:
    reads_ahead = True

    def __init__(self, maker: Maker, workers: int, max_length: int, prefetch: int, options: Options) -> None:
        self._handler = JobHandler(maker)
        self._pool = Pool(self._handler, workers, options)
        self._lanes = [_Lane(worker) for worker in range(workers)]
        self._max_length, self._prefetch = max_length, prefetch
        self._window, self._job_size = 0, min(max_length, _FIRST_JOBS)
        self._waiting: deque[Visit] = deque()
        self._ahead: list[Visit] = []
        self._tasks: deque[_Task] = deque()
        self._arrived: deque[Held] = deque()
        self._error: SubjectError | None = None
        """What comes after the patches that have arrived."""
        self._free: list[int] = []
        self._made = self._assigned = self._released = 0

    @property
    def ready(self) -> int:
        """Patches that are made and not yet delivered."""
        return self._made - len(self._free) - sum(self._pool.loads)

    def start(self, visits: list[Visit], ahead: list[Visit]) -> None:
        """Turn to `visits`, keeping the work on them if they are what was read ahead."""
        epoch = visits[0].key[0] if visits and visits == self._ahead else None
        self._pool.cancel(t for task in self._tasks if task.visit.key[0] != epoch for t in task.tickets)
        self._tasks = deque(task for task in self._tasks if task.visit.key[0] == epoch)
        self._waiting = deque([*visits[len(self._tasks) :], *ahead])
        self._ahead, self._arrived, self._error = ahead, deque(), None
        self._released = self._tasks[0].start if self._tasks else self._assigned
        used = {slot for task in self._tasks for ticket in task.tickets for slot in ticket.request.slots}
        self._free = [slot for slot in reversed(range(self._made)) if slot not in used]
        for lane in self._lanes:
            lane.ends = deque(end for end in lane.ends if end > self._released) if self._tasks else deque()
            lane.open = lane.open if lane.open in self._tasks else None
        self._dispatch()

    def widen(self) -> None:
        """Start to fill the whole buffer."""
        self._window, self._job_size = self._max_length, min(self._max_length, LARGEST_JOB)

    def take(self, metrics: Metrics) -> Held:
        """The next patch in plan order. After a `SubjectError`, see `unfinished` and `replace`."""
        while not self._arrived:
            if self._error is not None:
                raise self._error
            self._receive(metrics)
        task = self._tasks[0]
        task.taken += 1
        if task.taken == len(task.visit.numbers):
            self._tasks.popleft()
        return self._arrived.popleft()

    def release(self, held: Held) -> None:
        assert held.slot is not None
        self._free.append(held.slot)
        self._released += 1
        self._dispatch()

    def unfinished(self) -> Visit:
        task = self._tasks[0]
        return task.visit._replace(numbers=task.visit.numbers[task.taken :])

    def replace(self, visit: Visit) -> None:
        """Let `visit` fill the places of the unfinished one."""
        task, self._error = self._tasks[0], None
        self._pool.cancel(task.tickets)
        while task.tickets:
            self._free += task.tickets.pop().request.slots
        task.visit, task.start, task.sent, task.taken = visit, task.start + task.taken, 0, 0

    def close(self) -> None:
        self._pool.close()

    def _receive(self, metrics: Metrics) -> None:
        self._pool.poll(block=False)
        self._dispatch()
        task = self._tasks[0]
        if not task.tickets:
            self._send(task)
        while not task.tickets[0].done:
            self._pool.poll(block=True)
            self._dispatch()
        ticket = task.tickets.popleft()
        slots, self._error = deque(ticket.request.slots), ticket.error or ticket.answer.error
        if (answer := ticket.answer) is not None:
            try:
                for patch in self._handler.unpack(ticket.request.visit, answer, self._pool.slots):
                    self._arrived.append(Held(patch, slots.popleft(), isinstance(answer.parcels, Boxes)))
            except SubjectError as error:
                self._error = error
            metrics.add(answer.metrics)
        self._free += slots

    def _dispatch(self) -> None:
        horizon = self._released + self._window
        for lane in self._lanes:
            while lane.ends and lane.ends[0] <= horizon:
                lane.ends.popleft()
            self._go_on(lane)
        while self._waiting:
            end = self._assigned + min(len(self._waiting[0].numbers), self._job_size)
            if not (idle := [lane for lane in self._lanes if lane.open is None and self._has_room(lane, end)]):
                return
            lane = min(idle, key=lambda lane: self._pool.loads[lane.worker])
            lane.open = task = _Task(self._waiting.popleft(), self._assigned, lane)
            self._tasks.append(task)
            self._assigned += len(task.visit.numbers)
            self._go_on(lane)

    def _has_room(self, lane: _Lane, end: int) -> bool:
        allowed = end <= self._released + self._window or len(lane.ends) < self._prefetch
        return allowed and self._pool.backlog(lane.worker) < _BACKLOG

    def _go_on(self, lane: _Lane) -> None:
        while (task := lane.open) and self._has_room(lane, task.start + self._job_end(task)):
            self._send(task)

    def _job_end(self, task: _Task) -> int:
        return min(task.sent + self._job_size, len(task.visit.numbers))

    def _send(self, task: _Task) -> None:
        end, lane = self._job_end(task), task.lane
        numbers, last = task.visit.numbers[task.sent : end], end == len(task.visit.numbers)
        job = Job(task.visit._replace(numbers=numbers), [self._slot() for _ in numbers], last)
        if (answer := self._handler.answer_here(job)) is not None:
            task.tickets.append(Ticket(-1, job, 0, done=True, answer=answer))
        else:
            task.tickets.append(self._pool.submit(lane.worker, job, len(numbers)))
        task.sent = end
        if lane.open is task:
            if task.start + end > self._released + self._window:
                lane.ends.append(task.start + end)
            lane.open = None if last else task

    def _slot(self) -> int:
        if self._free:
            return self._free.pop()
        self._made += 1
        return self._made - 1
