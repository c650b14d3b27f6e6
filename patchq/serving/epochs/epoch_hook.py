"""A hook on a subject sampler's `set_epoch`, so that the queue learns of a call on the sampler alone.

Reading `sampler.epoch` would miss a call that sets the same epoch again. The hook is on the sampler's class, and acts
only for the objects that a queue watches. So the sampler holds nothing of patchq's, and can be copied and pickled.
"""

from __future__ import annotations

import contextlib
import inspect
import weakref
from typing import Any

import numpy as np

from patchq.plan.subject_order import SubjectOrder

_watches: weakref.WeakValueDictionary[int, EpochWatch] = weakref.WeakValueDictionary()
"""The watches, by the id of their samplers. A watch keeps its sampler alive."""


class EpochWatch:
    """Counts the calls of one sampler's `set_epoch`, for as long as a queue holds it."""

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler
        self.calls = 0
        self.epoch = 0
        self.attribute: object = 0
        """The sampler's `epoch` when it was last seen."""
        _watches[id(sampler)] = self
        owner: Any = next(kind for kind in type(sampler).__mro__ if "set_epoch" in vars(kind))
        if inspect.isfunction(method := vars(owner)["set_epoch"]):
            with contextlib.suppress(TypeError):  # A class that cannot be changed can only be polled.
                owner.set_epoch = _Hook(method)

    def __call__(self, epoch: int, *args: Any, **kwargs: Any) -> Any:
        result = self.set_quietly(epoch, *args, **kwargs)
        self.epoch, self.calls = int(epoch), self.calls + 1
        return result

    def set_quietly(self, epoch: int, *args: Any, **kwargs: Any) -> Any:
        result = type(self.sampler).set_epoch(self.sampler, epoch, *args, **kwargs)
        self.attribute = getattr(self.sampler, "epoch", None)
        return result

    def poll(self) -> None:
        """Count it as a call if the sampler's epoch was assigned directly, or was set before the watch began."""
        epoch = getattr(self.sampler, "epoch", None)
        if isinstance(epoch, int | np.integer) and epoch != self.attribute and epoch >= 0:
            self.attribute, self.epoch, self.calls = epoch, int(epoch), self.calls + 1


class _Hook:
    """Replaces the `set_epoch` method in its class. A sampler that is not watched gets the original method."""

    def __init__(self, method: Any) -> None:
        self._method = method

    def __get__(self, sampler: Any, kind: type | None = None) -> Any:
        # A call through `super()` is part of the call that is being counted.
        if (found := _watches.get(id(sampler))) is not None and type(sampler).set_epoch is self._method:
            return found
        return self._method.__get__(sampler, kind)


class WatchedOrder(SubjectOrder):
    """A subject order that shares its epoch with its sampler, in both directions."""

    def __init__(self, sampler: Any) -> None:
        super().__init__(sampler)
        has_epoch = hasattr(type(sampler), "set_epoch")
        self._watch = (_watches.get(id(sampler)) or EpochWatch(sampler)) if has_epoch else None
        self._calls_seen = 0

    def saved(self) -> dict[str, Any]:
        """Return what is known beyond the sampler itself, as plain values, which a queue's pickle holds."""
        draws = {name: getattr(self, name) for name in ("drawn", "drawn_for", "history", "generator_paths")}
        watch = self._watch and (self._watch.epoch, self._watch.attribute, self._watch.calls != self._calls_seen)
        return {"draws": draws | {"drawn": dict(self.drawn)}, "watch": watch}

    def restore(self, saved: dict[str, Any]) -> None:
        vars(self).update(saved["draws"])
        if self._watch is not None:
            self._watch.epoch, self._watch.attribute, is_requested = saved["watch"]
            self._calls_seen = self._watch.calls - is_requested

    def requested_epoch(self) -> int | None:
        """Return the epoch that the user has set on the sampler since the last call, or None."""
        if self._watch is None:
            return None
        self._watch.poll()
        seen, self._calls_seen = self._calls_seen, self._watch.calls
        return self._watch.epoch if seen != self._calls_seen else None

    def tell_epoch(self, epoch: int) -> None:
        if self._watch is not None:
            self._watch.set_quietly(epoch)
