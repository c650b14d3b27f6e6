"""The life of one worker process."""

from __future__ import annotations

import ctypes
import gc
import os
import pickle
import queue
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Protocol

import SimpleITK as sitk
import torch
from threadpoolctl import threadpool_limits

from patchq.workers.slots import Slots

_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class Handler(Protocol):
    def run(self, request: Any, slots: Slots, cancelled: Callable[[], bool]) -> Any:
        """Answer a request in a worker. An exception ends the worker, so expected ones go in the answer."""

    def name(self, request: Any) -> str:
        """The subject of a request, for messages."""

    def parts(self) -> list[Any]:
        """The user's objects that it holds, to name one that cannot be pickled."""


class Duties(NamedTuple):
    handler: Handler
    init: Callable[[int], None] | None


class Message(NamedTuple):
    """From a worker: "ready", "failed" with a traceback, or "answer"."""

    kind: str
    body: Any
    sent_at: float


def work(number: int, connection: Connection, duties: Duties | None, slots: Slots, trainer: int, tied: bool) -> None:
    """Answer requests in order until the trainer goes. Unless forked, it is sent its duties first."""
    _leave_the_trainer(tied)
    _keep_freed_memory()
    requests: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
    cancelled: set[int] = set()

    def say(kind: str, body: Any = None) -> None:
        try:
            connection.send_bytes(pickle.dumps(Message(kind, body, time.monotonic())))
        except OSError:
            os._exit(0)

    try:
        handler, init = duties or pickle.loads(connection.recv_bytes())
        threading.Thread(target=_listen, args=(connection, requests, cancelled, trainer), daemon=True).start()
        if init is not None:
            init(number)
    except Exception:
        return say("failed", traceback.format_exc())
    say("ready")
    while True:
        ticket, request = requests.get()
        answer = None if ticket in cancelled else handler.run(request, slots, lambda t=ticket: t in cancelled)  # type: ignore[misc]
        cancelled.difference_update([old for old in cancelled.copy() if old <= ticket])
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()  # Workers end by a signal, which would lose what a transform printed.
        say("answer", answer)


def _leave_the_trainer(tied: bool) -> None:
    """Drop what a fork inherits and must not use."""
    gc.freeze()  # Collecting the trainer's objects would run their finalisers, and copy their pages.
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):  # Ctrl-C, or a handler that saves a checkpoint.
            signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if tied and sys.platform == "linux":  # Works even while a stuck extension holds the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    # A thread pool's threads do not survive a fork, and waiting for them never ends.
    torch.set_num_threads(1)
    threadpool_limits(1)
    sitk.ProcessObject.SetGlobalDefaultThreader("PLATFORM")
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)


def _keep_freed_memory() -> None:
    """glibc would hand each freed patch back to the system, and fault every page of the next one in again."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def _listen(
    connection: Connection, requests: queue.SimpleQueue[tuple[int, Any]], cancelled: set[int], trainer: int
) -> None:
    """Keep the pipe drained, so that the trainer never blocks on it, and end the process with the trainer."""
    parent = os.getppid()
    try:
        while os.getppid() == parent:
            os.kill(trainer, 0)  # Other forks may hold the trainer's end of the pipe open.
            while connection.poll(0.5):
                ticket, request = pickle.loads(connection.recv_bytes())
                if ticket is None:
                    cancelled.update(request)
                else:
                    requests.put((ticket, request))
    finally:
        os._exit(0)
