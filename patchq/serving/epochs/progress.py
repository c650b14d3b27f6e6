"""The states of a pass, and the record of how far one has come."""

from __future__ import annotations

import enum
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from patchq.core.stats import Stats
from patchq.plan.position import Position
from patchq.serving.epochs.epoch_settings import EpochSettings


class PassState(enum.Enum):
    """The states of a pass. Only the `Clock` moves a pass from one to the next.

        STARTED --- a second batch is requested ---> CLAIMED --- the loop ends ---> FINISHED
           |                                            |
        the iterator is dropped                      the iterator is dropped
           v                                            v
          PEEK                                       ABANDONED

    A pass of one batch goes from STARTED straight to FINISHED. If another pass has claimed the same epoch first, a
    claim moves the pass to a further round of that epoch: its `start.round` is then above 0. A pass that a rank has
    made alone gives its claim back when it is dropped, and becomes a PEEK.
    """

    STARTED = enum.auto()
    PEEK = enum.auto()
    CLAIMED = enum.auto()
    ABANDONED = enum.auto()
    FINISHED = enum.auto()


@dataclass(eq=False)
class Progress:
    """The clock's record of one pass. Other classes read it, and only the clock changes it."""

    start: Position
    length: int
    """The number of patches that the pass delivers if it is not abandoned."""
    batch_size: int | None
    """The batch size. It is None for the cursor behind `queue[i]`, which never claims its epoch."""
    settings: EpochSettings | None = None
    """The settings that the pass began with. A copy of a queue has none."""
    stats: Stats = field(default_factory=Stats)
    state: PassState = PassState.STARTED
    served: int = 0
    times_set: int = 0
    """How often the clock had been set when the pass began."""
    short_passes_before: int = 0
    """How many passes in a row were short before this one."""
    can_redraw: bool = True
    """False in an evaluation, whose passes are all alike."""
    was_alone: bool = False
    claimed_after: tuple[int, int] = (-1, 0)
    """The round that had been claimed last before this pass's."""
    outlasted: int = 0
    """How often the clock had been set, when this pass last gave a batch while the set epoch was waiting."""
    interrupted: Progress | None = None
    """The pass that was still open when this one began."""

    def saved(self) -> dict[str, Any]:
        """Return the record as plain values, without the objects that belong to a running pass."""
        plain = {name: value for name, value in vars(self).items() if name not in ("settings", "stats", "interrupted")}
        return plain | {"start": asdict(self.start), "state": self.state.name}

    @classmethod
    def restored(cls, saved: dict[str, Any]) -> Progress:
        return replace(cls(**saved), start=Position(**saved["start"]), state=PassState[saved["state"]])

    @property
    def position(self) -> Position:
        """The position of the next patch."""
        return self.start.after(self.served).settled()

    @property
    def is_cursor(self) -> bool:
        return self.batch_size is None

    @property
    def is_open(self) -> bool:
        return self.state in (PassState.STARTED, PassState.CLAIMED)

    @property
    def is_complete(self) -> bool:
        """Whether every patch has been delivered. The state may not be FINISHED, since Lightning stops at `len()`."""
        return self.served >= self.length

    @property
    def is_over(self) -> bool:
        """Whether every patch has been delivered, or the caller's loop has ended."""
        return self.is_complete or self.state is PassState.FINISHED

    @property
    def is_on_last_batch(self) -> bool:
        """Whether the caller has received the last batch, and its loop has not yet ended."""
        return self.is_complete and not self.is_cursor and self.state is not PassState.FINISHED

    @property
    def is_short(self) -> bool:
        """Whether the pass has gone no further than its first batch."""
        return not self.is_cursor and self.state in (PassState.STARTED, PassState.PEEK)

    @property
    def leaves_epoch_unused(self) -> bool:
        """Whether the next pass serves the same epoch, so that a rank that peeks alone stays in step with the rest."""
        return not self.is_complete if self.is_cursor else self.is_short and not self.short_passes_before

    @property
    def must_claim(self) -> bool:
        """Whether the next batch is the pass's second."""
        has_had_a_batch = self.batch_size is not None and self.served >= self.batch_size
        return has_had_a_batch and self.state is PassState.STARTED and not self.is_complete
