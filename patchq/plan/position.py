"""A point in the stream."""

from __future__ import annotations

from dataclasses import dataclass, replace

_ROUND_STRIDE = 1_000_000


@dataclass(frozen=True)
class Position:
    """An epoch, and how much of it has been delivered."""

    epoch: int
    delivered: int = 0
    """Patches that each rank has delivered since the epoch began, or since the world last changed."""
    world_size: int = 1
    earlier: tuple[tuple[int, int], ...] = ()
    """The size of each earlier world in this epoch, and what each of its ranks delivered."""
    round: int = 0
    """Above 0 for a further pass within one epoch, which has an order and draws of its own."""

    @property
    def at_start(self) -> bool:
        return not self.delivered and not self.earlier

    @property
    def keyed_epoch(self) -> int:
        """The number that keys the order and the draws. A subject sampler knows only epochs, so it is one too."""
        return self.epoch + self.round * _ROUND_STRIDE

    def after(self, patches: int) -> Position:
        return Position(self.epoch, self.delivered + patches, self.world_size, self.earlier, self.round)

    def on(self, world_size: int) -> Position:
        """The same point, seen from a world of `world_size` ranks."""
        if world_size == self.world_size:
            return self
        earlier = () if self.at_start else (*self.earlier, (self.world_size, self.delivered))
        return replace(self, delivered=0, world_size=world_size, earlier=earlier)
