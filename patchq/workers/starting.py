"""Start a child process, set it apart from its parent, and say why if it cannot start."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import multiprocessing
import os
import pickle
import select
import signal
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import SimpleITK as sitk
import torch
from threadpoolctl import threadpool_limits

from patchq.errors import WorkerError, error_like

MOST_DEATHS = 3
"""One death may be the system's doing. This many in a row are the work's."""

_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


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


def died_starting(code: int) -> WorkerError:
    return WorkerError(
        f"A worker ended with {describe_exit(code)} as it started, {MOST_DEATHS} times. Under spawn and forkserver, "
        'the script must keep its work under `if __name__ == "__main__":`.'
    )


def leave_the_parent(tied: bool) -> None:
    """In a new child, drop what a fork inherits and must not use, and keep out of the trainer's way."""
    gc.freeze()  # Collecting the parent's objects would run their finalisers, and copy their pages.
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):  # Ctrl-C, or a handler that saves a checkpoint.
            signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Ignoring it would lose the exit codes of this process's children.
    # A thread pool's threads do not survive a fork, and waiting for them never ends.
    torch.set_num_threads(1)
    threadpool_limits(1)
    sitk.ProcessObject.SetGlobalDefaultThreader("PLATFORM")
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    if sys.platform != "linux":
        return
    if tied:  # Works even while a stuck extension holds the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    with contextlib.suppress(OSError):  # The same share of the cores, but waking up never takes one from the trainer.
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def reuse_freed_memory(up_to: int) -> None:
    """Have glibc keep freed allocations of up to this many bytes for the next ones, and give larger ones back."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(_M_MMAP_THRESHOLD, up_to)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * up_to)


def listen(connection: Connection, owner: int, hear: Callable[[Any], None]) -> None:
    """Pass on each message from a thread, so that the `owner` never blocks on the pipe, and exit when it has gone."""

    def drain() -> None:
        try:
            while os.getppid() == parent:
                os.kill(owner, 0)  # Other forks may hold its end of the pipe open.
                while pipe.poll(500):
                    hear(pickle.loads(connection.recv_bytes()))
        finally:
            os._exit(0)

    parent, pipe = os.getppid(), select.poll()
    pipe.register(connection, select.POLLIN)
    threading.Thread(target=drain, daemon=True).start()


def _pickles(value: Any) -> bool:
    try:
        pickle.dumps(value)
    except Exception:
        return False
    return True
