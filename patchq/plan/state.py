"""The saved state of a queue. docs/distributed.md gives the format."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from patchq.errors import StateError, whole_number
from patchq.plan.position import Position

VERSION = 1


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
    rounds_before: int = 0
    """At the start of an epoch, the number of rounds of the previous epoch, if a framework may ask for more."""
    weights: list[float] | None = None
    """The subjects' weights. They are kept because the user may replace them during training."""

    def to_dict(self) -> dict[str, Any]:
        optional = {"round": self.position.round, "rounds_before": self.rounds_before, "subject_weights": self.weights}
        return {
            "version": VERSION,
            "epoch": self.position.epoch,
            "delivered": self.position.delivered,
            "world_size": self.position.world_size,
            "earlier_worlds": [list(world) for world in self.position.earlier],
            "seed": self.seed,
            "rank": self.rank,
            "dataset": dict(self.dataset),
            "settings": dict(self.settings),
            "subjects": self.subjects,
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
        try:
            epoch, delivered, seed, rank = (
                whole_number(name, saved[name]) for name in ("epoch", "delivered", "seed", "rank")
            )
            earlier = tuple(
                (whole_number("world_size", size, 1), whole_number("delivered", count))
                for size, count in saved["earlier_worlds"]
            )
            round_, rounds_before = (whole_number(name, saved.get(name, 0)) for name in ("round", "rounds_before"))
            position = Position(epoch, delivered, whole_number("world_size", saved["world_size"], 1), earlier, round_)
            subjects = None if saved["subjects"] is None else [int(index) for index in saved["subjects"]]
            dataset, settings = dict(saved["dataset"]), dict(saved["settings"])
            weights = list(map(float, saved["subject_weights"])) if settings.get("subject_weights") else None
            return cls(position, seed, rank, dataset, settings, subjects, rounds_before, weights)
        except (KeyError, TypeError, ValueError) as error:
            raise StateError(f"The state is damaged ({error!r}). Load an earlier checkpoint.") from error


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
