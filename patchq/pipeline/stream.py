"""The patch buffer: patches come in plan order, and leave in the schedule's mixed order."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from patchq.errors import SubjectError, error_like
from patchq.pipeline.feed import LocalFeed
from patchq.pipeline.worker_feed import Held, WorkerFeed
from patchq.plan.planner import stand_ins
from patchq.plan.schedule import Schedule, Visit
from patchq.stats import Stats

Feed = LocalFeed | WorkerFeed


class Skipper:
    """`on_error="skip"`: finds a stand-in for each visit that fails in one epoch."""

    def __init__(self, schedule: Schedule, stats: Stats, warn: Callable[[str, object], None]) -> None:
        self._planned = sorted({visit.subject for visit in schedule.visits if visit.numbers})
        self._failed, self._warn = stats._skipped, warn
        self._candidates: Iterator[Visit] = iter(())
        self._tried: tuple[int, ...] | None = None

    def stand_in(self, visit: Visit, error: SubjectError) -> Visit:
        self._failed.add(visit.subject)
        if 2 * len(self._failed) > len(self._planned):
            raise error_like(
                SubjectError,
                type(error),
                f"{len(self._failed)} of this rank's {len(self._planned)} subjects have failed, which is over half "
                f"and too many to skip. Run queue.check() to list every problem. The last: {error}",
            ) from error
        self._warn(f"Skipping a subject. Other subjects fill its places. {error}", ("skipped", visit.subject))
        if visit.key != self._tried:
            self._candidates = stand_ins(visit, self._planned)
        chosen = next(other for other in self._candidates if other.subject not in self._failed)
        self._tried = chosen.key
        return chosen._replace(numbers=visit.numbers)


class Stream:
    """One schedule's patches, from any point in it."""

    def __init__(self, feed: Feed, schedule: Schedule, delivered: int, ahead: list[Visit]) -> None:
        visits, self._arrivals, self._departures = schedule.after(delivered)
        self.buffer: dict[int, Held] = {}
        feed.start(visits, ahead)

    def pop(self, take: Callable[[], Held]) -> Held:
        """Take no more than the next patch needs, so that it never waits for the whole buffer."""
        place = next(self._departures)
        while place not in self.buffer:
            self.buffer[next(self._arrivals)] = take()
        return self.buffer.pop(place)
