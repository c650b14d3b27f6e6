"""Save and restore a subject sampler whose draws depend on its earlier draws.

Such a sampler has a random generator of its own, a counter, or a list that it shuffles in place. Whatever it is, a new
sampler gets there by making the same draws again, and that also works on a rank that did not save the state. The rank
that did save it gets its generators back too, since the script may not have seeded them.
"""

from __future__ import annotations

import itertools
from typing import Any

from patchq.core.isolation.generators import restore_from_json, state_as_json
from patchq.plan.subject_order import SubjectOrder


def saved(order: SubjectOrder | None) -> dict[str, Any] | None:
    """Return what a state must hold of the sampler, or None if its draws depend only on the seed and the epoch."""
    if order is None or not order.history:
        return None
    generators = {path: state_as_json(generator) for path, generator in order.used_generators().items()}
    return {"epochs": [[run.start, run.stop] for run in order.history], "generators": generators}


def restore(order: SubjectOrder, state: dict[str, Any] | None, seed: int, rank: int, *, is_own: bool) -> None:
    """Bring a sampler to the point that `saved` has described."""
    order.forget_draws()
    order.drawn_for = seed, rank
    if state is None:
        return
    order.rewind()  # `len()` may have drawn from it already, with another seed.
    history = tuple(range(start, stop) for start, stop in state["epochs"])
    for epoch in () if order.history else itertools.chain(*history):  # A copy cannot be rewound.
        order.draw_anew(epoch, seed, rank)
    if is_own:
        order.forget_draws()
        order.history, order.generator_paths = history, frozenset(state["generators"])
        for path, generator in order.used_generators().items():
            restore_from_json(generator, state["generators"][path])
