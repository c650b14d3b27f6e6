"""The epochs of a mix. They only count steps: each source goes on through its own epochs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from patchq.core import group
from patchq.core.errors import StateError, whole_number
from patchq.core.pickles import held_in_pickles
from patchq.plan.state import State, reading_a_state
from patchq.serving.batches.chain import Batching
from patchq.serving.engine import engine_of
from patchq.serving.frameworks import recognising
from patchq.serving.frameworks.base import Framework, SplitOnly, running
from patchq.serving.mixing.checks import require_even_ranks
from patchq.serving.mixing.source import Source

VERSION = 1


@held_in_pickles
class Place(NamedTuple):
    """An epoch of the mix, and the steps of it that have been delivered."""

    epoch: int
    step: int = 0


@held_in_pickles
class Mix(IterableDataset[dict[str, Any]]):
    """Gives one batch of each source at each step, and keeps the position of them all."""

    def __init__(self, sources: list[Source], steps: int | None) -> None:
        self.sources, self.steps = sources, steps
        self.framework: Framework | None = None
        self.place = Place(0)
        self._last_set: int | None = None
        self._began: dict[str, Any] | None = None
        """The state at which the latest pass began, or None if the place has been set or loaded since."""
        self._is_loaded = self._must_seek = self._is_in_a_step = self._was_alone = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "framework": None, "state": self.state() if self._began else None}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        state = attributes.pop("state")
        vars(self).update(attributes)
        if state is not None:
            self.load(state)

    def __len__(self) -> int:
        return self.steps or max(1, *(source.length // source.size for source in self.sources))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if (framework := running(self.framework)) is not None:
            framework.before_pass(self, Batching())
        require_even_ranks(self.sources)
        self._settle()
        if self._began is not None:  # A pass of one step is a look at a batch, and leaves the epoch's number unused.
            self.place = Place(self._began["epoch"], self._began["step"]) if self._is_short() else self._following()
        epoch, first = self.place
        self._began = None
        began = self._began = self.state() | {"was_loaded": self._is_loaded}
        self._is_loaded = False
        steps, collectives = began["steps"], group.collectives_so_far() if group.live_rank_and_size() else None
        for source in self.sources:
            source.compare_ranks()
        try:
            for step in range(first, steps):
                batches = self._step()
                self.place, self._began, self._is_in_a_step = Place(epoch, step + 1), began, False
                yield batches
        except GeneratorExit:
            is_unfinished = self._began is began and self.place.step < steps
            self._was_alone = is_unfinished and collectives is not None and collectives == group.collectives_so_far()
            raise

    @property
    def is_over(self) -> bool:
        """Whether the latest pass has delivered its last step."""
        return self._began is not None and self.place.step >= self._began["steps"]

    def follow(self, framework: Framework | None) -> None:
        """Let a framework split the sources. It sets only the mix's epoch, and counts only the mix's steps."""
        if framework is not None and framework is not self.framework:
            self.framework = framework
            for source in self.sources:
                engine_of(source.queue).framework = SplitOnly(framework)

    def set_epoch(self, epoch: int) -> None:
        if recognising.is_counting_its_own_passes():
            return
        framework = running(self.framework)
        is_set_by_framework = framework is not None and framework.before_set_epoch()
        if self._was_alone:
            self._settle()
        moves_on = is_set_by_framework or (self._last_set is not None and epoch > self._last_set)
        following = self._following().epoch if self._began or self.place.step else self.place.epoch
        began = self._began
        if began is None and epoch in (self.place.epoch, self._last_set if self._is_loaded else None):
            pass  # It is set already, or a loaded position lies in it.
        elif epoch == following or (moves_on and epoch < following):
            self._settle()
            self.place, self._began, self._is_loaded = Place(epoch), None, False
        elif began is not None and epoch == began["epoch"] and (self._is_short() or not began["step"]):
            self.load(began)
        else:
            self._go_to(Place(epoch))
        self._last_set = epoch
        if framework is not None and is_set_by_framework:
            framework.after_set_epoch(self)

    def batches_left(self, _: Batching) -> int | None:
        """Return the next pass's steps if it starts in the middle of its epoch, and otherwise None."""
        return len(self) - self.place.step if self._began is None and self.place.step else None

    def skip_batches(self, count: int, _: Batching) -> None:
        """Make the next pass start after its epoch's first `count` steps, unless it starts later already."""
        if count > (place := self._following() if self._began else self.place).step:
            self._go_to(Place(place.epoch, count))

    def state(self) -> dict[str, Any]:
        if self._must_seek or (self._was_alone and self._is_short()):
            self._settle()
        steps = len(self) if self._began is None else self._began["steps"]
        place = self._following() if self.place.step >= steps else self.place
        sources = {source.name: source.state(at_mark=self._is_in_a_step) for source in self.sources}
        counts = {**place._asdict(), "steps": steps, "last_set_epoch": self._last_set}
        return {"version": VERSION, **counts, "sources": sources}

    def load(self, state: Mapping[str, Any]) -> None:
        if not (isinstance(state, Mapping) and state.get("version") == VERSION and "sources" in state):
            raise StateError("This is not the state of a MixedLoader of this release. Pass what state_dict() returned.")
        with reading_a_state():
            epoch, step, steps = (whole_number(name, state[name]) for name in ("epoch", "step", "steps"))
            saved, last_set = dict(state["sources"]), state["last_set_epoch"]
        if sorted(saved) != (names := sorted(source.name for source in self.sources)):
            raise StateError(f"The state has the sources {sorted(saved)}, and this loader has {names}. Use the same.")
        for source in self.sources:  # All are checked first, so that a refused state changes nothing.
            with _naming(source):
                engine_of(source.queue).check(State.from_dict(saved[source.name]))
        for source in self.sources:
            source.load(saved[source.name])
        # On another number of ranks, the epoch may have another length. The same share of it is done.
        self.place, self._last_set = Place(epoch, step * len(self) // max(1, steps)), last_set
        self._began, self._is_loaded = None, True
        self._must_seek = self._is_in_a_step = self._was_alone = False

    def _step(self) -> dict[str, Any]:
        self._settle()
        for source in self.sources:
            source.mark()
        self._is_in_a_step = True
        return {source.name: source.take() for source in self.sources}

    def _go_to(self, place: Place) -> None:
        self.place, self._began, self._must_seek = place, None, True
        self._is_loaded = self._is_in_a_step = self._was_alone = False

    def _settle(self) -> None:
        """Bring the sources to the place. Take back a step that has failed, and a pass that a rank has made alone."""
        if self._must_seek:
            self._must_seek, steps = False, self.place.epoch * len(self) + self.place.step
            for source in self.sources:
                source.seek(steps)
        elif self._was_alone and self._began is not None:
            self.load(began := self._began)
            self._is_loaded = began["was_loaded"]
        elif self._is_in_a_step:
            self.load(self.state())

    def _following(self) -> Place:
        return Place(self.place.epoch + 1)

    def _is_short(self) -> bool:
        return self._began is not None and self.place.step <= self._began["step"] + 1 and not self.is_over


@contextlib.contextmanager
def _naming(source: Source) -> Iterator[None]:
    try:
        yield
    except StateError as error:
        raise StateError(f"In the source {source.name!r}: {error}") from error
