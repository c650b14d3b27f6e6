"""The first steps of a new child process, which separate it from its parent and make it end with its parent."""

from __future__ import annotations

import functools
import gc
import os
import pickle
import select
import signal
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import SimpleITK as sitk
import torch
from threadpoolctl import threadpool_limits

from patchq.core import system


class Parent(NamedTuple):
    """The process that started a child, as the child sees it."""

    connection: Connection
    pid: int
    is_main_thread: bool
    """Whether the main thread started the child. Linux can end a child with that thread, and only that one lasts."""


def detach_from_parent(parent: Parent) -> None:
    """In a new child, drop what a fork inherits and must not use, and lower the child's claim on the cores."""
    gc.freeze()  # Collecting the parent's objects would run their finalisers, and copy their pages.
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):  # Ctrl-C, or a handler that saves a checkpoint.
            signal.signal(number, lambda *_: None)  # With SIG_IGN, the commands that it runs would ignore it too.
            signal.siginterrupt(number, False)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Ignoring it would lose the exit codes of this process's children.
    # A thread pool's threads do not survive a fork, and waiting for them never ends.
    torch.set_num_threads(1)
    _limit_thread_pools(len(sys.modules))
    sitk.ProcessObject.SetGlobalDefaultThreader("PLATFORM")
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    if parent.is_main_thread:
        system.end_with_parent()
    system.run_in_background()


@functools.cache
def _limit_thread_pools(modules_imported: int) -> None:
    """Limit each library to one thread. A fork inherits the limits, and skips the search unless it has more modules."""
    threadpool_limits(1)


def listen(parent: Parent, hear: Callable[[Any], None]) -> None:
    """Pass each message to `hear` from a thread, so that the parent never blocks. Exit when the parent has gone."""

    def drain() -> None:
        try:
            while os.getppid() == forked_by:
                os.kill(parent.pid, 0)  # Other forks may hold its end of the pipe open.
                while pipe.poll(500):
                    hear(pickle.loads(parent.connection.recv_bytes()))
        finally:
            os._exit(0)

    forked_by, pipe = os.getppid(), select.poll()
    pipe.register(parent.connection, select.POLLIN)
    threading.Thread(target=drain, daemon=True).start()
