"""Use a `multiprocessing` pipe as a socket, to limit a wait or to send an open file.

`multiprocessing.reduction.send_handle` cannot be used here. On macOS, and everywhere from Python 3.14, it waits for an
answer on the pipe, and the child's listening thread takes that answer first.
"""

from __future__ import annotations

import math
import os
import socket
import struct
from multiprocessing.connection import Connection

from patchq.core.errors import WorkerError


def socket_of(connection: Connection) -> socket.socket:
    """Return a blocking socket for the same end of the pipe. No other thread may use that end during this call."""
    end = socket.socket(fileno=os.dup(connection.fileno()))
    end.setblocking(True)  # Under `socket.setdefaulttimeout`, making a socket has just made the pipe non-blocking.
    return end


def limit_waits(connection: Connection, *, to_send: float = math.inf, to_receive: float = math.inf) -> None:
    """Make a call that waits for more than these seconds raise `BlockingIOError`."""
    with socket_of(connection) as end:
        for option, seconds in ((socket.SO_SNDTIMEO, to_send), (socket.SO_RCVTIMEO, to_receive)):
            end.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", math.ceil(seconds) if seconds < 1e9 else 0, 0))


def send_descriptor(end: socket.socket, descriptor: int) -> None:
    """Send an open file. If the system refuses, tell the other end so, and raise."""
    try:
        socket.send_fds(end, [b"y"], [descriptor])
    except OSError:
        end.sendall(b"n")
        raise


def receive_descriptor(connection: Connection) -> int | None:
    """Return the file that `send_descriptor` sent, or None if it could not."""
    with socket_of(connection) as end:
        was_sent, descriptors, *_ = socket.recv_fds(end, 1, 1)
    if not was_sent:
        raise EOFError
    if was_sent == b"y" and not descriptors:
        raise WorkerError("This process has too many open files to receive a batch. Close some, or raise ulimit -n.")
    return descriptors[0] if descriptors else None
