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

    def after(self, patches: int) -> Position:
        return Position(self.epoch, self.delivered + patches, self.world_size, self.earlier)

    def on(self, world_size: int) -> Position:
        """The same point, seen from a world of `world_size` ranks."""
        if world_size == self.world_size:
            return self
        if self.at_start:
            return Position(self.epoch, 0, world_size)
        return Position(self.epoch, 0, world_size, (*self.earlier, (self.world_size, self.delivered)))


@dataclass(eq=False)
class Pass:
    """One pass over the queue, as the clock sees it."""

    start: Position
    length: int
    """The patches that it will deliver if it is not abandoned."""
    batch_size: int | None
    """None for the cursor behind `queue[i]`."""
    served: int = 0
    """The one count of progress. The positions of delivered batches set it."""
    exhausted: bool = False
    closed: bool = False
    follows_short_pass: bool = False
    interrupted: Pass | None = None
    """The pass that was still under way when this one began."""

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(_renamed(state))

    @property
    def complete(self) -> bool:
        return self.served >= self.length

    @property
    def is_short(self) -> bool:
        """Whether it has gone no further than its first batch."""
        return self.batch_size is not None and self.served <= self.batch_size and not self.exhausted

    @property
    def is_peek(self) -> bool:
        """Whether it leaves its epoch unused, so that a rank that looks alone stays in step."""
        if self.batch_size is None:
            return not self.complete
        return self.is_short and not self.follows_short_pass


class Clock:
    """Epochs advance by themselves, unless one is asked for."""

    def __init__(self) -> None:
        self._next: Position | None = Position(0)
        self._pass = Pass(Position(0), length=0, batch_size=1, exhausted=True)
        self.abandoned = 0
        """How many passes in a row were left unfinished."""

    def __getstate__(self) -> dict[str, object]:
        # A copy has none of the original's iterators.
        return {**vars(self), "_pass": replace(self._leading, closed=True, interrupted=None)}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(_renamed(state))

    @property
    def current(self) -> Position:
        """Where the epoch last set or begun starts from."""
        return self._next or self._leading.start

    @property
    def upcoming(self) -> Position:
        """Where the next pass starts from."""
        if self._next is not None:
            return self._next
        return self._pass.start if self._pass.is_peek else Position(self._pass.start.epoch + 1)

    @property
    def reached(self) -> Position:
        """The first patch not yet delivered. The end of an epoch is the start of the next."""
        pass_ = self._leading
        if self._next is not None:
            return self._next
        if pass_.complete:
            return Position(pass_.start.epoch + 1)
        return pass_.start.after(pass_.served)

    def set_epoch(self, epoch: int) -> None:
        # Only a loaded position starts a pass in mid-epoch, so only it survives.
        upcoming = self.upcoming
        self._next = upcoming if upcoming.epoch == epoch else Position(epoch)

    def load(self, position: Position) -> None:
        self._next = position

    def begin(self, start: Position, length: int, batch_size: int | None) -> Pass:
        last = self._pass
        pass_ = Pass(start, length, batch_size)
        if self._next is None:
            pass_.follows_short_pass = last.follows_short_pass if last.batch_size is None else last.is_short
            under_way = self._leading
            if not (under_way.closed or under_way.complete or under_way.batch_size is None):
                pass_.interrupted, under_way.interrupted = under_way, None
        if last.batch_size is not None:
            self.abandoned = 0 if last.complete else self.abandoned + 1
        self._next, self._pass = None, pass_
        return pass_

    def commit(self, pass_: Pass, position: Position) -> None:
        """Note that a pass has delivered up to `position`. If another had cut in, it is the present one again."""
        pass_.served = position.delivered - pass_.start.delivered
        self._pass = pass_

    def continues(self, pass_: Pass) -> bool:
        """Whether `pass_` is unfinished, and nothing has happened since its last patch."""
        return pass_ is self._pass and self._next is None and not pass_.complete

    @property
    def _leading(self) -> Pass:
        """The present pass, looking through a peek that was taken in the middle of another."""
        pass_ = self._pass
        over = pass_.closed or pass_.batch_size is None
        if over and pass_.is_peek and pass_.interrupted is not None and not pass_.interrupted.closed:
            return pass_.interrupted
        return pass_


def _renamed(state: dict[str, object]) -> dict[str, object]:
    """A pickle's fields under their present names."""
    names = {"_lap": "_pass", "after_glance": "follows_short_pass"}
    return {names.get(name, name): value for name, value in state.items()}
