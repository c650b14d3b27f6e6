"""Remember a subject sampler as it was before its first draw, so that a loaded state can draw from there again."""

from __future__ import annotations

import copy
import operator
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from patchq.core.isolation.generators import generators_in, restore_from_json, state_as_json

DATA = (Dataset,)
"""What a sampler may hold without drawing from it."""

_COPIED_TYPES = (int, list, np.ndarray, type(None))


class FirstState:
    """A sampler's attributes and generators before its first draw."""

    def __init__(self, sampler: Any) -> None:
        attributes = getattr(sampler, "__dict__", {}).items()
        self._attributes = {name: copy.copy(value) for name, value in attributes if isinstance(value, _COPIED_TYPES)}
        self._generators = [(one, state_as_json(one)) for one in generators_in("", sampler, DATA).values()]

    def changed_in(self, sampler: Any) -> FirstState:
        """Keep only what the first draw has changed, since the user may change the rest."""
        attributes = self._attributes.items()
        self._attributes = {name: old for name, old in attributes if not _is_equal(old, getattr(sampler, name, None))}
        self._generators = [(one, state) for one, state in self._generators if state_as_json(one) != state]
        return self

    def restore(self, sampler: Any) -> None:
        for name, value in self._attributes.items():
            setattr(sampler, name, copy.copy(value))
        for generator, state in self._generators:
            restore_from_json(generator, state)


def _is_equal(old: Any, new: Any) -> bool:
    if isinstance(old, list):
        return isinstance(new, list) and len(old) == len(new) and all(map(operator.is_, old, new))
    return bool(np.array_equal(old, new))
