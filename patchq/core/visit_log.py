"""The log of what happened while some patches were made."""

from __future__ import annotations

import contextlib
import copy
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

STAGES = ("read", "transform", "sample", "patch_transform")
NO_ROOM = "no room"


@dataclass
class VisitLog:
    """The time that making some patches took, and the warnings that it gave. It travels with the patches."""

    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(STAGES, 0.0))
    visits: Counter[str] = field(default_factory=Counter)
    """The number of visits of each kind: a cache "hit", a "miss", "uncached", or `NO_ROOM` within the cache's limit."""
    warnings: list[str] = field(default_factory=list)
    """The warnings for the trainer's process to give. It gives each one once, however many workers report it."""
    skipped: dict[int, str] = field(default_factory=dict)
    """The subjects that were skipped, each with its warning."""
    reads: dict[Any, tuple[float, int | str | None, bool]] = field(default_factory=dict)
    """The files that workers have read, as `data.files.watching` notes them."""
    steps: dict[tuple[str, str], float] = field(default_factory=dict)
    """The part of a stage's seconds that each of its transforms took, by stage and name."""

    def take(self) -> VisitLog | None:
        """Return what has been gathered, or None if there is nothing, and start again from zero."""
        if not (self.visits or self.warnings or self.skipped or any(self.seconds.values())):
            return None
        gathered = copy.copy(self)
        vars(self).update(vars(VisitLog()))
        return gathered

    @contextlib.contextmanager
    def timing(self, stage: str, step: str | None = None) -> Iterator[None]:
        """Add the block's time to `stage`, and to `step` if given. Time that inner blocks have counted is left out."""
        start, charged = time.perf_counter(), sum(self.seconds.values())
        try:
            yield
        finally:
            own = time.perf_counter() - start - (sum(self.seconds.values()) - charged)
            self.seconds[stage] += own
            if step is not None:
                self.steps[stage, step] = self.steps.get((stage, step), 0) + own

    def add(self, other: VisitLog) -> None:
        for stage, seconds in other.seconds.items():
            self.seconds[stage] += seconds
        for key, seconds in other.steps.items():
            self.steps[key] = self.steps.get(key, 0) + seconds
        self.visits.update(other.visits)
        self.warnings += other.warnings
        self.skipped |= other.skipped
        for name, read in other.reads.items():  # The earlier of two is the one that may be stale.
            self.reads[name] = min(read, self.reads.get(name, read), key=lambda one: one[0])
