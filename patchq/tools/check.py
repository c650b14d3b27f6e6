"""Preflight: every problem of a dataset at once, and what a run on it will take."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from tqdm.auto import tqdm

from patchq.adapter.steps import faults_on_patches
from patchq.machine import pretty_size
from patchq.pipeline.setup import Setup
from patchq.plan.position import Position
from patchq.plan.schedule import Plan, Visit
from patchq.plan.world import World
from patchq.tools.examine import Examiner, Findings
from patchq.tools.ranks import RankEpoch, rank_epoch, ranks_table
from patchq.voxels import dimensions
from patchq.workers.chores import run_all, spare_cores


@dataclass(frozen=True)
class Problem:
    """One thing that is wrong, with a subject or with the whole run."""

    kind: str
    subject: int | None
    files: list[str]
    message: str

    def __str__(self) -> str:
        who = "" if self.subject is None else f"Subject {self.subject}"
        files = f" ({', '.join(self.files)})" if self.files else ""
        return f"{self.kind}: {who}{files}\n    {self.message}"


@dataclass(frozen=True, repr=False)
class Report:
    """What `Queue.check` found. `print()` shows all of it, and `to_dict()` gives it as JSON types.

    Attributes:
        ok: Whether there are no problems.
        num_subjects: How many subjects were read.
        problems: Each has a `kind`, a `subject`, its `files` and a `message`.
        ranks: Each rank's `rank`, `subjects`, `counts`, `patches` and `steps`.
        memory_bytes: The bound on one rank's patches.
        cache_bytes: About how much disk a cache would take.

    Example:
        >>> import patchq
        >>> queue = patchq.Queue(patchq.load_subjects("data_samples")[:2], 16, 4, patchq.ForegroundSampler(8))
        >>> report = queue.check()  # doctest: +ELLIPSIS
        rank...No problems in 2 subjects.
        >>> report.ok, report.ranks[0].patches
        (True, 8)
    """

    num_subjects: int
    problems: list[Problem]
    ranks: list[RankEpoch]
    memory_bytes: int
    cache_bytes: int

    @property
    def ok(self) -> bool:
        return not self.problems

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **dataclasses.asdict(self)}

    def __repr__(self) -> str:
        count = len(self.problems)
        return f"{count or 'No'} problem{'' if count == 1 else 's'} in {self.num_subjects} subjects."

    def __str__(self) -> str:
        sizes = (
            f"Patch memory on each rank: up to {pretty_size(self.memory_bytes)}.\n"
            f"Disk for a cache: about {pretty_size(self.cache_bytes)}."
        )
        parts = ["\n".join(map(str, self.problems)), ranks_table(self.ranks), sizes, repr(self)]
        return "\n\n".join(filter(None, parts))


def check(setup: Setup, epoch: int, batch_size: int) -> Report:
    setup.require_working_sampler()
    catalogue, planner = setup.catalogue, setup.planner
    counts = zip(planner.eligible.tolist(), catalogue.counts[planner.eligible].tolist(), strict=True)
    visits = [Visit(index, (), count, planner.seed, (epoch, index)) for index, count in counts]
    examiner = Examiner(setup.maker, bool(setup.arguments.cache_compression))
    tickets = run_all(examiner, visits, setup.workers or spare_cores(), setup.options)
    found: dict[int, Findings] = {
        ticket.request.subject: ticket.answer or Findings([("crash", str(ticket.error))])
        for ticket in tqdm(tickets, "Checking", len(visits), unit="subject")
    }
    for index, problem in _odd_channels(found):
        found[index].problems.append(problem)
    problems = [
        Problem(kind, index, catalogue.files(index), message)
        for index in sorted(found)
        for kind, message in found[index].problems
    ]
    faults = list(faults_on_patches(setup.arguments.patch_transform)) or _varying_patches(found.values())
    problems += [Problem("patch_transform", None, [], fault) for fault in faults]
    ranks = [rank_epoch(rank, plan, batch_size) for rank, plan in _plans(setup, epoch)]
    if len({rank.steps for rank in ranks}) > 1 and not planner.evaluation:
        fix = 'Use shard=True, or pass uneven="pad" or uneven="drop".'
        problems.append(Problem("uneven steps", None, [], f"DistributedDataParallel would hang. {fix}"))
    budget, schedule = setup.budget(), setup.schedule(Position(epoch))
    footprints = {one.footprint for one in found.values() if one.footprint is not None}
    memory = max((budget.bound(schedule, batch_size, footprint) for footprint in footprints), default=0)
    sizes = [one.volume_bytes for one in found.values() if one.volume_bytes]
    return Report(len(visits), problems, ranks, memory, sum(sizes) * len(visits) // max(1, len(sizes)))


def _plans(setup: Setup, epoch: int) -> Iterator[tuple[int, Plan]]:
    planner = setup.planner
    if not planner.splits:
        yield planner.world.rank, setup.schedule(Position(epoch)).plan()
        return
    for rank in range(planner.world.size):
        order = None if planner.order is None else planner.order.on_rank(rank)
        theirs = dataclasses.replace(planner, world=World(rank, planner.world.size), order=order)
        yield rank, theirs.schedule(Position(epoch)).plan()


def _varying_patches(found: Collection[Findings]) -> list[str]:
    faults = []
    for name in sorted({name for one in found for name in one.reshaped}):
        shapes = {dimensions(patch.get(name, ())) or "absent" for one in found for patch in one.patch_shapes}
        if len(shapes) > 1:
            shown = ", ".join(sorted(shapes)[:4])
            faults.append(f"It makes {name!r} differ between patches ({shown}). Give its steps fixed sizes.")
    return faults


def _odd_channels(found: dict[int, Findings]) -> Iterator[tuple[int, tuple[str, str]]]:
    layouts = {index: one.channels for index, one in sorted(found.items()) if one.channels is not None}
    for usual, _ in Counter(tuple(sorted(layout.items())) for layout in layouts.values()).most_common(1):
        for index, layout in layouts.items():
            if layout != dict(usual):
                message = f"Its images have the channels {layout}, and most subjects' have {dict(usual)}."
                yield index, ("mixed channels", f"{message} They cannot share a batch: make them alike.")
