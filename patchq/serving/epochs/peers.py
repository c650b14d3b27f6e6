"""Compare a queue's passes with those of the other ranks, and refuse ranks that disagree.

The first rank to begin a pass leaves its facts in the process group's store, and each later rank compares. So no rank
waits, and a queue that only one rank uses meets nobody. Passes are matched in two ways:

- By the queue and the epoch, when they begin. That is before any training step could hang.
- By the first collective operation that happens during them. That finds ranks that train together in different epochs.
"""

from __future__ import annotations

import json
import sys
import traceback
from collections import Counter
from typing import Any

import numpy as np
import xxhash

from patchq.core import group
from patchq.core.errors import ArgumentError, first_few
from patchq.plan.planner import Planner
from patchq.plan.position import Position
from patchq.plan.shuffle import key_of
from patchq.serving.batches.chain import Request
from patchq.serving.epochs.epoch_settings import EpochSettings

EVEN_LENGTHS = (
    'Use shard=True in place of a split of your own, or pass uneven="pad" or uneven="drop" with a DistributedSampler. '
    'If your loop can handle unequal lengths, as with DDP\'s join(), pass uneven="keep".'
)

_STEPS, _EPOCH = "steps", "epoch"
_FIXES = {
    _STEPS: f"The ranks have unequal lengths, so DistributedDataParallel would hang. {EVEN_LENGTHS}",
    _EPOCH: "The ranks are in different epochs, so they would repeat some subjects and miss others. One of them has "
    "made a pass or loaded a state alone. Call set_epoch with the same number on every rank before each epoch, and "
    "load a state on every rank.",
    "": "The ranks split different subjects or orders, so they would repeat some subjects and miss others. Give every "
    "rank the same subjects in the same order (sort the files that glob finds), and the same seeds and weights. If "
    "each rank has its own subjects already, pass shard=False and no DistributedSampler.",
}

_built_at = Counter[int]()
"""How many queues each place in the program has built."""


def name_in_job() -> str:
    """Return a name for a queue that is being built. The same queue has the same name on every rank.

    It comes from the call stack, since a count of all queues would differ on a rank that has a queue of its own.
    """
    place = key_of(*(f"{frame.f_code.co_name}:{line}" for frame, line in traceback.walk_stack(sys._getframe())))
    _built_at[place] += 1
    return f"{place:x}.{_built_at[place]}"


class _Turns:
    """Numbers the uses of a key, among the uses at the same moment of the job."""

    def __init__(self) -> None:
        self._moment: object = None
        self._uses = Counter[str]()

    def key(self, moment: object, name: str) -> str:
        if moment != self._moment:
            self._moment, self._uses = moment, Counter()
        self._uses[name] += 1
        return f"{moment}/{name}/{self._uses[name]}"


_turns = _Turns()


class PassCheck:
    """Compares one pass with the other ranks' passes. It does nothing outside a live process group."""

    def __init__(self, facts: dict[str, Any] | None = None) -> None:
        """Keep the `facts` to compare, until a collective operation has shown which passes belong together."""
        self._facts, self._began = facts, None if facts is None else group.collectives_so_far()

    @property
    def was_alone(self) -> bool:
        """Whether this rank shares an epoch with others, and has done nothing together with them during the pass."""
        return self._began is not None and group.collectives_so_far() == self._began

    def before_batch(self) -> None:
        if self._began is not None and (now := group.collectives_so_far()) != self._began:
            self._began = None
            _require_same(_turns.key(now, "together"), self._facts or {})


