"""The second stage of the chain: patches enter in the plan's order, and leave in the schedule's shuffled order."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from patchq.core.records import Patch
from patchq.plan.schedule import DELIVERED, Remainder


class ShuffleBuffer:
    """Holds patches until their turn. It takes only as many as the next patch needs, so it never waits to be full."""

    def __init__(self, patches: Iterator[Patch], remainder: Remainder, release: Callable[[], None]) -> None:
        self._patches, self._arrivals, self._departures = patches, remainder.arrivals, remainder.departures
        self._held: dict[int, Patch] = {}
        self._release = release
        """The function to call for each patch that leaves."""

    def __len__(self) -> int:
        return len(self._held)

    def pop(self) -> Patch:
        place = next(self._departures)
        while place not in self._held:
            self._held[next(self._arrivals)] = next(self._patches)
            if self._held.pop(DELIVERED, None) is not None:
                self._release()
        self._release()
        return self._held.pop(place)
