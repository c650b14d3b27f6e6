"""The wrapper around a subject sampler's `set_epoch`, by which the queue learns of a call on the sampler alone."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np


class EpochWatch:
    """Stands in for a sampler's `set_epoch`, because `sampler.epoch` does not show a call with its value."""

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler
        self.calls = 0
        self.epoch = 0
        self._attribute: object = 0

    def __call__(self, epoch: int, *args: Any, **kwargs: Any) -> None:
        self.set_quietly(epoch, *args, **kwargs)
        self.epoch, self.calls = int(epoch), self.calls + 1

    def set_quietly(self, epoch: int, *args: Any, **kwargs: Any) -> None:
        type(self.sampler).set_epoch(self.sampler, epoch, *args, **kwargs)
        self._attribute = getattr(self.sampler, "epoch", None)

    def poll(self) -> None:
        """Count an epoch that was assigned, or set before the watch began, as a call."""
        epoch = getattr(self.sampler, "epoch", None)
        if isinstance(epoch, int | np.integer) and epoch != self._attribute and epoch >= 0:
            self._attribute, self.epoch, self.calls = epoch, int(epoch), self.calls + 1


def watch(sampler: Any) -> EpochWatch | None:
    """Put a watch on `sampler`, or find the one that it has. None if it has no `set_epoch`."""
    if not hasattr(type(sampler), "set_epoch"):
        return None
    known = sampler.set_epoch
    if isinstance(known, EpochWatch) and known.sampler is sampler:
        return known
    new = EpochWatch(sampler)
    with contextlib.suppress(AttributeError):  # A class with __slots__ can only be polled.
        sampler.set_epoch = new
    return new
