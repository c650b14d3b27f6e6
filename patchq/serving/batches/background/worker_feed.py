"""The feed of a queue with workers. It keeps the workers busy on later visits, and hands their patches over in order.

Each patch has a *place*: its number in the plan, counted on into the next epoch. The *horizon* is `max_length` places
after the last patch that left the buffer. Patches before the horizon count toward the buffer. Beyond it, each worker
may have only `prefetch` jobs. So memory is bounded, and the buffer fills for the next epoch while it drains.

A visit goes to the least busy worker. If there are downloads, the workers take turns instead, so that each can be told
its next visits long before there is room for their patches.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from patchq.core.errors import SubjectError
from patchq.core.records import Patch
from patchq.core.visit_log import VisitLog
from patchq.plan.visits import Visit, Visits
from patchq.serving.batches.background.jobs import CachedBoxes, Job, JobHandler
from patchq.serving.batches.background.pickling import Parcel
from patchq.serving.budget import LARGEST_JOB, Budget
from patchq.volumes.foresight import VISITS_AHEAD
from patchq.workers.pool import Pool, Ticket, WorkerOptions
from patchq.workers.producing import Services
from patchq.workers.slots import Slot, SlotNumbers

_FIRST_JOBS = 8  # Patches in a job, until the first patch has shown that the buffer fits in memory.
_BACKLOG = 64


@dataclass(eq=False)
class _SentJob:
    """A job that was sent to a worker, and later its result."""

    ticket: Ticket
    slots: list[Slot]
    patches: list[Patch] | CachedBoxes = field(default_factory=list)
    error: SubjectError | None = None
    log: VisitLog | None = None


@dataclass(eq=False)
class _Assignment:
    """A visit that has been given to a worker."""

    visit: Visit
    place: int
    """The place of the visit's first patch."""
    lane: _Lane
    sent: int = 0
    taken: int = 0
    jobs: deque[_SentJob] = field(default_factory=deque)


@dataclass(eq=False)
class _Lane:
    """The work that is assigned to one worker."""

    worker: int
    ends: deque[int] = field(default_factory=deque)
    """The end places of the worker's jobs that lie beyond the horizon."""
    partly_sent: _Assignment | None = None
    later_visits: tuple[Visit, ...] = ()
    """The visits that the worker will be given next, if that is known."""


