"""The main loop of one worker process."""

from __future__ import annotations

import functools
import os
import pickle
import queue
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch.utils.data._utils import worker as torch_worker

from patchq.core import system
from patchq.core.errors import SubjectError, with_traceback
from patchq.workers.child import Parent, detach_from_parent, listen
from patchq.workers.slots import Slots


class Handler(Protocol):
    """The object that answers requests in a pool's workers."""

    def run(self, request: Any, slots: Slots, cancelled: Callable[[], bool]) -> Any:
        """Answer a request in a worker. A `SubjectError` fails the request, and any other error ends the worker."""

    def expect(self, requests: Sequence[Any]) -> None:
        """Take note of the request that is about to be answered, and of those that wait behind it."""

    def name(self, request: Any) -> str:
        """Return the name of a request's subject, for messages."""

    def user_objects(self) -> list[tuple[str, Any]]:
        """Return the user's objects in the handler, with their names, to find the one that cannot be pickled."""


class WorkerSetup(NamedTuple):
    """The values that a worker starts with: its handler, its init function, and what `get_worker_info()` reports."""

    handler: Handler
    init: Callable[[int], None] | None
    workers: int
    seed: int
    dataset: Any
    default_dtype: torch.dtype


_own_info: object = None


def in_a_loaders_worker() -> bool:
    """Tell whether this process is a `DataLoader`'s worker. A pool's workers only look like one."""
    info = torch_worker.get_worker_info()
    return info is not None and info is not _own_info


class Message(NamedTuple):
    """A message from a worker. Its kind is "loaded", "ready", "failed" (with a traceback) or "answer"."""

    kind: str
    body: Any
    sent_at: float


def work(parent: Parent, number: int, setup: WorkerSetup | None, slots: Slots) -> None:
    """Answer requests in order until the parent has gone. A worker that is not forked first receives its setup."""
    detach_from_parent(parent)
    system.lead_a_group()
    system.reuse_freed_memory(up_to=32 << 20)  # Otherwise each patch would cause new page faults.
    requests: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
    cancelled: set[int] = set()

    def hear(message: tuple[int | None, Any]) -> None:
        ticket, request = message
        if ticket is None:
            cancelled.update(request)
        else:
            requests.put((ticket, request))

    def say(kind: str, body: Any = None) -> None:
        try:
            parent.connection.send_bytes(pickle.dumps(Message(kind, body, time.monotonic())))
        except OSError:
            os._exit(0)

    try:
        setup = setup or pickle.loads(parent.connection.recv_bytes())
        say("loaded")
        listen(parent, hear)
        _act_as_loader_worker(setup, number)
    except Exception:
        return say("failed", traceback.format_exc())
    say("ready")
    waiting: deque[tuple[int, Any]] = deque()
    while True:
        while not (waiting and requests.empty()):
            waiting.append(requests.get())
        setup.handler.expect([request for ticket, request in waiting if ticket not in cancelled])
        ticket, request = waiting.popleft()
        answer = _answer(setup.handler, request, slots, functools.partial(cancelled.__contains__, ticket))
        cancelled.difference_update([old for old in cancelled.copy() if old <= ticket])
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()  # Workers end by a signal, which would lose what a transform printed.
        say("answer", answer)


def _answer(handler: Handler, request: Any, slots: Slots, cancelled: Callable[[], bool]) -> Any:
    """Return the handler's answer, or the `SubjectError` that it raised. A cancelled request gets None."""
    try:
        return None if cancelled() else handler.run(request, slots, cancelled)
    except SubjectError as error:
        return with_traceback(error, SubjectError)


def _act_as_loader_worker(setup: WorkerSetup, number: int) -> None:
    """Set this process up as users' code expects a `DataLoader`'s worker to be."""
    global _own_info
    torch.set_default_dtype(setup.default_dtype)  # Only a fork inherits it.
    _own_info = torch_worker._worker_info = torch_worker.WorkerInfo(
        id=number, num_workers=setup.workers, seed=setup.seed + number, dataset=setup.dataset
    )
    if setup.init is not None:
        setup.init(number)
