"""Each rank's epoch, in numbers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from rich.table import Table

from patchq.plan.schedule import Plan
from patchq.stats import rendered

_SHOWN = 12


@dataclass(frozen=True)
class RankEpoch:
    """What one rank serves in one epoch."""

    rank: int
    subjects: list[int]
    counts: list[int]
    patches: int
    steps: int


def rank_epoch(rank: int, plan: Plan, batch_size: int, drop_last: bool = False) -> RankEpoch:
    patches = sum(plan.counts)
    steps = patches // batch_size if drop_last else -(-patches // batch_size)
    return RankEpoch(rank, plan.subjects, plan.counts, patches, steps)


def ranks_table(ranks: Sequence[RankEpoch]) -> str:
    table = Table("rank", "subjects", "patches", "steps", "indices", box=None, pad_edge=False)
    for column in table.columns[:-1]:
        column.justify = "right"
    for one in ranks:
        indices = " ".join(map(str, one.subjects[:_SHOWN])) + (" ..." if len(one.subjects) > _SHOWN else "")
        table.add_row(*map(str, (one.rank, len(one.subjects), one.patches, one.steps)), indices)
    return rendered(table)
