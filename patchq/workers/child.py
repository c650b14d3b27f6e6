"""What a new child process does first, to be apart from its parent and to end with it."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import gc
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

_PR_SET_PDEATHSIG = 1
_F_SETSIG = 10
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def leave_the_parent(tied: bool) -> None:
    """In a new child, drop what a fork inherits and must not use, and keep out of the trainer's way."""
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


def lead_a_group() -> None:
    """Put this process and all that it starts in a process group, which ends when it does, even by SIGKILL."""
    os.setpgid(0, 0)
    if sys.platform != "linux":
        return
    # When one end of a pipe closes, the kernel signals the other end's owner. Only this process holds the ends.
    ends = list(os.pipe())
    with contextlib.suppress(OSError):
        for end in ends:
            fcntl.fcntl(end, fcntl.F_SETOWN, -os.getpid())
            fcntl.fcntl(end, _F_SETSIG, int(signal.SIGKILL))
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)

    def let_go() -> None:
        while ends:
            os.close(ends.pop())

    os.register_at_fork(after_in_child=let_go)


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
