"""What patchq raises. One root, and each error also inherits the built-in that TorchIO raises."""

from __future__ import annotations

import functools
from typing import Any, TypeVar

E = TypeVar("E", bound="PatchqError")

# Narrowest first.
_BUILT_INS = (
    *(FileNotFoundError, PermissionError, TimeoutError, OSError, KeyError, IndexError, ValueError, TypeError),
    *(ZeroDivisionError, FloatingPointError, AttributeError, AssertionError, MemoryError, ImportError),
    NotImplementedError,
)


class PatchqError(Exception):
    """The root of every error that patchq raises."""

    def __str__(self) -> str:
        # KeyError would print the message in quotes, with its line breaks escaped.
        return str(self.args[0]) if self.args else ""


class ArgumentError(PatchqError, ValueError):
    """An argument, a combination of arguments or a dataset description cannot work."""


class StateError(PatchqError, ValueError):
    """A saved state does not belong to this queue."""


class SubjectError(PatchqError, RuntimeError):
    """One subject could not be read, transformed or sampled."""


class WorkerError(PatchqError, RuntimeError):
    """The worker processes cannot run at all."""


def error_like(error: type[E], built_in: type[BaseException], message: str) -> E:
    """Make an `error` that handlers of `built_in`, or of its nearest built-in parent, catch too."""
    nearest = next((kind for kind in _BUILT_INS if issubclass(built_in, kind)), Exception)
    made: E = _blend(error, nearest)(message)  # type: ignore[arg-type]
    return made


@functools.cache
def _blend(error: type[PatchqError], built_in: type[BaseException]) -> Any:
    if issubclass(error, built_in):
        return error

    def reduce(self: PatchqError) -> tuple[Any, ...]:
        return error_like, (error, built_in, str(self))

    return type(error.__name__, (error, built_in), {"__reduce__": reduce, "__module__": error.__module__})


def whole_number(name: str, value: Any, minimum: int = 0) -> int:
    """Return `value` as an int, or raise an error that names it."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise error_like(ArgumentError, TypeError, f"{name} must be an integer, not {value!r}.")
    if value < minimum:
        raise ArgumentError(f"{name} must be at least {minimum}, not {value}.")
    return int(value)


def one_of(name: str, value: Any, *choices: str) -> None:
    """Raise unless `value` is among `choices`."""
    if value not in choices:
        raise ArgumentError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}.")
