"""Which epoch the next pass serves, and how far the present one has come."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from patchq.plan.position import Position

_NOTHING = (-1, 0)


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
    has_claim: bool = False
    """Whether it has been asked for more than its first batch, and so has its round to itself."""
    follows_short_pass: bool = False
    follows_unfinished_pass: bool = False
    """Whether its epoch came by itself, after a pass that used one up and did not finish."""
    interrupted: Pass | None = None
    """The pass that was still under way when this one began."""
    times_set: int = 0
    """How often the clock had been set when it began."""
    terms: Any = None
    """What its positions count in. The clock only keeps it."""

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(_renamed(state))

    @property
    def complete(self) -> bool:
        return self.served >= self.length

    @property
    def is_short(self) -> bool:
        """Whether it has gone no further than its first batch."""
        return self.batch_size is not None and self.served <= self.batch_size and not (self.exhausted or self.has_claim)

    @property
    def is_peek(self) -> bool:
        """Whether it leaves its epoch unused, so that a rank that looks alone stays in step."""
        if self.batch_size is None:
            return not self.complete
        return self.is_short and not self.follows_short_pass


class Clock:
    """Epochs advance by themselves, unless one is asked for. No round of an epoch is served twice unasked."""

    # These defaults also serve the pickles of the first release.
    repeated_epoch: int | None = None
    """An epoch that was set in its turn, after a pass had gone on to it by itself."""
    _is_held = False
    _last_set: int | None = None
    _times_set = 0
    _furthest = _NOTHING
    """The last epoch and round that any pass has claimed since the clock was set."""
    _rounds_before = (-1, 0)
    """The epoch before a loaded position, and how many rounds of it had been served."""

    def __init__(self) -> None:
        self._next: Position | None = Position(0)
        self._pass = Pass(Position(0), length=0, batch_size=1, exhausted=True)
        self.abandoned = 0
        """How many passes in a row were left unfinished."""

    def __getstate__(self) -> dict[str, object]:
        # A copy has none of the original's iterators.
        return {**vars(self), "_pass": replace(self._leading, closed=True, interrupted=None, terms=None)}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(_renamed(state))

    @property
    def current(self) -> Position:
        """Where the epoch last set or begun starts from."""
        return self._next or self._leading.start

    @property
    def upcoming(self) -> Position:
        """Where the next pass starts from."""
        if (waiting := self._waiting) is not None:
            return waiting
        return self.next_round if self._is_held else Position(self._last_used[0] + 1)

    @property
    def next_round(self) -> Position:
        """The start of a round of the latest epoch that no pass has had."""
        epoch, round_ = self._last_used
        return Position(epoch, round=round_ + 1)

    @property
    def under_way(self) -> Pass | None:
        """The pass that `reached` lies in, unless the clock has been set since."""
        return self._leading if self._next is None else None

    @property
    def reached(self) -> Position:
        """The first patch not yet delivered. The end of an epoch is the start of the next."""
        if self._next is not None:
            return self._next
        if (pass_ := self._leading).complete or pass_.exhausted:
            return Position(max(pass_.start.epoch, self._furthest[0]) + 1)
        return pass_.start.after(pass_.served)

    @property
    def rounds_before(self) -> int:
        """If `reached` is the start of the epoch after one that is held: how many rounds that one has had."""
        if self._next is not None:
            return self._rounds_before[1] if self._next.epoch == self._rounds_before[0] + 1 else 0
        return self.next_round.round if self._is_held and self.reached.epoch > self._last_used[0] else 0

    def set_epoch(self, epoch: int) -> None:
        if self._last_set == epoch - 1 and self._furthest[0] >= epoch:
            self.repeated_epoch = epoch
        # Only a loaded position starts a pass in mid-epoch, so only it survives.
        waiting = self._waiting
        self._set(waiting if waiting is not None and waiting.epoch == epoch else Position(epoch))
        self._last_set = epoch

    def hold_epoch(self) -> None:
        """Make the passes after the next one further rounds of the epoch just set, until another is set."""
        if self._next is None:  # A subclass's `set_epoch` has kept the call to itself.
            return
        self._is_held = True
        if self._next.epoch == self._rounds_before[0] and self._rounds_before[1]:
            self._next = Position(self._next.epoch, round=self._rounds_before[1])

    def load(self, position: Position, rounds_before: int = 0) -> None:
        self._set(position)
        self._last_set, self._rounds_before = None, (position.epoch - 1, rounds_before)

    def begin(self, start: Position, length: int, batch_size: int | None) -> Pass:
        last = self._pass
        pass_ = Pass(start, length, batch_size, times_set=self._times_set)
        if self._next is None:
            pass_.follows_short_pass = last.follows_short_pass if last.batch_size is None else last.is_short
            was_unfinished = not last.exhausted and (last.is_short or not last.complete)
            pass_.follows_unfinished_pass = last.follows_unfinished_pass if last.is_peek else was_unfinished
            under_way = self._leading
            if not (under_way.closed or under_way.complete or under_way.batch_size is None):
                pass_.interrupted, under_way.interrupted = under_way, None
        if last.batch_size is not None:
            self.abandoned = 0 if last.complete or last.exhausted else self.abandoned + 1
        self._next, self._pass, self._rounds_before = None, pass_, (-1, 0)
        return pass_

    def claim(self, pass_: Pass) -> bool:
        """Give a pass its round. False if it looked like a peek, another took the round, and it has been moved."""
        pass_.has_claim = True
        if pass_.times_set != self._times_set:
            return True
        if is_free := _round_of(pass_.start) > self._furthest:
            self._furthest = _round_of(pass_.start)
        else:
            self._furthest = self._furthest[0], self._furthest[1] + 1
            pass_.start = replace(pass_.start, epoch=self._furthest[0], round=self._furthest[1])
        return is_free

    def commit(self, pass_: Pass, position: Position) -> None:
        """Note that a pass has delivered up to `position`. If another had cut in, it is the present one again."""
        pass_.served = position.delivered - pass_.start.delivered
        if pass_.batch_size is None and (under_way := self._leading) is not pass_ and not under_way.closed:
            pass_.interrupted = under_way
        self._pass = pass_

    def continues(self, cursor: Pass) -> bool:
        """Whether a cursor is unfinished, and neither a setting of the clock nor a pass has overtaken it."""
        is_current = cursor.times_set == self._times_set
        return is_current and not cursor.complete and _round_of(cursor.start) > self._furthest

    def _set(self, position: Position) -> None:
        self._next, self._furthest, self._is_held = position, _NOTHING, False
        self._times_set += 1

    @property
    def _waiting(self) -> Position | None:
        """The position that was set or loaded, or that a peek has left unused."""
        if self._next is None and self._pass.is_peek and _round_of(self._pass.start) > self._furthest:
            return self._pass.start
        return self._next

    @property
    def _last_used(self) -> tuple[int, int]:
        return max(_round_of(self._pass.start), self._furthest)

    @property
    def _leading(self) -> Pass:
        """The present pass, looking through a peek that was taken in the middle of another."""
        pass_ = self._pass
        if not pass_.is_peek or pass_.interrupted is None:
            return pass_
        # A cursor is never closed, and may be all that is left to train on.
        is_aside = not pass_.interrupted.closed if pass_.batch_size is None else pass_.closed
        return pass_.interrupted if is_aside else pass_


def _round_of(position: Position) -> tuple[int, int]:
    return position.epoch, position.round


def _renamed(state: dict[str, object]) -> dict[str, object]:
    """A pickle's fields under their present names."""
    names = {"_lap": "_pass", "after_glance": "follows_short_pass"}
    return {names.get(name, name): value for name, value in state.items()}
