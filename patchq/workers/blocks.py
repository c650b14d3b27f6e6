"""Shared memory that one process fills and lends to another, which uses it where it lies.

Each block is a file of its own with no name, mapped by both sides and held open by neither. So the system frees
a block with its last view, whatever has become of the process that made it.
"""

from __future__ import annotations

import ctypes
import os
import pickle
import weakref
from collections import deque
from collections.abc import Sequence
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from patchq import system
from patchq.workers.slots import WORTH_SHARING

Bytes = NDArray[np.uint8]
Label = tuple[int, int, list[tuple[int, int]]]
"""A block's number, its size, and the offset and length of each buffer in it. Plain, as that unpickles fastest."""

_ALIGNMENT = 64
_MOST_AWAITED = 4  # Blocks that the caller holds and that are expected back. An older one is its to keep.
_MOST_KEPT = 4096  # Linux allows a process 65,530 maps.


def _mapped(descriptor: int, size: int) -> Bytes:
    # Python's mmap would keep a descriptor open for each block.
    return torch.from_file(f"/dev/fd/{descriptor}", shared=True, size=size, dtype=torch.uint8, device="cpu").numpy()


def _address(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


class BlockLender:
    """The side that fills blocks. It makes one only if none that has come back is large enough."""

    def __init__(self) -> None:
        self._blocks: dict[int, Bytes] = {}
        self._free: list[int] = []
        self._made = 0
        self._unsent: dict[int, int] = {}
        """The descriptor of each block that the other side has not mapped yet."""
        self._filling: int | None = None
        self._spans: list[tuple[int, int]] = []

    def allocate(self, sizes: Sequence[int]) -> list[Bytes]:
        """Memory for the next item's buffers: in one block, or private if that is not worthwhile or possible."""
        offsets, total = [], 0
        for size in sizes:
            offsets.append(total)
            total += -(-size // _ALIGNMENT) * _ALIGNMENT
        if self._filling is not None:  # Its item was never finished.
            self._free.append(self._filling)
            self._filling = None
        try:
            if total >= WORTH_SHARING:
                self._filling = self._block_for(total)
        except (OSError, RuntimeError):
            pass  # A limit on the size of files covers shared memory too. The pipe is slower, but has none.
        if self._filling is None:
            return [np.empty(size, np.uint8) for size in sizes]
        return [self._blocks[self._filling][start : start + size] for start, size in zip(offsets, sizes, strict=True)]

    def must_copy(self, buffer: pickle.PickleBuffer) -> bool:
        """A pickler's `buffer_callback`, which leaves out of the pickle what lies in the block."""
        if self._filling is None:
            return True
        block, raw = self._blocks[self._filling], buffer.raw()
        if raw.readonly or not len(raw) or not 0 <= (offset := _address(raw) - _address(block.data)) < len(block):
            return True
        self._spans.append((offset, len(raw)))
        return False

    def finish(self) -> Label | None:
        """The label of the block that the item just pickled lies in, if it lies in one."""
        number, spans, self._filling, self._spans = self._filling, self._spans, None, []
        return None if number is None else (number, len(self._blocks[number]), spans)

    def send_if_new(self, label: Label, connection: Connection) -> None:
        if (descriptor := self._unsent.pop(label[0], None)) is not None:
            send_handle(connection, descriptor, None)
            os.close(descriptor)

    def settle(self, returned: Sequence[int], kept: Sequence[int]) -> None:
        """Take in what `BlockBorrower.settle` says."""
        self._free += returned
        for number in kept:
            del self._blocks[number]

    def _block_for(self, size: int) -> int:
        if self._free and len(self._blocks[self._free[-1]]) >= size:
            return self._free.pop()
        number = self._free.pop() if self._free else self._made  # One that is too small is replaced.
        self._made += 1
        self._blocks.pop(number, None)
        if number in self._unsent:
            os.close(self._unsent.pop(number))
        descriptor = system.anonymous_file("patchq-block")
        try:
            os.ftruncate(descriptor, size)
            self._blocks[number] = _mapped(descriptor, size)
        except BaseException:
            os.close(descriptor)
            raise
        self._unsent[number] = descriptor
        return number


class BlockBorrower:
    """The side that uses blocks. One goes back only when every view of it has been dropped."""

    def __init__(self) -> None:
        self._blocks: dict[int, Bytes] = {}
        self._in_use: deque[tuple[int, weakref.ref[Any], int]] = deque()
        """Each block's number, the object that all its views refer to, and the count of forks when it came."""

    def buffers(self, label: Label, connection: Connection) -> list[memoryview]:
        """The buffers that an item's pickle left out."""
        number, size, spans = label
        if number not in self._blocks or len(self._blocks[number]) != size:
            descriptor = recv_handle(connection)
            try:
                self._blocks[number] = _mapped(descriptor, size)
            finally:
                os.close(descriptor)
        # Not an array: NumPy lets a view of a view refer to the first array, and skip the one between.
        root = (ctypes.c_char * size).from_buffer(self._blocks[number].data)
        self._in_use.append((number, weakref.ref(root), _forks))
        whole = memoryview(root if len(_kept) < _MOST_KEPT else bytearray(root))
        return [whole[offset : offset + length] for offset, length in spans]

    def settle(self) -> tuple[list[int], list[int]]:
        """The blocks that can be filled again, and those that never will be."""
        returned, kept = [], []
        for _ in range(len(self._in_use)):
            number, root, forks = loan = self._in_use.popleft()
            if forks != _forks:  # A fork may still be looking at it.
                kept.append(number)
            elif root() is None:
                returned.append(number)
            else:
                self._in_use.append(loan)
        while len(self._in_use) > _MOST_AWAITED:
            kept.append(self._in_use.popleft()[0])
        for number in kept:
            block = self._blocks.pop(number)
            _kept[id(block)] = block
        return returned, kept


_kept: weakref.WeakValueDictionary[int, Bytes] = weakref.WeakValueDictionary()
"""The blocks that callers have kept and still hold."""
_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


system.at_fork(before=_count_fork)
