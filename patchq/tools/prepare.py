"""Fill the cache ahead of training."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import numpy as np
from tqdm.auto import tqdm

from patchq.core.errors import ArgumentError, SubjectError
from patchq.core.machine import pretty_size
from patchq.core.refusals import allowing
from patchq.core.visit_log import NO_ROOM, VisitLog
from patchq.patches.maker import VisitTask
from patchq.patches.modes import mode_for
from patchq.plan.visits import Visit
from patchq.serving.setup import Setup
from patchq.workers.ordered_map import OrderedMap, spare_cores

_MOST_REFUSED = 8
"""The cache is full when this many subjects in a row do not fit. One alone may be unusually large."""


class _Filler(VisitTask):
    """Builds one subject's entry in a worker."""

    def make(self, request: Visit) -> tuple[int | None, list[str], str | None]:
        """Build an entry. Return its size or None if it did not fit, any warnings, and any error message."""
        source, log = self.maker.source, VisitLog()
        try:
            with self.maker.naming_subject(request), allowing(source.allow), source.foresight.files_of(request):
                stored = source.stored(request, log)
                if stored is None or not stored.is_on_disk:
                    return None if log.visits[NO_ROOM] else 0, log.warnings, None
                if self.maker.rule is not None and source.plans.of(request).prefix.obstacle is None:
                    mode_for(self.maker, request, stored, log)  # This stores the sampler's index.
        except SubjectError as error:
            return 0, log.warnings, str(error)
        return 0 if stored.entry is None else stored.entry.file.identity[1], log.warnings, None


def prepare(setup: Setup, warn: Callable[[str], None]) -> None:
    if setup.maker.source.cache is None:
        raise ArgumentError("prepare() fills the cache, and this queue has none. Pass cache_dir to the Queue.")
    world, indices = setup.planner.world, setup.planner.own_subjects
    # Ranks that all call this start far apart, and so share the work.
    indices = np.roll(indices, -(len(indices) * world.rank // world.size))
    visits = [Visit(index, (), quota=0, seed=0, key=(0,)) for index in indices.tolist()]
    errors, total, refused = [], 0, 0
    setup.begin()
    tickets = OrderedMap(_Filler(setup.maker), visits, setup.workers or spare_cores(), setup.options)
    bar = tqdm(total=len(visits), desc="Caching", unit="subject", disable=world.rank > 0)
    with contextlib.closing(tickets), bar:
        for done, ticket in enumerate(tickets, 1):
            size, warnings, error = ticket.answer or (0, [], str(ticket.error))
            errors += [error] if error else []
            total, refused = total + (size or 0), refused + 1 if size is None else 0
            for warning in warnings:
                warn(warning)
            bar.set_postfix_str(f"about {pretty_size(total / done * len(visits))} in all", refresh=False)
            bar.update()
            if refused == _MOST_REFUSED:
                break
    if errors:
        message = "\n".join([f"{len(errors)} of {len(visits)} subjects failed. The others are cached.", *errors])
        if not setup.skips:
            raise SubjectError(message)
        warn(message)
