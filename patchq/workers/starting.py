"""Start a child process, and say why if it cannot start."""

from __future__ import annotations

import contextlib
import math
import multiprocessing
import os
import pickle
import signal
import socket
import struct
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from patchq.errors import WorkerError, error_like

MOST_DEATHS = 3
"""One death may be the system's doing. This many in a row are the work's."""

IMPORT_TIME = 30.0
"""Seconds beyond the timeout for a child that is not forked to import the script and its libraries."""


def context_of(method: Any) -> Any:
    """The multiprocessing context for a start method's name, for None, or for a context."""
    return multiprocessing.get_context(method) if isinstance(method, str | None) else method


def pickled_for(context: Any, duties: Any, user_objects: Callable[[], list[tuple[str, Any]]]) -> bytes:
    """What a child that is not forked must be sent. multiprocessing's own pickle opens a file for each tensor."""
    if (method := context.get_start_method()) == "fork":
        return b""
    try:
        return pickle.dumps(duties)
    except Exception as error:
        culprit = next((name for name, thing in user_objects() if not _pickles(thing)), "The dataset or worker_init_fn")
        raise error_like(
            WorkerError,
            type(error),
            f"{culprit} cannot be pickled for workers started by {method} ({error}). Define it at the top level of "
            'a module, or pass multiprocessing_context="fork".',
        ) from error


def send_first(connection: Connection, pickled: bytes, timeout: float | None) -> None:
    """Send a child what `pickled_for` made. One that hangs in its imports never reads it."""
    if not pickled:
        return
    with socket.socket(fileno=os.dup(connection.fileno())) as end:
        end.setblocking(True)  # Whatever the program's default for sockets.

        def limit_sends(seconds: int) -> None:
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", seconds, 0))

        limit_sends(0 if timeout is None else math.ceil(min(timeout + IMPORT_TIME, 1e9)))
        with contextlib.suppress(ConnectionError):  # If it has died, the next poll finds out.
            try:
                connection.send_bytes(pickled)
            except BlockingIOError:
                raise slow_start(timeout) from None
        limit_sends(0)


def can_tie() -> bool:
    """Whether a child can be made to die with this thread, which suits only a thread that lasts."""
    return threading.current_thread() is threading.main_thread()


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


def _pickles(value: Any) -> bool:
    try:
        pickle.dumps(value)
    except Exception:
        return False
    return True
