"""Where the time goes, and what to do about it."""

from __future__ import annotations

import contextlib
import io
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from rich.console import Console
from rich.table import Table

STAGES = ("read", "transform", "sample", "patch_transform")

_WELL_FED = 0.05


@dataclass
class Metrics:
    """What a worker reports beside its patches."""

    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(STAGES, 0.0))
    visits: Counter[str] = field(default_factory=Counter)
    """Visits that were a cache "hit", a "miss", or "uncached"."""
    warnings: list[str] = field(default_factory=list)
    """For the trainer's process to give, once each, however many workers meet the cause."""

    @contextlib.contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        """Charge the block to `stage`, less what blocks inside it are charged."""
        start, charged = time.perf_counter(), sum(self.seconds.values())
        try:
            yield
        finally:
            self.seconds[stage] += time.perf_counter() - start - (sum(self.seconds.values()) - charged)

    def add(self, other: Metrics) -> None:
        for stage, seconds in other.seconds.items():
            self.seconds[stage] += seconds
        self.visits.update(other.visits)
        self.warnings += other.warnings


class Stats:
    """This rank's figures for the epoch last begun. `print()` shows a table, and `to_dict()` suits loggers."""

    def __init__(self, epoch: int = 0, workers: int = 0, cached: bool = False) -> None:
        self._epoch, self._workers, self._cached = epoch, workers, cached
        self._metrics = Metrics()
        self._skipped: set[int] = set()
        self._patches = self._batches = 0
        self._waited = self._fill = 0.0
        self._began: float | None = None
        self._elapsed = 0.0

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(
            {name.replace("_work", "_metrics") if name == "_work" else name: v for name, v in state.items()}
        )

    def _record(self, patches: int, asked_at: float, fill: float) -> None:
        now = time.perf_counter()
        if self._began is None:
            self._began = asked_at
        self._elapsed = now - self._began
        self._waited += now - asked_at
        self._patches += patches
        self._batches += 1
        self._fill += fill

    def to_dict(self) -> dict[str, float]:
        """The figures as a flat dict of numbers. Shares run from 0 to 1."""
        elapsed = self._elapsed or float("inf")
        return {
            "epoch": self._epoch,
            "patches": self._patches,
            "patches_per_second": self._patches / elapsed,
            "wait_share": self._waited / elapsed,
            "buffer_fill": self._fill / max(1, self._batches),
            "cache_hits": self._metrics.visits["hit"],
            "cache_misses": self._metrics.visits["miss"],
            "skipped_subjects": len(self._skipped),
            **{f"{stage}_seconds": seconds for stage, seconds in self._metrics.seconds.items()},
        }

    @property
    def advice(self) -> str:
        """The one change that would help most."""
        figures, seconds, visits = self.to_dict(), self._metrics.seconds, self._metrics.visits
        if not self._patches:
            return "Nothing has been served yet."
        if figures["wait_share"] <= _WELL_FED:
            return "The trainer is well fed. Nothing to change."
        if visits["miss"] > visits["hit"]:
            return "The cache is still filling. Call queue.prepare() before training, or judge the next epoch."
        more = f"Raise num_workers from {self._workers}, if there are cores to spare."
        stage = max(STAGES, key=seconds.__getitem__)
        if stage == "read" and not self._cached:
            return "Reading files takes longest. Set cache_dir."
        if stage == "transform" and not self._cached:
            return (
                "The dataset's transform takes longest. "
                "Set cache_dir for its fixed steps, and move its random steps to patch_transform."
            )
        if stage in ("read", "transform") and visits["uncached"] > visits["hit"]:
            return "Most subjects bypass the cache. Mend the cause that the queue's warning gave."
        if stage == "transform":
            return "The steps after the cached ones run on whole volumes. Move them to patch_transform."
        if sum(seconds.values()) < self._waited / 2 and self._cached:
            return "The wait is mostly for copying patches. Keep cache_dir on a local disk, or use narrower dtypes."
        return f"The {stage.replace('_', ' ')} stage takes longest. {more}"

    def __str__(self) -> str:
        figures = self.to_dict()
        table = Table(f"Epoch {self._epoch}", "", box=None, pad_edge=False)
        table.columns[1].justify = "right"
        table.add_row("patches", f"{self._patches}")
        table.add_row("patches a second", f"{figures['patches_per_second']:.1f}")
        table.add_row("trainer waited", f"{figures['wait_share']:.1%}")
        table.add_row("buffer fill", f"{figures['buffer_fill']:.0%}")
        table.add_row("cache hits", f"{figures['cache_hits']} of {self._metrics.visits.total()}")
        table.add_row("skipped subjects", f"{len(self._skipped)}")
        for stage, seconds in self._metrics.seconds.items():
            table.add_row(f"time in {stage.replace('_', ' ')}", f"{seconds:.2f} s")
        return f"{rendered(table)}\n{self.advice}"

    __repr__ = __str__


def rendered(table: Table) -> str:
    """A table as plain text. Brackets in a file's name stay brackets."""
    text = io.StringIO()
    Console(file=text, width=200, markup=False, emoji=False, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
