"""A position in the stream of patches."""

from __future__ import annotations

from dataclasses import dataclass, replace

_ROUND_STRIDE = 1_000_000
EPOCHS_END = (1 << 63) - 1
"""A `redraw_until` that no epoch reaches."""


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
    shift: int = 0
    """For subjects that are not shuffled: how many patches move from the start of each rank's part to its end."""
    redraw: int = 0
    """Above 0 if the patches from here on have been served before. The number gives them other random draws."""
    redraw_until: int = 0
    """The value of `delivered` at which the patches that have been served before end."""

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
        rest = self.world_size, self.earlier, self.round, self.shift, self.redraw, self.redraw_until
        return Position(self.epoch, self.delivered + patches, *rest)

    def settled(self) -> Position:
        """Return the same position, without a redraw that has ended."""
        return replace(self, redraw=0, redraw_until=0) if 0 < self.redraw_until <= self.delivered else self

    def on(self, world_size: int) -> Position:
        """Return the same position for a world of `world_size` ranks."""
        if world_size == self.world_size:
            return self
        if self.at_start:
            return replace(self, world_size=world_size)
        earlier = (*self.earlier, (self.world_size, self.delivered))
        until = EPOCHS_END if self.redraw_until > self.delivered else 0  # The other world counted its own patches.
        return replace(self, delivered=0, world_size=world_size, earlier=earlier, redraw_until=until)
