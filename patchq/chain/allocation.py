"""The memory that a batch is made in: this process's own, pinned, or a shared block."""

from __future__ import annotations

import ctypes
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from patchq.voxels import Array, Layout, bits_dtype, bits_of, from_bits

_ALIGNMENT = 64  # As torch's own tensors have.
_WORTH_REUSING = 1 << 20  # Bytes in a batch.
_MOST_AWAITED = 2  # Batches that the caller holds and that are expected back. An older one is its to keep.


class BatchTensor(NamedTuple):
    """One of a batch's tensors, and the same memory as the array that its voxels are read into."""

    tensor: torch.Tensor
    bits: Array


Allocate = Callable[[Sequence[Layout]], list[BatchTensor]]
"""Gives the tensors of one batch, all at once."""


def in_bytes(allocate_bytes: Callable[[Sequence[int]], list[Array]]) -> Allocate:
    """Lay the tensors out in the byte arrays that `allocate_bytes` gives for their sizes."""

    def allocate(layouts: Sequence[Layout]) -> list[BatchTensor]:
        parts = allocate_bytes([math.prod(shape) * dtype.itemsize for shape, dtype in layouts])
        outputs = []
        for part, (shape, dtype) in zip(parts, layouts, strict=True):
            bits = np.ndarray(shape, bits_dtype(dtype), part)
            outputs.append(BatchTensor(from_bits(bits, dtype), bits))
        return outputs

    return allocate


def private_bytes(sizes: Sequence[int]) -> list[Array]:
    """NumPy asks for huge pages and torch does not. A new batch takes longer to fault in by small ones than to copy."""
    parts = [np.empty(size + _ALIGNMENT, np.uint8) for size in sizes]
    return [part[-part.__array_interface__["data"][0] % _ALIGNMENT :] for part in parts]


class _Loan(NamedTuple):
    """The memory of one batch that the caller was given."""

    sizes: list[int]
    parts: list[Array]
    roots: list[weakref.ref[Any]]
    """For each part, the object that all its views refer to."""

    @property
    def is_held(self) -> bool:
        return any(root() is not None for root in self.roots)


class ReusedBytes:
    """Gives `private_bytes`, and fills a batch's again once every view of them has been dropped.

    Freed memory may go back to the system, which then clears it for the next batch. That costs a fifth of the rate.
    """

    def __init__(self) -> None:
        self._loans: list[_Loan] = []

    def allocate(self, sizes: Sequence[int]) -> list[Array]:
        if sum(sizes) < _WORTH_REUSING:
            return private_bytes(sizes)
        sizes = list(sizes)
        parts = next((loan.parts for loan in self._loans if loan.sizes == sizes and not loan.is_held), None)
        self._loans = [loan for loan in self._loans if loan.is_held][-_MOST_AWAITED:]
        parts = parts or private_bytes(sizes)
        # Not arrays: NumPy lets a view of a view refer to the first array, and skip the one between.
        roots = [(ctypes.c_char * size).from_buffer(part.data) for size, part in zip(sizes, parts, strict=True)]
        self._loans.append(_Loan(sizes, parts, [weakref.ref(root) for root in roots]))
        return [np.frombuffer(memoryview(root), np.uint8) for root in roots]


def pinned_for(device: torch.device) -> Allocate:
    def allocate(layouts: Sequence[Layout]) -> list[BatchTensor]:
        with torch.cuda.device(device):
            tensors = [torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True) for shape, dtype in layouts]
        return [BatchTensor(tensor, bits_of(tensor)) for tensor in tensors]

    return allocate
