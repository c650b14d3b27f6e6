"""The clock, which decides the epoch of each pass and records how far the pass has come."""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import Any

from patchq.plan.position import EPOCHS_END, Position
from patchq.plan.state import Past
from patchq.serving.epochs.epoch_settings import EpochSettings
from patchq.serving.epochs.progress import PassState, Progress
from patchq.serving.epochs.redraws import Redraws, mark_of

_NO_ROUND = (-1, 0)
_MANY_PEEKS = 100
_SAVED_AS_THEY_ARE = ("last_set", "sets_often", "times_set", "last_replay", "furthest")


class Clock:
    """Advances the epoch with each pass, unless the user sets one. No patch is served twice unless the user asks."""

    def __init__(self) -> None:
        self.latest = Progress(Position(0), length=0, batch_size=1, state=PassState.FINISHED)
        """The pass that last began or delivered a batch."""
        self._next: Position | None = Position(0)
        """The position that was set or loaded, until a pass begins."""
        self._pending: Position | None = None
        """The epoch that follows a loaded position, if it is not the next one."""
        self._last_set: int | None = None
        self._sets_often = False
        self._times_set = self._last_replay = 0
        self._furthest = _NO_ROUND
        """The last epoch and round that any pass has claimed since the clock was set."""
        self._redraws = Redraws()
        self._as_set = Position(0), Redraws()
        """The position and the redraws when the clock was last set or loaded. A replay goes back to them."""

    def saved(self) -> dict[str, Any]:
        """Return the clock as plain values, which a queue's pickle holds."""
        self.close(latest := replace(self._leading))  # A copy has none of the original's iterators.
        positions = {"next": self._next, "pending": self._pending, "as_set": self._as_set[0]}
        return {
            "latest": latest.saved(),
            **{name: position and asdict(position) for name, position in positions.items()},
            **{name: getattr(self, f"_{name}") for name in _SAVED_AS_THEY_ARE},
            "redraws": asdict(self._redraws),
            "redraws_as_set": asdict(self._as_set[1]),
        }

    def restore(self, saved: dict[str, Any]) -> None:
        self.latest = Progress.restored(saved["latest"])
        self._next, self._pending = (saved[name] and Position(**saved[name]) for name in ("next", "pending"))
        self._as_set = Position(**saved["as_set"]), Redraws(**saved["redraws_as_set"])
        self._redraws = Redraws(**saved["redraws"])
        vars(self).update({f"_{name}": saved[name] for name in _SAVED_AS_THEY_ARE})

    @property
    def current(self) -> Position:
        """The start of the epoch that was last set or begun."""
        return self._next or self._leading.start

    @property
    def upcoming(self) -> Position:
        """The position that the next pass starts from."""
        unused = self._unused or self._pending
        return self._redraws.fresh(unused or Position(self._last_used[0] + 1, shift=self._shift))

    @property
    def next_round(self) -> Position:
        """The start of a round of the latest epoch that no pass has served."""
        epoch, round_ = self._last_used
        return self._redraws.fresh(Position(epoch, round=round_ + 1))

    @property
    def is_between_peeks(self) -> bool:
        """Whether many passes in a row have stopped at their first batch, as `next(iter(loader))` in a loop does."""
        return self._next is None and self.latest.is_short and self.latest.short_passes_before >= _MANY_PEEKS

    @property
    def under_way(self) -> Progress | None:
        """The pass that `reached` refers to, or None if the clock has been set since that pass."""
        leading = self._leading
        goes_on = leading.outlasted == self._times_set > 0 and leading.is_open and not leading.is_complete
        return leading if self._next is None or goes_on else None

    @property
    def reached(self) -> Position:
        """The position of the first patch that has not been delivered. After an epoch, it is the start of the next."""
        if (progress := self.under_way) is None:
            return self._next or self.upcoming
        if progress.is_over:
            return self._pending or Position(max(progress.start.epoch, self._furthest[0]) + 1)
        if progress.was_alone and progress.leaves_epoch_unused and progress.served <= (progress.batch_size or 1):
            return self.upcoming  # The other ranks will load this state too, and have not had that batch.
        return progress.position

    @property
    def past(self) -> Past:
        """What a state at the position `reached` must hold of the earlier passes."""
        reached, furthest = self.reached, self._redraws.furthest
        is_pending = not reached.at_start and (self._pending or (self._next and self.under_way)) is not None
        count = max(self._redraws.count, reached.redraw)
        return Past(
            self._last_set, self._sets_often, is_pending, furthest if furthest > mark_of(reached) else None, count
        )

    def after(self, start: Position) -> Position:
        """Return where the next pass will probably start, if the pass from `start` is read to its end."""
        return self._redraws.after(start).fresh(self._pending or Position(start.epoch + 1))

    def set_epoch(self, epoch: int, *, may_replay: bool = True) -> None:
        """Make the next pass serve `epoch`. It is a replay, unless the epoch is above the one that was set last.

        A loaded position is kept if the run that saved it had set this epoch last. It is also kept if it lies in this
        epoch, unless it is a further pass of a run that sets each epoch.
        """
        unused, (given, redraws) = self._unused, self._as_set
        moves_on = self._last_set is not None and epoch > self._last_set
        is_as_set = unused is not None and _round_of(unused) == _round_of(given)
        if unused is not None and unused.epoch == epoch:
            kept = None if moves_on and self._sets_often and not unused.at_start else unused
        else:
            kept = unused if is_as_set and epoch == self._last_set else None
        if moves_on or not may_replay:
            start = kept or Position(epoch, shift=self._shift)
        else:
            is_again = is_as_set if kept else given.at_start and given.epoch == epoch == self._last_set
            start = given if is_again else Position(epoch)
            self._redraws = redraws if is_again else Redraws(mark_of(start), self._redraws.count)
            self._last_replay = self._times_set + 1
        self._sets_often |= moves_on and self._next is None
        self._set(start, self._pending if kept and epoch == self._last_set else None)
        self._last_set = epoch

    def forget_places(self) -> None:
        """Count a coming epoch as served in whole if a part of it was, because its patches now have other places."""
        start, furthest = self.upcoming, self._redraws.furthest
        if start.at_start and mark_of(start) < furthest:
            self._redraws = replace(self._redraws, furthest=(*furthest[:3], EPOCHS_END))

    def load(self, position: Position, past: Past) -> None:
        self._redraws = Redraws(past.furthest or mark_of(position), past.redraws)
        self._set(position, Position(past.last_set) if past.is_pending and past.last_set is not None else None)
        self._last_set, self._sets_often, self._last_replay = past.last_set, past.sets_often, self._times_set

    def begin(self, progress: Progress) -> None:
        """Record that a new pass has begun."""
        last, progress.times_set = self.latest, self._times_set
        if self._next is None:
            before = last.short_passes_before
            progress.short_passes_before = before if last.is_cursor else before + 1 if last.is_short else 0
            if (other := self._leading).is_open and not (other.is_complete or other.is_cursor):
                progress.interrupted, other.interrupted = other, None
        if self._pending is not None and progress.start.at_start and progress.interrupted is None:
            self._pending, self._furthest, progress.short_passes_before = None, _NO_ROUND, 0
        self._next, self.latest = None, progress
        self._redraws = replace(self._redraws, count=max(self._redraws.count, progress.start.redraw))

    def steer(self, progress: Progress) -> bool:
        """Decide where a pass's next batch comes from. Return True if the pass has a new `start`."""
        before = progress.start
        if progress.must_claim:
            self.claim(progress)
        is_behind = progress.start.delivered + progress.served < self._redraws.furthest[3]
        may_change = (is_behind or progress.start.redraw) and not progress.served % (progress.batch_size or 1)
        if may_change and not (position := progress.position).redraw:
            if progress.can_redraw and self._redraws.has_overtaken(position):
                self._move(progress, self._redraws.anew(progress.start))
            elif progress.start.redraw:
                self._move(progress, replace(progress.start, redraw=0, redraw_until=0))
        return progress.start is not before

    def claim(self, progress: Progress) -> None:
        """Reserve a pass's round. If another pass has reserved it, move this one to the next round."""
        progress.state = PassState.CLAIMED
        if progress.times_set != self._times_set:
            return
        progress.claimed_after, own = self._furthest, _round_of(progress.start)
        if own > self._furthest:
            self._furthest = own
            return
        epoch, round_ = self._furthest = self._furthest[0], self._furthest[1] + 1
        start = replace(progress.start, epoch=epoch, round=round_, redraw=0, redraw_until=0)
        was_served = progress.can_redraw and mark_of(start) < self._redraws.furthest
        self._move(progress, self._redraws.anew(start) if was_served else start)

    def replan(self, progress: Progress, settings: EpochSettings, remaining: int) -> None:
        """Record the settings and the remaining patches of a pass that has been moved."""
        progress.settings, progress.length = settings, progress.served + remaining

    def commit(self, progress: Progress, position: Position) -> None:
        """Record that a pass has delivered the patches before `position`. It becomes the latest pass again."""
        progress.served = position.delivered - progress.start.delivered
        if progress.is_cursor and (other := self._leading) is not progress and other.is_open:
            progress.interrupted = other
        if progress.can_redraw and progress.times_set >= self._last_replay:
            self._redraws = self._redraws.after(position)
        if self._next is not None:  # The pass was not left after all.
            progress.outlasted, self._next = self._times_set, replace(self._next, shift=0)
        self.latest = progress

    def finish(self, progress: Progress) -> None:
        """Record that the caller's loop has ended by itself."""
        progress.state = PassState.FINISHED

    def close(self, progress: Progress, *, was_alone: bool = False) -> None:
        """Record that the caller has dropped a pass's iterator.

        If the pass `was_alone`, the other ranks may have made no such pass. Then it is a peek, however far it has come.
        """
        if not progress.is_open:
            return
        progress.was_alone = was_alone and not progress.is_complete
        holds_claim = progress.times_set == self._times_set and self._furthest == _round_of(progress.start)
        if progress.was_alone and progress.state is PassState.CLAIMED and holds_claim:
            self._furthest, progress.state = progress.claimed_after, PassState.STARTED
        progress.state = PassState.PEEK if progress.state is PassState.STARTED else PassState.ABANDONED

    def can_continue(self, cursor: Progress) -> bool:
        """Tell whether a cursor has patches left, and neither `set_epoch` nor another pass has overtaken it."""
        is_current = cursor.times_set == self._times_set
        return is_current and not cursor.is_complete and _round_of(cursor.start) > self._furthest

    def _set(self, position: Position, pending: Position | None) -> None:
        self._next, self._pending, self._furthest = position, pending, _NO_ROUND
        self._as_set = position, self._redraws
        self._times_set += 1

    def _move(self, progress: Progress, start: Position) -> None:
        progress.start = start
        self._redraws = replace(self._redraws, count=max(self._redraws.count, start.redraw))

    @property
    def _unused(self) -> Position | None:
        """The position that was set or loaded, or that a peek has left unused."""
        latest = self.latest
        if self._next is not None or not latest.leaves_epoch_unused or _round_of(latest.start) <= self._furthest:
            return self._next
        seen = latest.position.delivered * latest.can_redraw
        return replace(latest.start, redraw=0, redraw_until=max(latest.start.redraw_until, seen))

    @property
    def _shift(self) -> int:
        """The `shift` that makes the next epoch begin where an unfinished pass has stopped."""
        if self._next is not None:
            return self._next.shift + self._next.delivered
        return 0 if self._leading.is_over else self._leading.start.shift + self._leading.position.delivered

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
