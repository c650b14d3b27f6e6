"""Resume the weights that training has changed.

A restarted script builds its queue with the first weights again, and must get those that training had reached. A script
that now gives other weights means them. So a state holds the latest weights, and digests of the first ones.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch.utils.data import WeightedRandomSampler

from patchq.plan.state import State, reading_a_state
from patchq.plan.weights import Weights
from patchq.serving.arguments import weights_of
from patchq.serving.epochs.peers import digest_of


class ChangedWeights:
    """Follows a queue's `subject_weights`, or the weights of its `WeightedRandomSampler`."""

    def __init__(self, first: list[int]) -> None:
        self.first = first
        """Digests of the weights when the queue was built, and when its first pass began."""

    def note_first(self, queue: Any) -> None:
        if len(self.first) < 2:
            self.first = [*self.first, digest_of(_weights_in(queue))]

    def saved(self, queue: Any) -> dict[str, Any] | None:
        weights = _weights_in(queue)
        if weights is None or set(self.first) <= {digest_of(weights)}:
            return None
        return {"first": list(self.first), "latest": weights.tolist()}

    def to_restore(self, queue: Any, state: State) -> Weights | None:
        """Return the state's latest weights, if the queue has the weights that the saved run began with."""
        if (saved := state.extras.get("changed_weights")) is None:
            return None
        with reading_a_state():
            latest = np.array(saved["latest"], np.float64)
            return latest if digest_of(_weights_in(queue)) in (*saved["first"], digest_of(latest)) else None

    def restore(self, queue: Any, state: State, weights: Weights) -> None:
        """Give the queue these weights. They are written in place, since the script may go on changing them so."""
        self.first = list(state.extras["changed_weights"]["first"])
        held = getattr(*_place_in(queue))
        if isinstance(held, list):
            held[:] = weights.tolist()
        elif isinstance(held, torch.Tensor) and held.shape == weights.shape and not held.is_inference():
            held.detach().copy_(torch.from_numpy(weights))
        elif isinstance(held, np.ndarray) and held.shape == weights.shape and held.flags.writeable:
            held[:] = weights
        if not np.array_equal(_weights_in(queue), weights):  # type: ignore[arg-type]
            setattr(*_place_in(queue), torch.from_numpy(weights))


def _place_in(queue: Any) -> tuple[Any, str]:
    is_the_samplers = isinstance(queue.subject_sampler, WeightedRandomSampler)
    return (queue.subject_sampler, "weights") if is_the_samplers else (queue, "subject_weights")


def _weights_in(queue: Any) -> Weights | None:
    return weights_of(getattr(*_place_in(queue), None))