class Peers:
    """One queue's link to the same queue on the other ranks."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._told_seed: int | None = None

    def check(self, settings: EpochSettings, request: Request, *, is_new: bool, in_steps: bool) -> PassCheck:
        """Compare a pass that begins. It `is_new` if an argument has changed, and `in_steps` unless it is a cursor."""
        planner, start, batching = settings.planner, request.start, request.batching
        if not is_live(planner):
            return PassCheck()
        may_differ = planner.evaluation or settings.setup.arguments.uneven == "keep"
        facts = _how_it_is_split(settings)
        if in_steps and not may_differ:
            _require_even(planner, request)
            facts[_STEPS] = -(-request.length // batching.size)
        name = f"{self.name}/{start.keyed_epoch}/{batching.size}/{batching.drop_last}/{is_new}/{in_steps}"
        _require_same(_turns.key(group.collectives_so_far(), name), facts)
        self._tell(settings, start)
        if planner.ranks_need_one_epoch and not may_differ:
            facts[_EPOCH] = f"{start.epoch}{f', round {start.round}' * bool(start.round)}"
        return PassCheck(facts if planner.splits or planner.ranks_need_one_epoch else None)

    def of_all_ranks(self, planner: Planner, position: Position) -> dict[str, list[int]]:
        """Return each rank's seed and a digest of its draw, where they are needed and all ranks have told them."""
        if self._told_seed is None or group.live_rank_and_size() is None:
            return {}
        found = {"seeds": group.all_notes(f"{self.name}/seeds")}
        if planner.splits and len(set(found["seeds"] or ())) == 1:
            del found["seeds"]
        if not (planner.predictable or position.at_start):
            found["draws"] = group.all_notes(f"{self.name}/draws/{position.keyed_epoch}")
        return {name: list(map(int, texts)) for name, texts in found.items() if texts}

    def _tell(self, settings: EpochSettings, start: Position) -> None:
        """Tell what a state that another rank saves must hold to resume this rank."""
        if settings.planner.seed != self._told_seed:
            self._told_seed = settings.planner.seed
            group.add_note(f"{self.name}/seeds", str(self._told_seed))
        if not settings.planner.predictable:
            group.add_note(f"{self.name}/draws/{start.keyed_epoch}", str(digest_of(settings.drawn)))


def is_live(planner: Planner) -> bool:
    """Tell whether a queue's ranks are those of a live process group, and not a part of them or a simulation."""
    return group.live_rank_and_size() == (planner.world.rank, planner.world.size)


def digest_of(numbers: Any) -> int:
    """Hash a list or an array of numbers, or None."""
    return xxhash.xxh32_intdigest(np.asarray(numbers, "<f8").tobytes())


def unequal_lengths(planner: Planner, request: Request) -> str | None:
    """Describe the lengths that a subject sampler gives the ranks, if they take different numbers of steps."""
    lengths, size = planner.rank_lengths(request.start.keyed_epoch), request.batching.size
    if len({length // size if request.batching.drop_last else -(-length // size) for length in lengths}) < 2:
        return None
    shown = first_few((f"rank {rank}: {length}" for rank, length in enumerate(lengths)), 64)
    return f"In epoch {request.start.epoch} the ranks have from {min(lengths)} to {max(lengths)} patches ({shown})."


def _require_even(planner: Planner, request: Request) -> None:
    """Refuse unequal lengths that every rank can work out by itself, so that all ranks raise."""
    if lengths := unequal_lengths(planner, request):
        raise ArgumentError(f"{lengths} {_FIXES[_STEPS]}")


def _how_it_is_split(settings: EpochSettings) -> dict[str, Any]:
    """Return what must be the same on all ranks, if each takes its part of one list of subjects."""
    planner = settings.planner
    if not planner.shares_subjects:
        return {}
    facts = {**settings.setup.catalogue.identity, **planner.describe()}
    facts["subject_weights"] = None if planner.weights is None else f"hash {digest_of(planner.weights)}"
    if planner.order is not None and not planner.splits:
        facts["subject_sampler.seed"] = repr(getattr(planner.order.sampler, "seed", None))
    return {**facts, "seed": planner.seed} if planner.evaluation else facts


def _require_same(key: str, facts: dict[str, Any]) -> None:
    rank = (group.live_rank_and_size() or (0, 1))[0]
    first_rank, theirs = json.loads(group.first_note(key, text := json.dumps([rank, facts])))
    own = json.loads(text)[1]
    different = [name for name in own if name in theirs and theirs[name] != own[name]]
    if not different:
        return
    lines = [f"  {name}: {theirs[name]} on rank {first_rank}, {own[name]} on rank {rank}" for name in different]
    cause = "" if set(different) - {_STEPS, _EPOCH} else _EPOCH if _EPOCH in different else _STEPS
    raise ArgumentError("\n".join([f"The queues of ranks {first_rank} and {rank} differ:", *lines, _FIXES[cause]]))
