"""Give everything that a checkpoint can hold a name that does not depend on its file.

A pickle finds a class or a function by its module and its name. Ours all say that their module is the package, so a
file can move freely. A change to their attributes needs an upgrade in released_pickles.py.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from multiprocessing.context import get_spawning_popen
from typing import Any, TypeVar

T = TypeVar("T", bound=Callable[..., Any])

_held: dict[str, Any] = {}

for_a_worker = ContextVar("for_a_worker", default=False)
"""Whether the pickle that is being made goes straight to one of patchq's own processes."""


def publish(package: str, *things: Any) -> None:
    """Make these classes and functions pickle as names in `package`, which exports them."""
    for thing in filter(callable, things):
        thing.__module__ = package


def held_in_pickles(thing: T) -> T:
    """Mark a class or a function that is not public, but that a public object holds. Its name must never change."""
    publish("patchq", _held.setdefault(thing.__name__, thing))
    return thing


def find_held(name: str) -> Any:
    """Return the marked object of this name. It is the package's `__getattr__`, so these names are not exported."""
    if name not in _held:
        raise AttributeError(f"module 'patchq' has no attribute {name!r}")
    return _held[name]


def is_for_a_child() -> bool:
    """Tell whether the pickle that is being made starts a process, and so is never stored. It may hold secrets."""
    return for_a_worker.get() or get_spawning_popen() is not None
