"""The main loop of the process behind a `Prefetcher`."""

from __future__ import annotations

import logging
import multiprocessing
import os
import pickle
import queue
import select
import signal
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn, Protocol

from patchq.core import system
from patchq.core.errors import WorkerError, error_like
from patchq.workers.child import Parent, detach_from_parent, listen
from patchq.workers.shared_blocks import BlockLender, Bytes
from patchq.workers.sockets import send_descriptor, socket_of
from patchq.workers.starting import failed_start

START, FOLLOW, TAKEN = "start", "follow", "taken"
"""The kinds of message that the caller sends."""
ALIVE, BLOCK, ITEM, LOG, FAILED = "alive", "block", "item", "log", "failed"
"""The kinds of message that the caller receives."""

HEARTBEAT = 0.5
"""The most seconds between two messages while the process is making progress."""

_KEEP_BUSY_EVERY = 0.02


class Abandoned(BaseException):
    """The caller has started another task. This is not an `Exception`, so that no producer takes it for an error."""


class Services(NamedTuple):
    """The functions that the process offers to its producer."""

    allocate: Callable[[Sequence[int]], list[Bytes]]
    """Allocates all the large buffers of one item in one call."""
    checkpoint: Callable[[], None]
    """Raises `Abandoned` if the present task is no longer wanted, so call it in any long wait."""
    heartbeat: Callable[[float], None]
    """Tells the caller that the process is not stuck, and how many extra seconds it may now stay silent."""


class Producer(Protocol):
    """The object that makes the items. The caller builds it, and calls only `loads` and `user_objects` itself."""

    def open(self, services: Services) -> None:
        """Prepare to make items. This is the first call in the process."""

    def items(self, task: Any) -> Iterator[Any]: ...

    def expect(self, task: Any) -> None:
        """Take note of the task that follows the current one."""

    def keep_busy(self) -> bool:
        """Do any work that needs no waiting, while no item is wanted. Return whether more such work may come."""

    def close(self) -> None: ...

    def dumps(self, item: Any, buffer_callback: Callable[[pickle.PickleBuffer], bool]) -> Any: ...

    def loads(self, pickled: Any, buffers: list[memoryview]) -> Any:
        """Rebuild an item from the result of `dumps`. It is called for every item, in order."""

    def user_objects(self) -> list[tuple[str, Any]]:
        """Return the user's objects in the producer, with their names, to find the one that cannot be pickled."""


def produce(parent: Parent, producer: Producer | None, ahead: int) -> NoReturn:
    """Make items until the caller has gone. A process that is not forked first receives its producer."""
    detach_from_parent(parent)
    system.reuse_freed_memory(up_to=1 << 20)  # Large messages would leave holes between the small objects that stay.
    multiprocessing.current_process().daemon = False  # A daemon may not have children.
    outbox = _Outbox(parent.connection)
    try:
        producer = producer or pickle.loads(parent.connection.recv_bytes())
    except Exception:
        outbox.send(FAILED, failed_start(traceback.format_exc()))
        os._exit(0)

    def end(*signal_and_frame: object) -> NoReturn:
        try:
            producer.close()
        finally:
            os._exit(0)

    signal.signal(signal.SIGTERM, end)
    logger = logging.getLogger("patchq")
    logger.handlers, logger.propagate = [outbox], False
    try:
        _Production(producer, ahead, outbox).run(parent)
    except WorkerError as error:
        outbox.send(FAILED, error)
    except Exception as error:
        outbox.send(FAILED, error_like(WorkerError, type(error), f"A worker failed.\n\n{traceback.format_exc()}"))
    finally:
        end()


class _Outbox(logging.Handler):
    """Sends messages to the caller. It also sends log records, so that they reach the caller's log handlers."""

    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection, self._socket, self._owner = connection, socket_of(connection), os.getpid()
        self._has_room = select.poll()
        self._has_room.register(connection, select.POLLOUT)
        self._next_heartbeat = 0.0

    def send(self, *message: Any) -> None:
        self._connection.send_bytes(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
        self._next_heartbeat = time.monotonic() + HEARTBEAT

    def send_block(self, number: int, size: int, descriptor: int) -> None:
        self.send(BLOCK, number, size)
        send_descriptor(self._socket, descriptor)

    def heartbeat(self, grace: float) -> None:
        if grace:
            self.send(ALIVE, grace)
            self._next_heartbeat = 0.0  # The next one ends the grace.
        elif time.monotonic() > self._next_heartbeat and self._has_room.poll(0):  # Otherwise nobody is waiting.
            self.send(ALIVE, 0.0)

    def emit(self, record: logging.LogRecord) -> None:
        if os.getpid() == self._owner:  # A fork inherits this handler, and must not write into the same pipe.
            self.send(LOG, record.levelno, record.getMessage())


class _Production:
    """Makes each task's items, as long as fewer than `ahead` are waiting for the caller."""

    def __init__(self, producer: Producer, ahead: int, outbox: _Outbox) -> None:
        self._producer, self._room, self._outbox = producer, ahead, outbox
        self._blocks = BlockLender(outbox.send_block)
        self._commands: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        self._tasks: deque[Any] = deque()
        """The tasks that have not begun."""
        self._starts = 0
        """The number of START messages so far. Each item carries it, so that the caller can drop older items."""

    def run(self, parent: Parent) -> NoReturn:
        self._outbox.heartbeat(0)
        listen(parent, self._commands.put)
        self._producer.open(Services(self._blocks.allocate, self._handle_commands, self._outbox.heartbeat))
        while True:
            try:
                while not self._tasks:
                    self._idle()
                self._work_through(self._tasks.popleft())
            except Abandoned:
                pass

    def _work_through(self, task: Any) -> None:
        items, told = self._producer.items(task), False
        while True:
            self._handle_commands()
            if self._tasks and not told:
                self._producer.expect(self._tasks[0])
                told = True
            if not self._room:
                self._idle()
                continue
            if (item := next(items, None)) is None:
                return
            pickled = self._producer.dumps(item, self._blocks.must_copy)
            self._outbox.send(ITEM, self._starts, pickled, self._blocks.finish())
            self._room -= 1

    def _idle(self) -> None:
        try:
            command = self._commands.get(timeout=_KEEP_BUSY_EVERY if self._producer.keep_busy() else None)
        except queue.Empty:
            return
        self._handle_command(*command)

    def _handle_commands(self) -> None:
        while not self._commands.empty():
            self._handle_command(*self._commands.get())

    def _handle_command(self, command: str, argument: Any) -> None:
        if command == TAKEN:
            self._room += 1
            self._blocks.settle(*argument)
        elif command == FOLLOW:
            self._tasks.append(argument)
        else:
            self._tasks, self._starts = deque([argument]), self._starts + 1
            raise Abandoned
