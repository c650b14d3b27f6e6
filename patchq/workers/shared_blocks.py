"""Shared memory that one process fills and lends to another, which uses it without a copy.

Each block is a file with no name. Both sides map it, and neither keeps it open. So the system frees a block with its
last view, even if the process that made it has died. Each large buffer has its own block, so a caller who keeps one
tensor of a batch does not keep the others.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import os
import pickle
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from patchq.core import system
from patchq.workers.slots import WORTH_SHARING

Bytes = NDArray[np.uint8]
Place = tuple[int, int | None, int]
"""A buffer's block, its offset if it shares that block, and its length. A plain tuple unpickles fastest."""
Placement = tuple[list[Place], list[int]]
"""The places of an item's buffers, and the blocks that the lender has dropped since the item before."""

_ALIGNMENT = 64
_MOST_AWAITED = 4  # Items that are expected back from the caller. An older item is never reused.
_MOST_IN_AN_ITEM, _MOST_KEPT = 1024, 4096  # Blocks. Linux allows a process 65,530 maps.


def _mapped(descriptor: int, size: int) -> Bytes:
    # Python's mmap would keep a descriptor open for each block.
    return torch.from_file(f"/dev/fd/{descriptor}", shared=True, size=size, dtype=torch.uint8, device="cpu").numpy()


def _address(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def _block_size(size: int) -> int:
    """Round up to a power of two, so that buffers of similar sizes can reuse a block. Unwritten pages are free."""
    return 1 << (size - 1).bit_length()


class BlockLender:
    """The side that fills blocks. It makes a new block only if none of that size has been returned."""

    def __init__(self, announce: Callable[[int, int, int], None]) -> None:
        """Start with no blocks. `announce` sends a new block's number, size and descriptor to the other side."""
        self._announce, self._numbers = announce, itertools.count()
        self._blocks: dict[int, Bytes] = {}
        self._free: dict[int, list[int]] = defaultdict(list)
        """The blocks that can be filled, by size."""
        self._filling: dict[int, Place] = {}
        """The buffers of the item that is being made, by address."""
        self._places: list[Place] = []
        self._dropped: list[int] = []

    def allocate(self, sizes: Sequence[int]) -> list[Bytes]:
        """Return memory for the next item's buffers. Small buffers share one block, and the borrower copies them."""
        self._free_unsent()
        large = [index for index, size in enumerate(sizes) if size >= WORTH_SHARING][:_MOST_IN_AN_ITEM]
        offsets, shared_size = {}, 0
        for index in sorted(set(range(len(sizes))).difference(large)):
            offsets[index] = shared_size
            shared_size += -(-sizes[index] // _ALIGNMENT) * _ALIGNMENT
        *own, shared = self._take([*(sizes[index] for index in large), shared_size])
        numbers = dict(zip(large, own, strict=True))
        return [self._buffer(numbers.get(index, shared), offsets.get(index), size) for index, size in enumerate(sizes)]

    def must_copy(self, buffer: pickle.PickleBuffer) -> bool:
        """Tell a pickler whether to copy a buffer into the pickle. A buffer that lies in a block is left out."""
        raw = buffer.raw()
        place = None if raw.readonly or not len(raw) else self._filling.get(_address(raw))
        if place is None or place[2] != len(raw):
            return True
        self._places.append(self._filling.pop(_address(raw)))
        return False

    def finish(self) -> Placement:
        """Return the placement of the item that was just pickled."""
        self._free_unsent()
        placement, self._places, self._dropped = (self._places, self._dropped), [], []
        return placement

    def settle(self, returned: Sequence[int], kept: Sequence[int]) -> None:
        """Free the `returned` blocks and forget the `kept` ones, as `BlockBorrower.settle` reported them."""
        for number in returned:
            self._free[len(self._blocks[number])].append(number)
        for number in kept:
            del self._blocks[number]

    def _free_unsent(self) -> None:
        """Free the blocks of buffers that never reached a pickle, as after an error."""
        self.settle(list({place[0] for place in self._filling.values()} - {place[0] for place in self._places}), [])
        self._filling = {}

    def _buffer(self, number: int | None, offset: int | None, size: int) -> Bytes:
        if number is None or not size:
            return np.empty(size, np.uint8)
        buffer = self._blocks[number][offset or 0 :][:size]
        self._filling[_address(buffer.data)] = number, offset, size
        return buffer

    def _take(self, sizes: list[int]) -> list[int | None]:
        """Return a block for each size, or None where a block is not worthwhile or not possible."""
        wanted = [_block_size(size) if size >= WORTH_SHARING else 0 for size in sizes]
        if any(size and not self._free[size] for size in wanted):  # The items have changed their sizes.
            unwanted = [number for size in self._free.keys() - wanted for number in self._free.pop(size)]
            self._dropped += unwanted
            self.settle([], unwanted)
        return [self._free[size].pop() if self._free[size] else self._new_block(size) for size in wanted]

    def _new_block(self, size: int) -> int | None:
        if not size:
            return None
        # A limit on the size of files covers shared memory too. The pipe is slower, but has no limit.
        with contextlib.suppress(OSError, RuntimeError), contextlib.ExitStack() as stack:
            stack.callback(os.close, descriptor := system.anonymous_file("patchq-block"))
            os.ftruncate(descriptor, size)
            block, number = _mapped(descriptor, size), next(self._numbers)
            self._announce(number, size, descriptor)
            self._blocks[number] = block
            return number
        return None


class _Loan(NamedTuple):
    """The blocks of one item that the caller may still be using."""

    roots: dict[int, weakref.ref[Any]]
    """For each block, the object that all its views refer to."""
    forks: int
    """The number of times that this process had forked when the item arrived."""


class BlockBorrower:
    """The side that uses blocks. A block goes back only when every view of it has been dropped."""

    def __init__(self) -> None:
        self._blocks: dict[int, Bytes] = {}
        self._loans: deque[_Loan] = deque()
        self._copied: set[int] = set()

    def add(self, number: int, size: int, descriptor: int) -> None:
        """Map a block that the lender has announced, and close its descriptor."""
        try:
            self._blocks[number] = _mapped(descriptor, size)
        finally:
            os.close(descriptor)

    def buffers(self, placement: Placement) -> list[memoryview]:
        """Return the buffers that an item's pickle left out."""
        (places, dropped), buffers, loan = placement, [], _Loan({}, _forks)
        for number in dropped:
            del self._blocks[number]
        for number, offset, length in places:
            # Not an array: NumPy lets a view of a view refer to the first array, and skip the one between.
            root = (ctypes.c_char * length).from_buffer(self._blocks[number].data, offset or 0)
            if offset is None and len(_kept) < _MOST_KEPT:
                loan.roots[number] = weakref.ref(root)
                buffers.append(memoryview(root))
            else:
                self._copied.add(number)
                buffers.append(memoryview(bytearray(root)))
        self._loans.append(loan)
        return buffers

    def settle(self) -> tuple[list[int], list[int]]:
        """Return the blocks that can be filled again, and those that never will be."""
        returned, self._copied = list(self._copied), set()
        kept: list[int] = []
        for _ in range(len(self._loans)):
            roots, forks = loan = self._loans.popleft()
            if forks != _forks:  # A fork may still be looking at them.
                kept += roots
                continue
            for number in [number for number, root in roots.items() if root() is None]:
                returned.append(number)
                del roots[number]
            if roots:
                self._loans.append(loan)
        while len(self._loans) > _MOST_AWAITED:
            kept += self._loans.popleft().roots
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
