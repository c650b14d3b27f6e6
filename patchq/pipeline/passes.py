"""What a queue's passes share, and what outlasts them."""

from __future__ import annotations

import copy
import dataclasses
import threading
import weakref
from typing import Any

from patchq import system
from patchq.pipeline import resume
from patchq.pipeline.notices import Notices
from patchq.pipeline.resume import Terms
from patchq.pipeline.server import Server
from patchq.pipeline.setup import Setup
from patchq.plan.clock import Clock
from patchq.plan.position import Position
from patchq.plan.state import State
from patchq.stats import Stats

_all_passes: weakref.WeakSet[Passes] = weakref.WeakSet()


class Passes:
    """The clock and the server of one queue, with the latest figures and the warnings already given."""

    def __init__(self, clock: Clock, copied_state: dict[str, Any] | None = None) -> None:
        self.clock, self.server = clock, Server()
        self.stats, self.notices = Stats(), Notices()
        self.lock = threading.RLock()
        """Held while a pass begins or takes a step, since two threads may have one each."""
        self._loaded: Terms | None = None
        self._copied_state = copied_state
        """In a copy of a queue, it stands for the terms of the position that was copied."""
        _all_passes.add(self)

    def state(self, setup: Setup) -> dict[str, Any]:
        """The position that has been reached, under the settings that it was reached under."""
        position, pass_ = self.clock.reached, self.clock.under_way
        if pass_ is not None and pass_.complete and not pass_.exhausted and pass_.batch_size and pass_.terms:
            steps = -(-pass_.served // pass_.batch_size)  # This rank has finished, and others may not have.
            position = pass_.terms.job_position(pass_.start, steps, pass_.batch_size) or position
        if position.at_start:
            return resume.state_at_start(setup, position, self.clock.rounds_before).to_dict()
        terms = self._loaded if pass_ is None else pass_.terms
        if terms is None and self._copied_state is not None:
            return copy.deepcopy(self._copied_state)
        return (terms or Terms(setup, position)).state_at(position).to_dict()

    def load(self, setup: Setup, state: State) -> None:
        """Go on from a state that has been admitted."""
        self.clock.load(state.position, state.rounds_before)
        self._loaded = None if state.position.at_start else resume.terms_of(setup, state)

    def loaded_terms(self, setup: Setup, position: Position) -> Terms:
        """The terms for a pass that starts in mid-epoch, as only one from a loaded position does."""
        if self._loaded is None:
            if self._copied_state is None:
                self._loaded = Terms(setup, position)
            else:
                resume.admit(setup, state := State.from_dict(self._copied_state), self.notices.warn)
                self._loaded = resume.terms_of(setup, dataclasses.replace(state, position=position))
        self._loaded = self._loaded.under(setup, position, self.notices.warn)
        return self._loaded


def _renew_locks() -> None:
    """Another thread may hold one at the moment of a fork."""
    for passes in _all_passes:
        passes.lock = threading.RLock()


system.at_fork(after_in_child=_renew_locks)
