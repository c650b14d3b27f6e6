"""The second stage: patches come in the plan's order, and leave in the schedule's mixed one."""

from __future__ import annotations

from collections.abc import Iterator

from patchq.plan.schedule import Remainder
from patchq.records import Patch


class ShuffleBuffer:
    """Takes no more patches than the next to leave needs, so that it never waits to be full."""

    def __init__(self, patches: Iterator[Patch], remainder: Remainder) -> None:
        self._patches, self._arrivals, self._departures = patches, remainder.arrivals, remainder.departures
        self._held: dict[int, Patch] = {}

    def __len__(self) -> int:
        return len(self._held)

    def pop(self) -> Patch:
        place = next(self._departures)
        while place not in self._held:
            self._held[next(self._arrivals)] = next(self._patches)
        return self._held.pop(place)
