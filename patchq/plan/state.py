"""The saved state of a queue. docs/distributed.md gives the format."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from patchq.core.errors import StateError, whole_number
from patchq.plan.position import Position

VERSION = 1
EXTRAS = {"changed_weights": dict, "subject_sampler": dict, "seeds": list, "draws": list}
"""The keys that only some queues need, with their types."""

_OF_A_POSITION = ("round", "shift", "redraw", "redraw_until")


Mark = tuple[int, int, int, int]
"""A point in the stream that can be compared: the epoch, the round, the number of earlier worlds, and `delivered`."""


@dataclass(frozen=True)
class Past:
    """What a queue must know of its earlier passes, so that it never serves their patches again."""

    last_set: int | None = None
    """The epoch that the user has set last."""
    sets_often: bool = False
    """Whether the user sets one epoch after another, and not only the first."""
    is_pending: bool = False
    """Whether that epoch is still to begin, because an older pass was continued after it was set."""
    furthest: Mark | None = None
    """The furthest point that has been served, if it lies beyond the position."""
    redraws: int = 0
    """How many redraws there have been."""


@dataclass(frozen=True)
class State:
    """A position, and the facts that a queue must match to continue from it."""

    position: Position
    seed: int
    rank: int
    dataset: dict[str, Any]
    settings: dict[str, Any]
    subjects: list[int] | None
    """The epoch's subject indices. They are kept only for a subject sampler that cannot repeat its draw."""
    weights: list[float] | None = None
    """The subjects' weights in the position's epoch."""
    past: Past = field(default_factory=Past)
    extras: dict[str, Any] = field(default_factory=dict)
    """The keys in `EXTRAS` that have a value."""

    def to_dict(self) -> dict[str, Any]:
        position, past = self.position, self.past
        optional = {
            **{name: getattr(position, name) for name in _OF_A_POSITION},
            "subject_weights": self.weights,
            "sets_each_epoch": past.sets_often,
            "epoch_is_pending": past.is_pending,
            "furthest": past.furthest and list(past.furthest),
            "redraws": past.redraws,
            **copy.deepcopy(self.extras),
        }
        return {
            "version": VERSION,
            "epoch": position.epoch,
            "delivered": position.delivered,
            "world_size": position.world_size,
            "earlier_worlds": [list(world) for world in position.earlier],
            "seed": self.seed,
            "rank": self.rank,
            "dataset": dict(self.dataset),
            "settings": dict(self.settings),
            "subjects": self.subjects,
            **({} if past.last_set is None else {"last_set_epoch": past.last_set}),
            **{name: value for name, value in optional.items() if value},
        }

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> State:
        if not isinstance(saved, Mapping) or "version" not in saved:
            raise StateError("This is not a patchq state. Pass what state_dict() returned.")
        if saved["version"] != VERSION:
            raise StateError(
                f"The state has version {saved['version']!r}, and this patchq reads version {VERSION}. Upgrade patchq."
            )
        with reading_a_state():
            epoch, delivered, seed, rank = (
                whole_number(name, saved[name]) for name in ("epoch", "delivered", "seed", "rank")
            )
            earlier = tuple(
                (whole_number("world_size", size, 1), whole_number("delivered", count))
                for size, count in saved["earlier_worlds"]
            )
            rest = {name: whole_number(name, saved.get(name, 0)) for name in _OF_A_POSITION}
            position = Position(epoch, delivered, whole_number("world_size", saved["world_size"], 1), earlier, **rest)
            subjects = None if saved["subjects"] is None else [int(index) for index in saved["subjects"]]
            dataset, settings = dict(saved["dataset"]), dict(saved["settings"])
            weights = list(map(float, saved["subject_weights"])) if settings.get("subject_weights") else None
            extras = {name: kind(saved[name]) for name, kind in EXTRAS.items() if name in saved}
            return cls(position, seed, rank, dataset, settings, subjects, weights, _past_in(saved), extras)


@contextlib.contextmanager
def reading_a_state() -> Iterator[None]:
    """Report a missing or wrong value in the block as a damaged state."""
    try:
        yield
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise StateError(f"The state is damaged ({error!r}). Load an earlier checkpoint.") from error


def _past_in(saved: Mapping[str, Any]) -> Past:
    # A state with `rounds_before` was saved while Lightning was still in the epoch before its position.
    last_set = saved["epoch"] - 1 if saved.get("rounds_before") else saved.get("last_set_epoch")
    furthest = None
    if "furthest" in saved:
        epoch, round_, worlds, delivered = (whole_number("furthest", number) for number in saved["furthest"])
        furthest = epoch, round_, worlds, delivered
    return Past(
        None if last_set is None else whole_number("last_set_epoch", last_set),
        bool(saved.get("sets_each_epoch")),
        bool(saved.get("epoch_is_pending")),
        furthest,
        whole_number("redraws", saved.get("redraws", 0)),
    )


def require_same(saved: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    """Raise an error that lists every difference, if a state was saved by a different queue."""
    differences = [
        f"  {name}: {saved.get(name)!r} in the state, {own.get(name)!r} here"
        for name in {**saved, **own}
        if saved.get(name) != own.get(name)
    ]
    if differences:
        raise StateError(
            "\n".join(["The state was saved by a queue with another dataset or other settings:", *differences])
            + "\nBuild the queue as it was, or skip the state and call set_epoch() to start an epoch afresh."
        )
