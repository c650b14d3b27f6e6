"""Start a child process, and explain the cause if it cannot start."""

from __future__ import annotations

import contextlib
import io
import math
import multiprocessing
import os
import pickle
import signal
import threading
import types
from collections.abc import Callable
from typing import Any

from patchq.core.context import holding
from patchq.core.errors import WorkerError, error_like
from patchq.core.pickles import for_a_worker
from patchq.workers.child import Parent
from patchq.workers.sockets import limit_waits

MOST_DEATHS = 3
"""The deaths in a row after which the work is taken to be the cause. A single death may be the system's fault."""

LONG_WAIT = 60.0
"""The seconds between the log lines that say what a queue is waiting for."""

MOST_TIMEOUTS = 2

IMPORT_TIME = 30.0
"""The seconds, beyond the timeout, that a child that is not forked may take to import the script."""


class Child:
    """A child process, and the pipe to it. A worker is one, and so is the batch process."""

    def __init__(self, context: Any, name: str, target: Callable[..., None], *arguments: Any) -> None:
        """Start `target`, with a `Parent` and then the `arguments`."""
        self.connection, theirs = multiprocessing.Pipe()
        parent = Parent(theirs, os.getpid(), threading.current_thread() is threading.main_thread())
        self.process = context.Process(target=target, args=(parent, *arguments), name=name, daemon=True)
        with theirs:
            self.process.start()

    def send_first(self, pickled: bytes, timeout: float | None) -> None:
        """Send the result of `pickled_for`. The wait is limited, since a child may hang in its imports."""
        if not pickled:
            return
        limit_waits(self.connection, to_send=time_to_start(timeout))
        with contextlib.suppress(ConnectionError):  # If it has died, the next poll finds out.
            try:
                self.connection.send_bytes(pickled)
            except BlockingIOError:
                raise slow_start(timeout) from None
        limit_waits(self.connection)

    def close(self) -> int:
        """Free the pipe and the handle of a child that has ended, and return its exit code."""
        self.connection.close()
        code: int = self.process.exitcode or 0
        with contextlib.suppress(ValueError):
            self.process.close()
        return code


def context_of(method: Any) -> Any:
    """Return the multiprocessing context for a start method's name, for None, or for a context."""
    return multiprocessing.get_context(method) if isinstance(method, str | None) else method


def pickled_for(context: Any, value: Any, user_objects: Callable[[], list[tuple[str, Any]]]) -> bytes:
    """Pickle a value for a child that is not forked. multiprocessing's own pickler opens a file for each tensor."""
    if (method := context.get_start_method()) == "fork":
        return b""
    try:
        return _dumps(value)
    except Exception as error:
        culprit = next((name for name, thing in user_objects() if not _pickles(thing)), "The dataset or worker_init_fn")
        raise error_like(
            WorkerError,
            type(error),
            f"{culprit} cannot be pickled for workers started by {method} ({error}). Define it at the top level of "
            'a module, or pass multiprocessing_context="fork".',
        ) from error


def time_to_start(timeout: float | None) -> float:
    """Return the seconds that a child may take to start."""
    return (timeout or math.inf) + IMPORT_TIME


def describe_exit(code: int) -> str:
    return f"signal {signal.Signals(-code).name}" if -code in set(signal.Signals) else f"exit code {code}"


def failed_start(trace: str) -> WorkerError:
    return WorkerError(
        "A worker could not start. Under spawn and forkserver, every transform, sampler and dataset class must be "
        f"importable from a module.\n\n{trace}"
    )


def slow_start(timeout: float | None) -> WorkerError:
    return error_like(
        WorkerError,
        TimeoutError,
        f"A worker did not start within the timeout of {timeout:g} s. Look for a wait in worker_init_fn or, under "
        "spawn and forkserver, in the script's imports. Or raise timeout.",
    )


def died_starting(code: int) -> WorkerError:
    return WorkerError(
        f"A worker ended with {describe_exit(code)} as it started, {MOST_DEATHS} times. Under spawn and forkserver, "
        'the script must keep its work under `if __name__ == "__main__":`.'
    )


class _Pickler(pickle.Pickler):
    """A pickler that keeps a replaced method. Plain pickle saves only its name, and would load the class's own."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not types.MethodType:
            return NotImplemented
        function, owner = value.__func__, value.__self__
        classes = (*type(owner).__mro__, *getattr(owner, "__mro__", ()))
        members = (vars(kind).get(getattr(function, "__name__", "")) for kind in classes)
        is_its_own = any(getattr(member, "__func__", member) is function for member in members)
        return NotImplemented if is_its_own else (_bound, (function, owner))


def _bound(function: Callable[..., Any], owner: Any) -> types.MethodType:
    return types.MethodType(function, owner)


def _dumps(value: Any) -> bytes:
    with holding(for_a_worker, True):
        _Pickler(stream := io.BytesIO()).dump(value)
    return stream.getvalue()


def _pickles(value: Any) -> bool:
    try:
        _dumps(value)
    except Exception:
        return False
    return True