class WorkerFeed:
    """A `Feed` over a pool of workers. While it waits for them it calls the `checkpoint` service, which may raise."""

    def __init__(self, handler: JobHandler, budget: Budget, options: WorkerOptions, services: Services) -> None:
        self._handler, self._budget, self._checkpoint = handler, budget, services.checkpoint
        self._pool, self._slots = Pool(handler, budget.workers, options, services.heartbeat), SlotNumbers()
        self._lanes = [_Lane(worker) for worker in range(budget.workers)]
        self._window, self._job_size = 0, min(budget.max_length, _FIRST_JOBS)
        self._expected: Visits | None = None
        self._unassigned: Iterator[Visit] = iter(())
        self._next_visits: deque[Visit] = deque()
        """The visits that have been taken from the unassigned ones, and wait for room."""
        self._foreseen = VISITS_AHEAD * budget.workers if handler.maker.source.foresight.has_downloads else 0
        self._turn = 0
        self._assigned: deque[_Assignment] = deque()
        self._running: list[_SentJob] = []
        self._arrived: deque[Patch] = deque()
        self._error: SubjectError | None = None
        """The error to raise after the patches that have arrived."""
        self._next_place = self._released = 0

    @property
    def ready(self) -> int:
        partly_sent = filter(None, (lane.partly_sent for lane in self._lanes))
        unsent = sum(len(assignment.visit.numbers) - assignment.sent for assignment in partly_sent)
        return self._next_place - self._released - unsent - sum(self._pool.loads)

    def start(self, visits: Visits) -> None:
        epoch = next((visit.epoch for visit in visits), None) if visits == self._expected else None
        self._cancel(job for one in self._assigned if one.visit.epoch != epoch for job in one.jobs)
        self._assigned = deque(one for one in self._assigned if one.visit.epoch == epoch)
        self._unassigned = itertools.islice(_with_patches(visits), len(self._assigned), None)
        self._expected, self._next_visits, self._arrived, self._error = None, deque(), deque(), None
        self._released = self._assigned[0].place if self._assigned else self._next_place
        for lane in self._lanes:
            lane.ends = deque(end for end in lane.ends if end > self._released)
            if lane.partly_sent not in self._assigned:
                lane.partly_sent = None
        self._dispatch()

    def expect(self, visits: Visits) -> None:
        self._expected = visits
        self._unassigned = itertools.chain(self._unassigned, _with_patches(visits))
        self._dispatch()

    def take(self, log: VisitLog) -> Patch:
        while not self._arrived:
            if self._error is not None:
                raise self._error
            self._receive(log)
        first = self._assigned[0]
        first.taken += 1
        if first.taken == len(first.visit.numbers):
            self._assigned.popleft()
        return self._arrived.popleft()

    def release(self) -> None:
        self._released += 1
        self._dispatch()

    def fill_buffer(self) -> None:
        self._window, self._job_size = self._budget.max_length, min(self._budget.max_length, LARGEST_JOB)

    def unfinished(self) -> Visit:
        first = self._assigned[0]
        return first.visit._replace(numbers=first.visit.numbers[first.taken :])

    def replace(self, visit: Visit) -> None:
        first, self._error = self._assigned[0], None
        self._cancel(first.jobs)
        first.jobs.clear()
        first.visit, first.place, first.sent, first.taken = visit, first.place + first.taken, 0, 0

    def keep_busy(self) -> bool:
        self._poll(block=False)
        return bool(self._running)

    def close(self) -> None:
        self._pool.close()

    def _receive(self, log: VisitLog) -> None:
        """Wait for the next job in the plan's order, and add its patches to those that have arrived."""
        self._poll(block=False)
        first = self._assigned[0]
        if not first.jobs:
            self._send(first)
        while not first.jobs[0].ticket.done:
            self._checkpoint()
            self._poll(block=True)
        job = first.jobs.popleft()
        request, patches, self._error = job.ticket.request, job.patches, job.error
        if job.log is not None:
            log.add(job.log)
        if not isinstance(patches, CachedBoxes):
            self._arrived += patches
        elif (crops := self._handler.maker.cached_patches(request.visit, *patches)) is not None:
            self._arrived += crops
        else:  # The entry has gone since.
            first.jobs.appendleft(self._submit(first.lane, request._replace(boxes_suffice=False), job.slots))

    def _poll(self, block: bool) -> None:
        self._pool.poll(block)
        self._open_answers()
        self._dispatch()

    def _open_answers(self) -> None:
        answered = [job for job in self._running if job.ticket.done]
        self._running = [job for job in self._running if not job.ticket.done]
        for job in answered:
            self._open_answer(job)

    def _open_answer(self, job: _SentJob) -> None:
        """Unpack an answer at once, because each packed answer may hold its own copy of a shared array."""
        answer, job.ticket.answer, job.error = job.ticket.answer, None, job.ticket.error
        if answer is None:
            return
        job.error, job.log = answer.error, answer.log
        if isinstance(answer.patches, CachedBoxes):
            job.patches = answer.patches
        elif isinstance(answer.patches, Parcel):
            try:
                job.patches = self._handler.unpack(job.ticket.request, answer.patches, self._pool.slots, job.slots)
            except SubjectError as error:
                job.error = error

    def _cancel(self, jobs: Iterable[_SentJob]) -> None:
        unwanted = set(jobs)
        self._pool.cancel(job.ticket for job in unwanted)
        self._running = [job for job in self._running if job not in unwanted]
        self._open_answers()  # Others may have come in meanwhile.

    def _dispatch(self) -> None:
        """Send every job that there is room for."""
        for lane in self._lanes:
            while lane.ends and lane.ends[0] <= self._horizon:
                lane.ends.popleft()
            self._send_more(lane)
        while visit := self._next_visit():
            end, count = self._next_place + min(len(visit.numbers), self._job_size), len(self._lanes)
            lanes = [self._lanes[self._turn % count]] if self._foreseen else self._lanes
            if not (idle := [lane for lane in lanes if lane.partly_sent is None and self._has_room(lane, end)]):
                return
            lane = min(idle, key=lambda lane: self._pool.loads[lane.worker])
            lane.later_visits, self._turn = tuple(self._next_visits)[count::count], self._turn + 1
            lane.partly_sent = _Assignment(self._next_visits.popleft(), self._next_place, lane)
            self._assigned.append(lane.partly_sent)
            self._next_place += len(lane.partly_sent.visit.numbers)
            self._send_more(lane)

    def _next_visit(self) -> Visit | None:
        if (lacking := 1 + self._foreseen - len(self._next_visits)) > 0:
            self._next_visits += itertools.islice(self._unassigned, lacking)
        return self._next_visits[0] if self._next_visits else None

    @property
    def _horizon(self) -> int:
        return self._released + self._window

    def _has_room(self, lane: _Lane, end: int) -> bool:
        allowed = end <= self._horizon or len(lane.ends) < self._budget.prefetch
        return allowed and self._pool.backlog(lane.worker) < _BACKLOG

    def _send_more(self, lane: _Lane) -> None:
        while (assignment := lane.partly_sent) and self._has_room(lane, assignment.place + self._job_end(assignment)):
            self._send(assignment)

    def _job_end(self, assignment: _Assignment) -> int:
        return min(assignment.sent + self._job_size, len(assignment.visit.numbers))

    def _send(self, assignment: _Assignment) -> None:
        """Send a visit's next job."""
        visit, lane, end = assignment.visit, assignment.lane, self._job_end(assignment)
        numbers, is_last = visit.numbers[assignment.sent : end], end == len(visit.numbers)
        slots = [self._slots.take() for _ in numbers]
        job = Job(visit._replace(numbers=numbers), [slot.number for slot in slots], not assignment.sent, is_last)
        assignment.jobs.append(self._submit(lane, job, slots))
        assignment.sent = end
        if lane.partly_sent is assignment:
            if assignment.place + end > self._horizon:
                lane.ends.append(assignment.place + end)
            if is_last:
                lane.partly_sent = None

    def _submit(self, lane: _Lane, job: Job, slots: list[Slot]) -> _SentJob:
        self._running.append(
            _SentJob(self._pool.submit(lane.worker, job._replace(later_visits=lane.later_visits), len(slots)), slots)
        )
        return self._running[-1]


def _with_patches(visits: Visits) -> Iterator[Visit]:
    return (visit for visit in visits if visit.numbers)
