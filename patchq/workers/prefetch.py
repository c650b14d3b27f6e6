"""Run an iterator in another process, a few items ahead of the caller.

Taking an item costs the caller one small message each way: the item's large buffers lie in a shared block.
producing.py is the other end.
"""

from __future__ import annotations

import contextlib
import logging
import math
import multiprocessing
import os
import pickle
import select
import time
import weakref
from multiprocessing.connection import Connection
from typing import Any

from patchq.errors import WorkerError
from patchq.workers.blocks import BlockBorrower
from patchq.workers.producing import FAILED, FOLLOW, ITEM, LOG, START, TAKEN, Producer, produce
from patchq.workers.starting import IMPORT_TIME, can_tie, context_of, pickled_for, send_first, slow_start

_TIME_TO_END = 2.0


class ProducerDied(Exception):
    """The process has gone. Its items are lost, and a new `Prefetcher` must take over."""

    def __init__(self, code: int, started: bool) -> None:
        self.code, self.started = code, started


class Prefetcher:
    """The caller's end: it gives a producer's process its tasks, and receives their items in order."""

    def __init__(self, producer: Producer, ahead: int, start_method: Any, timeout: float | None) -> None:
        context = context_of(start_method)
        pickled = pickled_for(context, producer, producer.user_objects)
        self._producer, self._blocks = producer, BlockBorrower()
        self._starts = 0
        self._has_spoken = False
        self._timeout = timeout
        self._must_speak_by = time.monotonic() + (timeout or math.inf) + IMPORT_TIME
        self._connection, theirs = multiprocessing.Pipe()
        arguments = (theirs, None if pickled else producer, ahead, os.getpid(), can_tie())
        self._process = context.Process(target=produce, args=arguments, name="patchq-batches", daemon=True)
        with theirs:
            self._process.start()
        self.close = weakref.finalize(self, _shut_down, os.getpid(), self._process, self._connection)
        self._pipe = select.poll()
        self._pipe.register(self._connection, select.POLLIN)
        try:
            send_first(self._connection, pickled, timeout)
        except BaseException:
            self.close()
            raise

    def start(self, task: Any) -> None:
        """Turn to `task`, dropping the items and tasks that are still to come."""
        self._starts += 1
        self._send(pickle.dumps((START, task)))

    def follow_with(self, task: Any) -> None:
        """Let the items of `task` come after those of the present one."""
        self._send(pickle.dumps((FOLLOW, task)))

    def receive(self) -> Any:
        """The next item. Raises `ProducerDied`, or the `WorkerError` that the process ended with."""
        while True:
            try:
                kind, *body = self._next_message()
                if kind == ITEM:
                    starts, pickled, label = body
                    buffers = [] if label is None else self._blocks.buffers(label, self._connection)
            except WorkerError:  # One that is a TimeoutError is an OSError too.
                raise
            except (EOFError, OSError):
                self._process.join(1)
                code = self._process.exitcode or 0
                self.close()
                raise ProducerDied(code, self._has_spoken) from None
            self._has_spoken = True
            if kind == ITEM:
                item = self._producer.loads(pickled, buffers)
                self._send(pickle.dumps((TAKEN, self._blocks.settle())))
                if starts == self._starts:
                    return item
            elif kind == LOG:
                logging.getLogger("patchq").log(body[0], "%s", body[1])
            elif kind == FAILED:
                raise body[0]

    def _next_message(self) -> Any:
        while not self._pipe.poll(200):
            if not self._process.is_alive() and not self._pipe.poll(0):  # A child of its own can hold the pipe open.
                raise EOFError
            if not self._has_spoken and time.monotonic() > self._must_speak_by:
                raise slow_start(self._timeout)
        return pickle.loads(self._connection.recv_bytes())

    def _send(self, message: bytes) -> None:
        with contextlib.suppress(OSError):  # If it has died, `receive` finds out.
            self._connection.send_bytes(message)


def _shut_down(owner: int, process: Any, connection: Connection) -> None:
    if os.getpid() != owner:
        return
    process.terminate()  # It then ends its own children, and waits for them.
    process.join(_TIME_TO_END)
    process.kill()
    process.join()
    connection.close()
    with contextlib.suppress(ValueError):
        process.close()
