"""A position in the stream of patches."""

from __future__ import annotations

from dataclasses import dataclass, replace

_ROUND_STRIDE = 1_000_000


@dataclass(frozen=True)
class Position:
    """An epoch, and how much of it has been delivered."""

    epoch: int
    delivered: int = 0
    """The patches that each rank has delivered since the epoch began, or since the world size last changed."""
    world_size: int = 1
    earlier: tuple[tuple[int, int], ...] = ()
    """For each earlier world of this epoch: its size, and the patches that each of its ranks delivered."""
    round: int = 0
    """The round of the epoch. It is above 0 for a further pass, which has its own order and random draws."""

    @property
    def at_start(self) -> bool:
        return not self.delivered and not self.earlier

    @property
    def keyed_epoch(self) -> int:
        """One number for the epoch and the round.

        It seeds the order and the draws, and is a subject sampler's epoch.
        """
        return self.epoch + self.round * _ROUND_STRIDE

    def after(self, patches: int) -> Position:
        return Position(self.epoch, self.delivered + patches, self.world_size, self.earlier, self.round)

    def on(self, world_size: int) -> Position:
        """Return the same position for a world of `world_size` ranks."""
        if world_size == self.world_size:
            return self
        earlier = () if self.at_start else (*self.earlier, (self.world_size, self.delivered))
        return replace(self, delivered=0, world_size=world_size, earlier=earlier)
