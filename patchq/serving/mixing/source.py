"""One source of a mix: a queue's epochs laid end to end, and cut into batches of one size."""

from __future__ import annotations

import itertools
import math
from collections.abc import Generator, Mapping
from typing import Any

from patchq.core.errors import ArgumentError
from patchq.core.pickles import held_in_pickles
from patchq.serving.batches.batcher import collate
from patchq.serving.engine import engine_of
from patchq.serving.mixing.joining import joined, rows_in

_MOST_EMPTY_EPOCHS = 100


@held_in_pickles
class Source:
    """Gives whole batches without end. A batch that an epoch's end cuts short is filled from the next epoch.

    The queue makes those two parts as batches of their own. So it never runs ahead of what has been delivered, and its
    own state is the source's.
    """

    def __init__(self, name: str, loader: Any) -> None:
        """The `loader` is a `SubjectsLoader` over the queue."""
        self.name, self.loader, self.queue = name, loader, loader.dataset
        self.size: int = loader.batch_size
        self._parts: Generator[Any, None, None] | None = None
        """The rest of the queue's present epoch."""
        self._is_compared = False
        self._before: dict[str, Any] | int = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_parts": None}

    @property
    def length(self) -> int:
        """The patches in an epoch. If a sampler's draw decides them, this is their mean, which never changes."""
        planner = engine_of(self.queue).setup().planner
        is_drawn = planner.order is not None and not (planner.order.constant or planner.order.splits)
        return (
            math.ceil(self.queue.num_subjects * planner.counts.sum() / len(planner.counts))
            if is_drawn
            else len(self.queue)
        )

    def take(self) -> Any:
        parts, held, ends = [], 0, 0
        while held < self.size:
            self._parts = self._parts or self._epoch(held)
            if (part := next(self._parts, None)) is None:
                self._parts, ends = None, ends + 1
                if ends > self.size + _MOST_EMPTY_EPOCHS:
                    raise ArgumentError(f"The subject sampler of {self.name!r} gives no subject that has patches.")
            else:
                parts.append(part)
                held += rows_in(part)
        return self.rejoined(parts, [f"Two epochs of {self.name!r}"] * len(parts))

    def rejoined(self, parts: list[Any], names: list[str]) -> Any:
        """Join batches that this source's loader has pinned or moved."""
        return parts[0] if len(parts) == 1 else self.loader._delivered(joined(parts, names))

    def compare_ranks(self) -> None:
        """Compare the next epoch that begins with the other ranks'. Each comparison leaves a note in their store."""
        self._is_compared = False

    def mark(self) -> None:
        """Remember the position before a step. Only near an epoch's end does that need a whole state."""
        progress = engine_of(self.queue).clock().latest
        is_inside = self._parts is not None and progress.length - progress.served > self.size
        self._before = progress.position.delivered if is_inside else self.queue.state_dict()

    def state(self, *, at_mark: bool = False) -> dict[str, Any]:
        if at_mark and isinstance(self._before, dict):
            return self._before
        return dict(self.queue.state_dict(), **{"delivered": self._before} if at_mark else {})

    def load(self, state: Mapping[str, Any]) -> None:
        self._end_pass()
        self.queue.load_state_dict(state)

    def seek(self, steps: int) -> None:
        """Go to where the source is after this many steps."""
        self._end_pass()
        engine_of(self.queue).seek(*divmod(steps * self.size, self.length))

    def _end_pass(self) -> None:
        parts, self._parts = self._parts, None
        if parts is not None:
            parts.close()

    def _epoch(self, held: int) -> Generator[Any, None, None]:
        """Yield the queue's next epoch, for a batch that has `held` rows already."""
        if not engine_of(self.queue).overrides.any:
            is_known, self._is_compared = self._is_compared, True
            yield from self.loader._batches(self.queue, held, is_known=is_known)
            return
        patches = iter(self.queue)  # A subclass may change each patch.
        while rows := list(itertools.islice(patches, self.size - held)):
            held = 0
            yield self.loader._delivered(collate(rows))
