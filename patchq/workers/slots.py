"""Shared memory that carries the workers' results, one reused slot each.

The slots lie far apart in one sparse file that has no name. Only written pages take memory, so a slot grows
with its contents and nothing needs to be sized ahead. The system frees the file with its last process, and a
container's small /dev/shm does not limit it.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from multiprocessing import reduction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from patchq.core import system

SLOT_SIZE = 1 << 32
WORTH_SHARING = 1 << 16
"""The smallest size in bytes that is shared. Less is cheaper through a pipe, and would waste much of a page."""


class InSlot(NamedTuple):
    """An array that a worker has left in the file of slots."""

    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class Slots:
    """The file of slots. Any process of a pool can write and read it without mapping it."""

    def __init__(self, inherited: Any = None) -> None:
        self._descriptor: int = system.anonymous_file("patchq-slots") if inherited is None else inherited.detach()

    def __reduce__(self) -> tuple[Any, ...]:
        return Slots, (reduction.DupFd(self._descriptor),)

    def write(self, offset: int, array: NDArray[Any]) -> None:
        data = array.reshape(-1).view("u1").data
        while data.nbytes:
            written = os.pwrite(self._descriptor, data, offset)
            data, offset = data[written:], offset + written

    def put(self, offset: int, arrays: Iterable[NDArray[Any]]) -> Iterator[InSlot | NDArray[Any]]:
        """Write arrays end to end, and yield the place of each one. An array that does not fit is yielded itself."""
        for array in arrays:
            try:
                self.write(offset, array)
            except OSError:  # A limit on the size of files covers shared memory too, and not the pipe.
                yield array
            else:
                yield InSlot(offset, array.shape, array.dtype)
                offset += array.nbytes

    def take(self, put: InSlot | NDArray[Any], out: NDArray[Any] | None = None) -> NDArray[Any]:
        """Return the array for one result of `put`, in `out` if that is given."""
        out = np.empty(put.shape, put.dtype) if out is None else out
        if isinstance(put, InSlot):
            self.read_into(put.offset, out)
        else:
            out[...] = put
        return out

    def read_into(self, offset: int, array: NDArray[Any]) -> None:
        """Fill a contiguous array from the bytes at `offset`."""
        out = array.reshape(-1).view("u1").data
        while out.nbytes:
            if not (count := os.preadv(self._descriptor, [out], offset)):
                raise EOFError("A slot was read after it had been freed.")
            out, offset = out[count:], offset + count

    def close(self) -> None:
        os.ftruncate(self._descriptor, 0)  # Later forks hold the file open too.
        os.close(self._descriptor)
        self._descriptor = -1


class SlotNumbers:
    """Hands out slots. The most recently used one comes first, so that few slots ever take memory."""

    def __init__(self) -> None:
        self._free: list[int] = []
        self._made = 0

    def take(self) -> Slot:
        if not self._free:
            self._free.append(self._made)
            self._made += 1
        return Slot(self._free.pop(), self._free)


class Slot:
    """The right to use one slot. The slot is free again once nothing refers to this object."""

    __slots__ = ("_free", "number")

    def __init__(self, number: int, free: list[int]) -> None:
        self.number, self._free = number, free

    def __del__(self) -> None:
        self._free.append(self.number)
