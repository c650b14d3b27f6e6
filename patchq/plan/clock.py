"""Which epoch the next pass serves, and how far the present one has come."""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Position:
    """A point in the stream."""

    epoch: int
    delivered: int = 0
    """Patches that each rank has delivered since the epoch began, or since the world last changed."""
    world_size: int = 1
    earlier: tuple[tuple[int, int], ...] = ()
    """The size of each earlier world in this epoch, and what each of its ranks delivered."""

    @property
    def at_start(self) -> bool:
        return not self.delivered and not self.earlier

    def on(self, world_size: int) -> Position:
        """The same point, seen from a world of `world_size` ranks."""
        if world_size == self.world_size:
            return self
        if self.at_start:
            return Position(self.epoch, 0, world_size)
        return Position(self.epoch, 0, world_size, (*self.earlier, (self.world_size, self.delivered)))


@dataclass(eq=False)
class Lap:
    """One pass over the queue, as the clock sees it."""

    start: Position
    length: int
    """The patches that it will deliver if it is not abandoned."""
    batch_size: int | None
    """None for the cursor behind `queue[i]`."""
    served: int = 0
    exhausted: bool = False
    closed: bool = False
    after_glance: bool = False
    interrupted: Lap | None = None
    """The pass that was still under way when this one began."""

    @property
    def complete(self) -> bool:
        return self.served >= self.length

    @property
    def glance(self) -> bool:
        """Whether it has gone no further than its first batch."""
        return self.batch_size is not None and self.served <= self.batch_size and not self.exhausted

    @property
    def peek(self) -> bool:
        """Whether it leaves its epoch unused, so that a rank that looks alone stays in step."""
        return not self.complete if self.batch_size is None else self.glance and not self.after_glance


class Clock:
    """Epochs advance by themselves, unless one is asked for."""

    def __init__(self) -> None:
        self._next: Position | None = Position(0)
        self._lap = Lap(Position(0), 0, 1, exhausted=True)
        self.abandoned = 0
        """How many passes in a row were left unfinished."""

    def __getstate__(self) -> dict[str, object]:
        # A copy has none of the original's iterators.
        return {**vars(self), "_lap": replace(self._leading, closed=True, interrupted=None)}

    @property
    def current(self) -> Position:
        """Where the epoch last set or begun starts from."""
        return self._next or self._leading.start

    @property
    def upcoming(self) -> Position:
        """Where the next pass starts from."""
        if self._next is not None:
            return self._next
        return self._lap.start if self._lap.peek else Position(self._lap.start.epoch + 1)

    @property
    def reached(self) -> Position:
        """The first patch not yet delivered. The end of an epoch is the start of the next."""
        lap = self._leading
        if self._next is not None:
            return self._next
        if lap.complete:
            return Position(lap.start.epoch + 1)
        return replace(lap.start, delivered=lap.start.delivered + lap.served)

    def set_epoch(self, epoch: int) -> None:
        # Only a loaded position starts a pass in mid-epoch, so only it survives.
        upcoming = self.upcoming
        self._next = upcoming if upcoming.epoch == epoch else Position(epoch)

    def load(self, position: Position) -> None:
        self._next = position

    def begin(self, start: Position, length: int, batch_size: int | None) -> Lap:
        last = self._lap
        lap = Lap(start, length, batch_size)
        if self._next is None:
            lap.after_glance = last.after_glance if last.batch_size is None else last.glance
            under_way = self._leading
            if not (under_way.closed or under_way.complete or under_way.batch_size is None):
                lap.interrupted, under_way.interrupted = under_way, None
        if last.batch_size is not None:
            self.abandoned = 0 if last.complete else self.abandoned + 1
        self._next, self._lap = None, lap
        return lap

    def count(self, lap: Lap, patches: int) -> None:
        """Note a delivery. A pass that goes on after another has cut in is the present one again."""
        lap.served += patches
        self._lap = lap

    def continues(self, lap: Lap) -> bool:
        """Whether `lap` is unfinished, and nothing has happened since its last patch."""
        return lap is self._lap and self._next is None and not lap.complete

    @property
    def _leading(self) -> Lap:
        """The present pass, looking through a peek that was taken in the middle of another."""
        lap = self._lap
        over = lap.closed or lap.batch_size is None
        if over and lap.peek and lap.interrupted is not None and not lap.interrupted.closed:
            return lap.interrupted
        return lap
