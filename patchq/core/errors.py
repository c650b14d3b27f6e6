"""The errors that patchq raises. Each one also inherits from the built-in error that TorchIO would raise."""

from __future__ import annotations

import contextlib
import errno
import functools
import itertools
import math
import re
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, Concatenate, ParamSpec, TypeVar

from patchq.core.context import holding
from patchq.core.pickles import held_in_pickles

E = TypeVar("E", bound="PatchqError")
P = ParamSpec("P")
S = TypeVar("S")
T = TypeVar("T")

_RETRY_AFTER = (0.1, 0.4, 1.5)

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

_SECRETS = re.compile(r"(?i)(https?://)(?:[^/\s]*@)?([^\s?]*)(?:\?[^\s'\"]*)?|(://)[^/\s]*:[^/\s]*@")

_other_names: ContextVar[tuple[tuple[str, str], ...]] = ContextVar("other_names", default=())

# Narrowest first.
_BUILT_INS = (
    *(FileNotFoundError, PermissionError, TimeoutError, ConnectionError, OSError, KeyError, IndexError, ValueError),
    *(TypeError, ZeroDivisionError, FloatingPointError, AttributeError, AssertionError, MemoryError, ImportError),
    NotImplementedError,
)


class PatchqError(Exception):
    """The base class of every error that patchq raises. If a built-in error caused it, it is of that class too.

    Example:
        >>> import patchq
        >>> try:
        ...     patchq.load_subjects("nowhere")
        ... except patchq.PatchqError as error:
        ...     print(isinstance(error, FileNotFoundError))
        True
    """

    def __init__(self, *args: object) -> None:
        super().__init__(*(as_shown(part) if isinstance(part, str) else part for part in args))

    def __str__(self) -> str:
        # KeyError would print the message in quotes, with its line breaks escaped.
        return printable(str(self.args[0])) if self.args else ""


class ArgumentError(PatchqError, ValueError):
    """An argument, a combination of arguments or a dataset description cannot work.

    Example:
        >>> import patchq
        >>> patchq.World(rank=2, size=2)
        Traceback (most recent call last):
        patchq.ArgumentError: The rank must be below the world size, 2, not 2.
    """


class StateError(PatchqError, ValueError):
    """A saved state does not belong to this queue.

    Example:
        >>> import patchq
        >>> queue = patchq.Queue(patchq.load_subjects("data_samples"), 16, 2, patchq.ForegroundSampler(8))
        >>> queue.load_state_dict({"epoch": 3})
        Traceback (most recent call last):
        patchq.StateError: This is not a patchq state. Pass what state_dict() returned.
    """


class SubjectError(PatchqError, RuntimeError):
    """One subject could not be read, transformed or sampled. The message names it, its files and the fix.

    Example:
        >>> import patchq, torch, torchio as tio
        >>> subjects = [tio.Subject(t1=tio.ScalarImage(tensor=torch.rand(1, 8, 8, 8)))]
        >>> try:
        ...     list(patchq.Queue(subjects, 16, 2, tio.UniformSampler(9)))
        ... except patchq.SubjectError as error:
        ...     print(str(error).split(". ")[0])
        Subject 0 on rank 0: It is 8×8×8, smaller than the 9×9×9 patch
    """


class WorkerError(PatchqError, RuntimeError):
    """The worker processes cannot run at all.

    Example:
        >>> import patchq
        >>> subjects, sampler = patchq.load_subjects("data_samples"), patchq.ForegroundSampler(8)
        >>> options = {"num_workers": 1, "multiprocessing_context": "spawn", "patch_transform": lambda patch: patch}
        >>> try:
        ...     list(patchq.Queue(subjects, 16, 2, sampler, **options))
        ... except patchq.WorkerError as error:
        ...     print(str(error).split(" (")[0])
        <lambda> cannot be pickled for workers started by spawn
    """


def printable(text: str) -> str:
    """Escape the characters that could steer a terminal, or that cannot be encoded. A file's name may have any."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def without_secrets(text: str) -> str:
    """Remove the login and the query from each URL in a text."""
    return _SECRETS.sub(r"\1\2\3", text) if "://" in text else text


def renaming(folder: str, name: str) -> contextlib.AbstractContextManager[None]:
    """Let the messages that are made in a block show another name for a folder."""
    return holding(_other_names, (*_other_names.get(), (folder, name)))


def as_shown(message: str) -> str:
    """Return a message as users may see it, with no secret and no temporary name."""
    for folder, name in _other_names.get():
        message = message.replace(folder, name)
    return without_secrets(message)


def causes_of(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error, and then each error that has led to it."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def retried(method: Callable[Concatenate[S, P], T]) -> Callable[Concatenate[S, P], T]:
    """Make a method that reads try again after a pause, if a network's file system has failed for a moment."""

    def patient(self: S, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        for pause in _RETRY_AFTER:
            try:
                return method(self, *arguments, **keywords)
            except Exception as error:
                if not any(getattr(one, "errno", None) in (errno.EIO, errno.ESTALE) for one in causes_of(error)):
                    raise
            time.sleep(pause)
        return method(self, *arguments, **keywords)

    return patient


@held_in_pickles
def error_like(error: type[E], built_in: type[BaseException], message: str) -> E:
    """Make an `error` that is also an instance of `built_in`, or of its nearest built-in parent."""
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


def described(error: BaseException) -> str:
    """Return an exception's class and message. If it has no message, name the function that raised it."""
    if str(error) or not (frames := traceback.extract_tb(error.__traceback__)):
        return f"{type(error).__name__}: {error}"
    return f"{type(error).__name__} in {frames[-1].name} ({frames[-1].filename}, line {frames[-1].lineno})"


def with_traceback(error: BaseException, kind: type[E]) -> E:
    """Return a worker's error with the traceback in its message, because an exception's cause is not pickled."""
    trace = "".join(traceback.format_exception(error.__cause__ or error))
    return error_like(kind, type(error), f"{error}\n\nIn the worker:\n{trace}")


@contextlib.contextmanager
def naming_subject(subject: Callable[[], str]) -> Iterator[None]:
    """Make any error in the block a `SubjectError` that begins with the subject's name."""
    try:
        yield
    except Exception as error:
        cause = str(error) if isinstance(error, SubjectError) else described(error)
        chain: list[BaseException] = [error]
        for one in chain:  # A traceback shows these too.
            one.args = tuple(printable(part) if isinstance(part, str) else part for part in one.args)
            if (earlier := one.__cause__ or one.__context__) is not None and all(earlier is not seen for seen in chain):
                chain.append(earlier)
        raise error_like(SubjectError, type(error), f"{subject()}: {cause}") from error


def first_few(items: Iterable[object], most: int = 12, separator: str = ", ") -> str:
    """Return the first items as text for a message, with dots in place of the rest."""
    shown = list(map(str, itertools.islice(items, most + 1)))
    return separator.join(shown if len(shown) <= most else [*shown[:most], "..."])


def whole_number(name: str, value: Any, minimum: int = 0, maximum: float = math.inf) -> int:
    """Return `value` as an int, or raise an error that names it."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise error_like(ArgumentError, TypeError, f"{name} must be an integer, not {value!r}.")
    if value < minimum:
        raise ArgumentError(f"{name} must be at least {minimum}, not {value}.")
    if int(value) > maximum:
        raise ArgumentError(f"{name} must be at most {maximum}, not {value}.")
    return int(value)


def one_of(name: str, value: Any, *choices: str | None) -> None:
    """Raise an error unless `value` is among `choices`."""
    if value not in choices:
        raise ArgumentError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}.")
