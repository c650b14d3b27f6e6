"""The clock, which decides the epoch of each pass and records how far the pass has come."""

from __future__ import annotations

from dataclasses import replace

from patchq.passes.epoch_settings import EpochSettings
from patchq.passes.progress import PassState, Progress
from patchq.plan.position import Position
from patchq.stats import Stats

_NO_ROUND = (-1, 0)


class Clock:
    """Advances the epoch with each pass, unless the user sets one. No round is served twice unless the user asks."""

    def __init__(self) -> None:
        self.latest = Progress(Position(0), length=0, batch_size=1, state=PassState.FINISHED)
        """The pass that last began or delivered a batch."""
        self.abandoned = 0
        """How many passes in a row were left unfinished."""
        self.repeated_epoch: int | None = None
        """An epoch that the user set after a pass had already advanced to it by itself."""
        self._next: Position | None = Position(0)
        """The position that was set or loaded, until a pass begins."""
        self._last_set: int | None = None
        self._times_set, self._is_held = 0, False
        self._furthest = _NO_ROUND
        """The last epoch and round that any pass has claimed since the clock was set."""
        self._rounds_before = _NO_ROUND
        """The epoch before a loaded position, and how many rounds of it had been served."""

    def __getstate__(self) -> dict[str, object]:
        latest = replace(self._leading, settings=None, stats=Stats(), interrupted=None)
        self.close(latest)  # A copy has none of the original's iterators.
        return {**vars(self), "latest": latest}

    @property
    def current(self) -> Position:
        """The start of the epoch that was last set or begun."""
        return self._next or self._leading.start

    @property
    def upcoming(self) -> Position:
        """The position that the next pass starts from."""
        return self._unused or (self.next_round if self._is_held else Position(self._last_used[0] + 1))

    @property
    def next_round(self) -> Position:
        """The start of a round of the latest epoch that no pass has served."""
        epoch, round_ = self._last_used
        return Position(epoch, round=round_ + 1)

    @property
    def under_way(self) -> Progress | None:
        """The pass that `reached` refers to, or None if the clock has been set since that pass."""
        return self._leading if self._next is None else None

    @property
    def reached(self) -> Position:
        """The position of the first patch that has not been delivered. After an epoch, it is the start of the next."""
        if self._next is not None:
            return self._next
        if (progress := self._leading).is_over:
            return Position(max(progress.start.epoch, self._furthest[0]) + 1)
        return progress.start.after(progress.served)

    @property
    def rounds_before(self) -> int:
        """The number of rounds that a held epoch has had, if `reached` is the start of the epoch after it."""
        if self._next is not None:
            return self._rounds_before[1] if self._next.epoch == self._rounds_before[0] + 1 else 0
        return self.next_round.round if self._is_held and self.reached.epoch > self._last_used[0] else 0

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass serve `epoch`. A position that was loaded in that epoch is kept."""
        if self._last_set == epoch - 1 and self._furthest[0] >= epoch:
            self.repeated_epoch = epoch
        unused = self._unused
        self._set(unused if unused is not None and unused.epoch == epoch else Position(epoch))
        self._last_set = epoch

    def hold_epoch(self) -> None:
        """Stay in the epoch that was just set, until another is set. Later passes are further rounds of it."""
        if self._next is None:  # A subclass's `set_epoch` did not pass the call on.
            return
        self._is_held = True
        if self._next.epoch == self._rounds_before[0] and self._rounds_before[1]:
            self._next = Position(self._next.epoch, round=self._rounds_before[1])

    def load(self, position: Position, rounds_before: int = 0) -> None:
        self._set(position)
        self._last_set, self._rounds_before = None, (position.epoch - 1, rounds_before)

    def begin(self, progress: Progress) -> None:
        """Record that a new pass has begun."""
        last, progress.times_set = self.latest, self._times_set
        if self._next is None:
            progress.follows_short_pass = last.follows_short_pass if last.is_cursor else last.is_short
            was_unfinished = last.is_short or not last.is_over
            progress.follows_unfinished_pass = (
                last.follows_unfinished_pass if last.leaves_epoch_unused else was_unfinished
            )
            if (other := self._leading).is_open and not (other.is_complete or other.is_cursor):
                progress.interrupted, other.interrupted = other, None
        if not last.is_cursor:
            self.abandoned = 0 if last.is_over else self.abandoned + 1
        self._next, self.latest, self._rounds_before = None, progress, _NO_ROUND

    def claim(self, progress: Progress) -> bool:
        """Reserve a pass's round. If another pass has reserved it, move this one to the next round and return False."""
        progress.state = PassState.CLAIMED
        if progress.times_set != self._times_set:
            return True
        if is_free := _round_of(progress.start) > self._furthest:
            self._furthest = _round_of(progress.start)
        else:
            self._furthest = self._furthest[0], self._furthest[1] + 1
            progress.start = replace(progress.start, epoch=self._furthest[0], round=self._furthest[1])
        return is_free

    def replan(self, progress: Progress, settings: EpochSettings, remaining: int) -> None:
        """Record the settings and the remaining patches of a pass that `claim` has moved."""
        progress.settings, progress.length = settings, progress.served + remaining

    def commit(self, progress: Progress, position: Position) -> None:
        """Record that a pass has delivered the patches before `position`. It becomes the latest pass again."""
        progress.served = position.delivered - progress.start.delivered
        if progress.is_cursor and (other := self._leading) is not progress and other.is_open:
            progress.interrupted = other
        self.latest = progress

    def finish(self, progress: Progress) -> None:
        """Record that the caller's loop has ended by itself."""
        progress.state = PassState.FINISHED

    def close(self, progress: Progress) -> None:
        """Record that the caller has dropped a pass's iterator."""
        if progress.is_open:
            progress.state = PassState.PEEK if progress.state is PassState.STARTED else PassState.ABANDONED

    def can_continue(self, cursor: Progress) -> bool:
        """Tell whether a cursor has patches left, and neither `set_epoch` nor another pass has overtaken it."""
        is_current = cursor.times_set == self._times_set
        return is_current and not cursor.is_complete and _round_of(cursor.start) > self._furthest

    def _set(self, position: Position) -> None:
        self._next, self._furthest, self._is_held = position, _NO_ROUND, False
        self._times_set += 1

    @property
    def _unused(self) -> Position | None:
        """The position that was set or loaded, or that a peek has left unused."""
        if self._next is None and self.latest.leaves_epoch_unused and _round_of(self.latest.start) > self._furthest:
            return self.latest.start
        return self._next

    @property
    def _last_used(self) -> tuple[int, int]:
        return max(_round_of(self.latest.start), self._furthest)

    @property
    def _leading(self) -> Progress:
        """The latest pass. If that was only a peek in the middle of another pass, it is the other pass."""
        latest, other = self.latest, self.latest.interrupted
        if other is None or not latest.leaves_epoch_unused:
            return latest
        # A cursor is never closed, and may be all that is left to train on.
        return other if (other.is_open if latest.is_cursor else not latest.is_open) else latest


def _round_of(position: Position) -> tuple[int, int]:
    return position.epoch, position.round
