"""Check a dataset before training: find all its problems at once, and estimate what a run will need."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from tqdm.auto import tqdm

from patchq.core.errors import first_few, printable
from patchq.core.machine import pretty_size
from patchq.core.pickles import held_in_pickles
from patchq.core.refusals import Finding
from patchq.core.voxels import dimensions
from patchq.data.datasets.listing import Listing, listings_of_files
from patchq.plan.position import Position
from patchq.plan.schedule import Plan
from patchq.plan.visits import Visit
from patchq.plan.world import World
from patchq.serving.setup import Setup
from patchq.tools.check.causes import grouped
from patchq.tools.check.census import Census
from patchq.tools.check.examine import Examiner, Findings
from patchq.tools.check.figures import ImageFigures, figures_tables
from patchq.tools.ranks import RankEpoch, rank_epoch, ranks_table
from patchq.transforms.spacing import OTHER_UNITS
from patchq.transforms.steps import faults_on_patches
from patchq.volumes.implausible import UNDECLARED_CHANNELS
from patchq.workers.ordered_map import OrderedMap, spare_cores

_SHOWN = 12
_NUMBER = re.compile(r"-?\d+(\.\d+)?(e[-+]\d+)?")


@held_in_pickles
@dataclass(frozen=True)
class Problem:
    """One thing that is wrong, with a subject or with the whole run."""

    kind: str
    subject: int | None
    files: list[str]
    message: str
    subjects: list[int] = field(default_factory=list)
    """All the subjects that have this problem. `subject` and `files` describe the first of them."""

    def __str__(self) -> str:
        who = "" if self.subject is None else f"Subject {self.subject}"
        if len(self.subjects) > 1:
            shown = first_few(self.subjects, _SHOWN, " ")
            who = f"{len(self.subjects)} subjects ({shown}), such as subject {self.subject}"
        files = f" ({', '.join(self.files)})" if self.files else ""
        return printable(f"{self.kind}: {who}{files}\n    {self.message}")


@dataclass(frozen=True, repr=False)
class Report:
    """The result of `Queue.check`. `print()` shows it, and `to_dict()` gives all of it as JSON types.

    Attributes:
        ok: Whether there are no problems.
        num_subjects: How many subjects were read.
        problems: Each has a `kind`, a `subject`, its `files` and a `message`. One cause is one problem, and its
            `subjects` lists every subject that has it.
        ranks: Each rank's `rank`, `subjects`, `counts`, `patches` and `steps`.
        memory_bytes: An upper bound on the memory of one rank's patches.
        cache_bytes: About how much disk a cache would take.
        images: For each image's name, its `spacing`, `shape` and `orientations`, the foreground's intensities in
            its `channels`, and its `classes`. They are measured after the dataset's transform.

    Example:
        >>> import patchq
        >>> queue = patchq.Queue(patchq.load_subjects("data_samples")[:2], 16, 4, patchq.ForegroundSampler(8))
        >>> report = queue.check()  # doctest: +ELLIPSIS
        image...No problems in 2 subjects.
        >>> report.ok, report.ranks[0].patches
        (True, 8)
        >>> [one.value for one in report.images["label"].classes]
        [0, 1, 2]
    """

    num_subjects: int
    problems: list[Problem]
    ranks: list[RankEpoch]
    memory_bytes: int
    cache_bytes: int
    images: dict[str, ImageFigures] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        return not self.problems

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **dataclasses.asdict(self)}

    def __repr__(self) -> str:
        count = len(self.problems)
        return f"{count or 'No'} problem{'' if count == 1 else 's'} in {self.num_subjects} subjects."

    def __str__(self) -> str:
        sizes = {"Patch memory on each rank: up to": self.memory_bytes, "Disk for a cache: about": self.cache_bytes}
        parts = [
            *figures_tables(self.images),
            "\n".join(_printed(self.problems)),
            ranks_table(self.ranks),
            "\n".join(f"{words} {pretty_size(size)}." for words, size in sizes.items() if size),  # 0 is unknown.
            repr(self),
        ]
        return printable("\n\n".join(filter(None, parts)))


def _printed(problems: list[Problem]) -> Iterator[str]:
    """Yield the problems as text. Many problems that differ only in their numbers are printed as one."""
    alike = defaultdict(list)
    for problem in problems:
        alike[problem.kind, _NUMBER.sub("", problem.message)].append(problem)
    for group in alike.values():
        subjects = sorted({subject for problem in group for subject in problem.subjects})
        if min(len(group), len(subjects)) <= _SHOWN:
            yield from map(str, group)
        else:
            yield str(dataclasses.replace(group[0], subjects=subjects))
            yield f"    All {len(group)} are in report.problems, and in the output of --json."


def check(setup: Setup, epoch: int, batch_size: int, listing: Listing | None = None) -> Report:
    """Check every subject. Without a `listing`, the dataset's description is looked for beside the image folders."""
    setup.require_working_sampler()
    catalogue, planner = setup.catalogue, setup.planner
    counts = zip(planner.eligible.tolist(), catalogue.counts[planner.eligible].tolist(), strict=True)
    visits = [Visit(index, (), count, planner.seed, (epoch, index)) for index, count in counts]
    listings = [listing] if listing else listings_of_files(map(catalogue.files, range(len(catalogue.subjects))))
    examiner = Examiner(setup.maker, bool(setup.arguments.cache_compression))
    found, census = _examined(setup, examiner, visits)
    _note_odd_channels(found)
    _note_odd_spacings(found)
    problems = [Problem(fault.kind, None, [], fault.message) for one in listings for fault in one.faults]
    groups = grouped({index: one.problems for index, one in found.items()}, catalogue.files)
    problems += [Problem(one.kind, who[0], catalogue.files(who[0]), one.message, who) for one, who in groups]
    faults = list(faults_on_patches(setup.arguments.patch_transform)) or _varying_patches(found.values())
    problems += [Problem("patch_transform", None, [], fault) for fault in faults]
    problems = [problem for problem in problems if problem.kind not in setup.maker.source.allow]
    ranks = [rank_epoch(rank, plan, batch_size) for rank, plan in _plans(setup, epoch)]
    if len({rank.steps for rank in ranks}) > 1 and not planner.evaluation and setup.arguments.uneven != "keep":
        fix = 'Use shard=True, or pass uneven="pad" or uneven="drop".'
        problems.append(Problem("uneven steps", None, [], f"DistributedDataParallel would hang. {fix}"))
    budget, schedule = setup.budget(), setup.schedule(Position(epoch))
    footprints = {one.footprint for one in found.values() if one.footprint is not None}
    memory = max((budget.bound(schedule, batch_size, footprint) for footprint in footprints), default=0)
    sizes = [one.volume_bytes for one in found.values() if one.volume_bytes]
    return Report(
        len(visits), problems, ranks, memory, sum(sizes) * len(visits) // max(1, len(sizes)), census.figures()
    )


