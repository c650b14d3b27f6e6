"""`on_error="skip"`: replace a subject that fails with other subjects."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator

from patchq.core.errors import SubjectError, error_like
from patchq.core.visit_log import VisitLog
from patchq.plan.planner import stand_ins
from patchq.plan.schedule import Schedule
from patchq.plan.visits import Visit

_MOST_UNREACHABLE = 3  # Each has been tried for a minute, so skipping half of a dataset would take days.


class Skipper:
    """Chooses a replacement for each visit that fails in one epoch.

    The choice depends only on that visit, because a resumed run does not know of earlier failures.
    """

    def __init__(self, schedule: Schedule, failed: Iterable[int]) -> None:
        self._visits = schedule.visits
        self._failed = set(failed)
        self._candidates: Iterator[Visit] = iter(())
        self._last_key: tuple[int, ...] | None = None
        self._unreachable = 0

    @functools.cached_property
    def _planned(self) -> list[int]:
        return self._visits.subjects()

    def stand_in(self, visit: Visit, error: SubjectError, log: VisitLog) -> Visit:
        self._failed.add(visit.subject)
        if 2 * len(self._failed) > len(self._planned):
            raise error_like(
                SubjectError,
                type(error),
                f"{len(self._failed)} of this rank's {len(self._planned)} subjects have failed, which is over half "
                f"and too many to skip. Run queue.check() to list every problem. The last: {error}",
            ) from error
        is_again = visit.key == self._last_key
        self._unreachable = (self._unreachable * is_again + 1) * isinstance(error, ConnectionError)
        if self._unreachable == _MOST_UNREACHABLE:
            cause = f"{_MOST_UNREACHABLE} subjects in a row cannot be reached, so their storage is down."
            raise error_like(SubjectError, type(error), f"{cause} Resume when it is back. The last: {error}") from error
        log.skipped[visit.subject] = f"Skipping a subject. Other subjects are served in its place. {error}"
        if not is_again:  # Otherwise a stand-in has failed too, and the next one is due.
            self._candidates = stand_ins(visit, self._planned)
        chosen = next(self._candidates)
        self._last_key = chosen.key
        return chosen._replace(numbers=visit.numbers)
