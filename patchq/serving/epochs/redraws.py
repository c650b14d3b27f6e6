"""Give other random draws to the patches that have been served before.

A peek does not use up its epoch, and `set_epoch` may name an epoch that further passes have reached already. Such a
pass must keep the epoch's order, because the other ranks may not have made those passes. So only its draws change.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from patchq.plan.position import EPOCHS_END, Position
from patchq.plan.state import Mark


def mark_of(position: Position) -> Mark:
    return position.epoch, position.round, len(position.earlier), position.delivered


@dataclass(frozen=True)
class Redraws:
    """The furthest point that any pass has reached. Every patch before it counts as served."""

    furthest: Mark = (0, 0, 0, 0)
    count: int = 0
    """The highest `redraw` that a pass has had. Each new one has the next number."""

    def after(self, position: Position) -> Redraws:
        """Return the record after a pass has reached `position`."""
        return Redraws(max(self.furthest, mark_of(position)), max(self.count, position.redraw))

    def fresh(self, start: Position) -> Position:
        """Return the start of a new pass, with a redraw if it needs one and has none."""
        until, own = start.redraw_until, mark_of(start)
        if start.at_start and own < self.furthest:
            until = max(until, self.furthest[3] if own[:3] == self.furthest[:3] else EPOCHS_END)
        return start if start.redraw or until <= start.delivered else self.anew(start, until)

    def anew(self, start: Position, until: int = EPOCHS_END) -> Position:
        return replace(start, redraw=self.count + 1, redraw_until=until)

    def has_overtaken(self, position: Position) -> bool:
        """Tell whether another pass in the same round has served the patch at `position`."""
        own = mark_of(position)
        return own < self.furthest and own[:3] == self.furthest[:3]