def _examined(setup: Setup, examiner: Examiner, visits: list[Visit]) -> tuple[dict[int, Findings], Census]:
    found, census = {}, Census()
    setup.begin()
    with contextlib.closing(OrderedMap(examiner, visits, setup.workers or spare_cores(), setup.options)) as tickets:
        for visit, ticket in zip(tqdm(visits, "Checking", unit="subject"), tickets, strict=True):
            one = found[visit.subject] = ticket.answer or Findings([Finding("crash", str(ticket.error))])
            census.add(one.samples)
            one.spacing = next((sample.grid.finest_spacing for sample in one.samples.values()), None)
            one.samples = {}  # Their histograms would add up.
    return found, census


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


def _note_odd_channels(found: dict[int, Findings]) -> None:
    layouts = {index: one.channels for index, one in sorted(found.items()) if one.channels is not None}
    for usual, _ in Counter(tuple(sorted(layout.items())) for layout in layouts.values()).most_common(1):
        for index, layout in layouts.items():
            if layout != dict(usual):
                message = f"Its images have the channels {layout}, and most subjects' have {dict(usual)}."
                odd = Finding("mixed channels", f"{message} They cannot share a batch: make them alike.")
                others = [one for one in found[index].problems if one.kind != UNDECLARED_CHANNELS]
                found[index].problems = [*others, odd]


def _note_odd_spacings(found: dict[int, Findings]) -> None:
    spacings = {index: one.spacing for index, one in found.items() if one.spacing}
    usual = statistics.median_low(spacings.values()) if spacings else 1
    for index, spacing in spacings.items():
        if not 1 / OTHER_UNITS < spacing / usual < OTHER_UNITS:
            message = f"Its finest spacing is {spacing:.4g} mm, and the dataset's median is {usual:.4g} mm."
            found[index].problems.append(
                Finding("spacing", f"{message} Correct its header, if that is in other units.")
            )
