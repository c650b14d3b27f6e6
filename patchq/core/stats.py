"""Measure where a queue's time goes, and give advice."""

from __future__ import annotations

import io
import time
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from patchq.core import system
from patchq.core.visit_log import NO_ROOM, STAGES, VisitLog

_SHORT_WAIT = 0.05


@dataclass
class Tally:
    """The running totals of one pass, which `Stats` shows."""

    epoch: int = 0
    workers: int = 0
    cached: bool = False
    remedies: dict[str, str] = field(default_factory=dict)
    """Safe advice for each slow step of the dataset's transform, by the step's name."""
    log: VisitLog = field(default_factory=VisitLog)
    patches: int = 0
    batches: int = 0
    waited: float = 0.0
    fill: float = 0.0
    """The sum, over the batches, of the share of the buffer that was full."""
    began: float | None = None
    elapsed: float = 0.0

    def record(self, patches: int, asked_at: float, fill: float) -> None:
        """Count a batch that is being handed over now."""
        now = time.perf_counter()
        if self.began is None:
            self.began = asked_at
        self.elapsed = now - self.began
        self.waited += now - asked_at
        self.patches += patches
        self.batches += 1
        self.fill += fill


class Stats:
    """This rank's timings for one epoch: `Queue.stats`. `print()` shows a table, and `to_dict()` suits loggers.

    Attributes:
        steps: Each transform's seconds.
        advice: The one change that would help most.

    Example:
        >>> import patchq
        >>> queue = patchq.Queue(patchq.load_subjects("data_samples")[:2], 16, 4, patchq.ForegroundSampler(8))
        >>> patches = list(queue)
        >>> queue.stats.to_dict()["patches"]
        8
    """

    def __init__(self, tally: Tally | None = None) -> None:
        self._tally = tally or Tally()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self._tally) | {"log": vars(self._tally.log)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._tally = replace(Tally(**state), log=VisitLog(**state["log"]))

    def to_dict(self) -> dict[str, float]:
        """Return the figures as a flat dict of numbers. Shares are from 0 to 1."""
        elapsed = self._tally.elapsed or float("inf")
        return {
            "epoch": self._tally.epoch,
            "patches": self._tally.patches,
            "patches_per_second": self._tally.patches / elapsed,
            "wait_share": self._tally.waited / elapsed,
            "buffer_fill": self._tally.fill / max(1, self._tally.batches),
            "cache_hits": self._tally.log.visits["hit"],
            "cache_misses": self._tally.log.visits["miss"],
            "cache_hit_rate": self._tally.log.visits["hit"] / max(1, self._tally.log.visits.total()),
            "skipped_subjects": len(self._tally.log.skipped),
            **{f"{stage}_seconds": seconds for stage, seconds in self._tally.log.seconds.items()},
        }

    @property
    def steps(self) -> dict[str, dict[str, float]]:
        """The seconds of each step by its name, slowest first, under "transform" and "patch_transform"."""
        found: dict[str, dict[str, float]] = {"transform": {}, "patch_transform": {}}
        for (stage, name), seconds in sorted(self._tally.log.steps.items(), key=lambda item: -item[1]):
            found[stage][name] = seconds
        return found

    @property
    def advice(self) -> str:
        """The one change that would help most."""
        figures, seconds, visits = self.to_dict(), self._tally.log.seconds, self._tally.log.visits
        if not self._tally.patches:
            return "Nothing has been served yet."
        if figures["wait_share"] <= _SHORT_WAIT:
            return "The trainer hardly waits, so nothing needs to change."
        if visits["miss"] > visits["hit"]:
            return "The cache is still filling. Call queue.prepare() before training, or judge the next epoch."
        more = f"Raise num_workers from {self._tally.workers}, if there are cores to spare."
        if not system.HAS_WORKERS:
            more = "Run under WSL, where the queue can have workers."
        stage = max(STAGES, key=seconds.__getitem__)
        if stage == "read" and not self._tally.cached:
            return "Reading files takes longest. Set cache_dir."
        if stage in ("read", "transform") and visits[NO_ROOM]:
            return "The cache is full. Raise cache_limit, pass cache_compression=True, or shard with static=True."
        if stage in ("read", "transform") and self._tally.cached and visits["uncached"] > visits["hit"]:
            return "Most subjects bypass the cache. Fix the cause that the queue's warning gave."
        slowest = next(iter(self.steps.get(stage, ())), None)
        if stage == "transform" and slowest is not None:
            return f"The dataset's slowest step is {slowest}. {self._tally.remedies.get(slowest, more)}"
        if sum(seconds.values()) < self._tally.waited / 2 and self._tally.cached:
            return "The wait is mostly for copying patches. Keep cache_dir on a local disk, or use narrower dtypes."
        if slowest is not None:
            return f"The slowest step of patch_transform is {slowest}. {more}"
        return f"The {stage.replace('_', ' ')} stage takes longest. {more}"

    def __str__(self) -> str:
        figures = self.to_dict()
        rows = [
            ("patches", f"{self._tally.patches}"),
            ("patches a second", f"{figures['patches_per_second']:.1f}"),
            ("trainer waited", f"{figures['wait_share']:.1%}"),
            ("buffer fill", f"{figures['buffer_fill']:.0%}"),
            ("cache hits", f"{figures['cache_hits']} of {self._tally.log.visits.total()}"),
            ("cache hit rate", f"{figures['cache_hit_rate']:.0%}"),
            ("skipped subjects", f"{len(self._tally.log.skipped)}"),
        ]
        for stage, seconds in self._tally.log.seconds.items():
            rows.append((f"time in {stage.replace('_', ' ')}", f"{seconds:.2f} s"))
            rows += [(f"  {name}", f"{part:.2f} s") for name, part in self.steps.get(stage, {}).items()]
        return "\n".join([text_table([f"Epoch {self._tally.epoch}", ""], rows, right=[1]), self.advice])

    __repr__ = __str__


def text_table(headings: Sequence[str], rows: Sequence[Sequence[object]], right: Container[int] = ()) -> str:
    """Return a table as plain text, with the columns in `right` aligned to the right. Brackets stay brackets."""
    columns = (Column(heading, justify="right" if n in right else "left") for n, heading in enumerate(headings))
    table, text = Table(*columns, box=None, pad_edge=False), io.StringIO()
    for row in rows:
        table.add_row(*map(str, row))
    Console(file=text, width=200, markup=False, emoji=False, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines()) if rows else ""
