"""Serve a pass through the methods of a user's subclass of the queue, as `tio.Queue` would.

With `tio.Queue`, a loader asks for `queue[i]` for each `i` below `len(queue)`, and gets the next patch each time.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from patchq.core.context import holding
from patchq.core.errors import ArgumentError
from patchq.core.isolation.modules import names_in
from patchq.data.subjects import Subject
from patchq.serving.epochs.single_pass import Pass, one_by_one

_BY_INDEX = ("__getitem__", "__len__", "iterations_per_epoch")
_NEVER_CALLED = (
    *("_fill", "_get_next_subject", "_get_subject_num_samples", "_get_subjects_iterable", "_get_first_item"),
    *("_initialize_subjects_iterable", "_shuffle_patches_list", "subjects_iterable", "__getitems__"),
)

_asking: ContextVar[tuple[object, _Supply] | None] = ContextVar("asking", default=None)
"""The queue whose `__getitem__` a pass is calling in this thread, and the supply of its patches."""


class Overrides:
    """Records which methods of the `base` queue a subclass has overridden."""

    def __init__(self, kind: type, base: type) -> None:
        self._kind = kind
        self.by_index = any(getattr(kind, name) is not getattr(base, name) for name in _BY_INDEX)
        """Whether a pass must ask the queue for each patch by index."""
        self.any = self.by_index or kind.__iter__ is not base.__iter__  # type: ignore[attr-defined]
        self._own_classes = [one for one in kind.__mro__ if one not in base.__mro__]

    def refuse_lost_overrides(self) -> None:
        """Refuse a subclass that changes what `tio.Queue` serves through a method that nothing here calls."""
        members = [member for one in self._own_classes for member in vars(one).items()]
        functions = [(name, getattr(member, "fget", member)) for name, member in members]
        called = {
            used
            for name, function in functions
            if inspect.isfunction(function) and name not in _NEVER_CALLED
            for _, used in names_in(function.__code__)
        }
        if names := [name for name in _NEVER_CALLED if name in dict(members) and name not in called]:
            raise ArgumentError(
                f"{self._kind.__name__} defines {', '.join(names)}, which patchq's queue never calls, so the patches "
                "would not be those that tio.Queue gives. Use num_samples, a subject sampler or patch_transform "
                "instead, or override __getitem__."
            )

    def doubled(self) -> Iterator[str]:
        for one in self._own_classes:
            if "__iter__" in vars(one) and "__getitem__" in vars(one):
                yield (
                    f"{one.__name__}.__iter__ calls the queue's own, which calls {one.__name__}.__getitem__ for each "
                    "patch. If both make the same change, it is made twice: keep only __getitem__."
                )


def by_index(queue: Any, indices: Callable[[], range], begin: Callable[[bool], Pass]) -> Iterator[Any]:
    """Yield `queue[i]` for each index. `begin` starts the next pass, or with True a further round of its epoch."""
    supply, left, given = _Supply(begin), indices(), 0
    while given < len(left):
        with holding(_asking, (queue, supply)):
            item = queue[left[given]]
        if not given:  # The length is this epoch's only now that the pass has begun.
            left = indices()
        given += 1
        yield item
    supply.finish(was_empty=not given)


def supply_for(queue: object) -> _Supply | None:
    """Return the supply that `Queue.__getitem__` must take its patch from, or None if no pass made the call."""
    asking = _asking.get()
    return asking[1] if asking is not None and asking[0] is queue else None


class _Supply:
    """Gives one pass's patches, and then fresh ones. An override may take several patches for each that it returns."""

    def __init__(self, begin: Callable[[bool], Pass]) -> None:
        self._begin = begin
        self._pass: Pass | None = None
        self._patches: Iterator[Subject] = iter(())

    def take(self) -> Subject:
        if (patch := next(self._patches, None)) is None:
            self._pass = self._begin(self._pass is not None)
            self._patches = self._pass.deliver(one_by_one)
            if (patch := next(self._patches, None)) is None:
                raise ArgumentError("The epoch has no patches on this rank, so none can be served.")
        return patch

    def finish(self, *, was_empty: bool) -> None:
        """End the pass. An empty pass must end too, or a queue that was resumed at an epoch's end would stay there."""
        if (last := self._begin(False) if was_empty else self._pass) is not None:
            last.finish()
