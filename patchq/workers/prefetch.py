"""Run an iterator in another process, a few items ahead of the caller.

Taking an item costs the caller one small message each way: the item's large buffers lie in shared blocks.
It uses three of the caller's file descriptors, however many workers there are and however many items the caller keeps.
producing.py is the other end.
"""

from __future__ import annotations

import contextlib
import logging
import math
import os
import pickle
import select
import weakref
from typing import Any

from patchq.core.errors import WorkerError
from patchq.workers import starting
from patchq.workers.producing import ALIVE, BLOCK, FAILED, FOLLOW, ITEM, LOG, START, TAKEN, Producer, produce
from patchq.workers.shared_blocks import BlockBorrower
from patchq.workers.sockets import limit_waits, receive_descriptor

logger = logging.getLogger("patchq")

_TIME_TO_END = 2.0
_SLACK = 2.0  # Seconds beyond the timeout: for the gap between heartbeats, and for a dying worker to end.
_TICK = 0.2


class ProducerLost(Exception):
    """The process has gone. Its items are lost, and a new `Prefetcher` must take over."""


class ProducerDied(ProducerLost):
    """The process ended by itself, or something else killed it."""

    def __init__(self, code: int, started: bool) -> None:
        self.code, self.started = code, started


class ProducerStalled(ProducerLost):
    """The process was silent for longer than the timeout, and has been killed."""


class Prefetcher:
    """The caller's side of a producer's process. It sends the tasks, and receives their items in order."""

    def __init__(self, producer: Producer, ahead: int, start_method: Any, timeout: float | None) -> None:
        context = starting.context_of(start_method)
        pickled = starting.pickled_for(context, producer, producer.user_objects)
        self._producer, self._blocks = producer, BlockBorrower()
        self._starts = 0
        self._has_spoken = False
        self._timeout = timeout
        self._patience = starting.time_to_start(timeout)
        """The seconds that the next message may take."""
        self._ended_as: type[ProducerLost] | None = None
        """The error to raise for the end of the process, if this side has ended it."""
        self._owner = os.getpid()
        self._child = starting.Child(context, "patchq-batches", produce, None if pickled else producer, ahead)
        self._connection, self._process = self._child.connection, self._child.process
        self.close = weakref.finalize(self, _shut_down, self._owner, self._child)
        self._pipe = select.poll()
        self._pipe.register(self._connection, select.POLLIN)
        try:
            self._child.send_first(pickled, timeout)
            # The process may stall in the middle of a message.
            limit_waits(self._connection, to_send=self._patience, to_receive=(timeout or math.inf) + _SLACK)
        except BaseException:
            self.close()
            raise

    def start(self, task: Any) -> None:
        """Start on `task`, and drop the items and tasks that are still to come."""
        self._starts += 1
        self._send(pickle.dumps((START, task)))

    def follow_with(self, task: Any) -> None:
        """Queue `task`, so that its items come after those of the current task."""
        self._send(pickle.dumps((FOLLOW, task)))

    def stop(self) -> None:
        """End the process and change nothing else, so that a signal handler may call this at any moment."""
        if self._owner == os.getpid() and self.close.alive:
            self._ended_as = ProducerLost
            _end(self._process)

    def receive(self) -> Any:
        """Return the next item. Raises `ProducerLost`, or the `WorkerError` that the process ended with."""
        while True:
            kind, *body = self._next_message()
            self._has_spoken = True
            self._patience = (self._timeout or math.inf) + _SLACK + (body[0] if kind == ALIVE else 0)
            if kind == ITEM:
                starts, pickled, placement = body
                item = self._producer.loads(pickled, self._blocks.buffers(placement))
                self._send(pickle.dumps((TAKEN, self._blocks.settle())))
                if starts == self._starts:
                    return item
            elif kind == LOG:
                logger.log(body[0], "%s", body[1])
            elif kind == FAILED:
                raise body[0]

    def _next_message(self) -> Any:
        try:
            self._wait()
            message = pickle.loads(self._connection.recv_bytes())
            if message[0] == BLOCK and (descriptor := receive_descriptor(self._connection)) is not None:
                self._blocks.add(message[1], message[2], descriptor)
        except WorkerError:  # One that is a TimeoutError is an OSError too.
            raise
        except (EOFError, OSError) as error:
            if isinstance(error, BlockingIOError):
                self._kill_as_stalled()
            self._process.join(1)
            code = self._process.exitcode or 0
            self.close()
            raise (self._ended_as or ProducerDied(code, self._has_spoken)) from None
        return message

    def _wait(self) -> None:
        """Wait for a message. The clock is not read, so a job that was suspended as a whole does not time out."""
        waited, lines_logged = 0.0, 0
        while not self._pipe.poll(1000 * _TICK):
            waited += _TICK
            if not self._process.is_alive() and not self._pipe.poll(0):  # A child of its own can hold the pipe open.
                raise EOFError
            if waited > self._patience:
                raise BlockingIOError if self._has_spoken else starting.slow_start(self._timeout)
            if waited > starting.LONG_WAIT * (lines_logged + 1):
                lines_logged += 1
                logger.warning(
                    "Waiting for the process that makes the batches (pid %d), which has spent %.0f s on %s. "
                    "Set timeout to limit this.",
                    *(self._process.pid, waited, "one batch" if self._has_spoken else "starting"),
                )

    def _send(self, message: bytes) -> None:
        with contextlib.suppress(OSError):  # If it has died, `receive` finds out.
            try:
                self._connection.send_bytes(message)
            except BlockingIOError:
                self._kill_as_stalled()

    def _kill_as_stalled(self) -> None:
        self._ended_as = ProducerStalled
        self._process.kill()


def _end(process: Any) -> None:
    process.terminate()  # It then ends its own children, and waits for them.
    process.join(_TIME_TO_END)
    process.kill()
    process.join(_TIME_TO_END)  # Even SIGKILL waits for some kinds of stalled storage.


def _shut_down(owner: int, child: starting.Child) -> None:
    if os.getpid() == owner:
        _end(child.process)
        child.close()
