"""Summarise each rank's epoch in numbers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from patchq.core.errors import first_few
from patchq.core.pickles import held_in_pickles
from patchq.core.stats import text_table
from patchq.plan.schedule import Plan


@held_in_pickles
@dataclass(frozen=True)
class RankEpoch:
    """The subjects, patches and steps of one rank in one epoch."""

    rank: int
    subjects: list[int]
    counts: list[int]
    patches: int
    steps: int


@held_in_pickles
@dataclass(frozen=True)
class MixedRankEpoch(RankEpoch):
    """One rank's epoch of a mix. Its `subjects` are numbered as if the sources were one `ConcatDataset`."""

    sources: dict[str, RankEpoch]


def rank_epoch(rank: int, plan: Plan, batch_size: int, drop_last: bool = False) -> RankEpoch:
    patches = sum(plan.counts)
    steps = patches // batch_size if drop_last else -(-patches // batch_size)
    return RankEpoch(rank, plan.subjects, plan.counts, patches, steps)


def ranks_table(ranks: Sequence[RankEpoch]) -> str:
    rows = [(one.rank, len(one.subjects), one.patches, one.steps, first_few(one.subjects, 12, " ")) for one in ranks]
    return text_table(["rank", "subjects", "patches", "steps", "indices"], rows, right=range(4))
