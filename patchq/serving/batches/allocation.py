"""Allocate the memory of a batch: private memory, pinned memory or shared blocks."""

from __future__ import annotations

import ctypes
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from patchq.core.voxels import Array, Layout, bits_dtype, bits_of, from_bits

_ALIGNMENT = 64  # As torch's own tensors have.
_WORTH_REUSING = 1 << 20  # Bytes in a batch.
_MOST_AWAITED = 2  # Batches that are expected back from the caller. An older batch is never reused.


class BatchTensor(NamedTuple):
    """One tensor of a batch, and an array over the same memory that voxels are copied into."""

    tensor: torch.Tensor
    bits: Array


Allocate = Callable[[Sequence[Layout]], list[BatchTensor]]
"""A function that allocates all the tensors of one batch in one call."""


def in_bytes(allocate_bytes: Callable[[Sequence[int]], list[Array]]) -> Allocate:
    """Return an `Allocate` that puts the tensors in the byte arrays from `allocate_bytes`."""

    def allocate(layouts: Sequence[Layout]) -> list[BatchTensor]:
        parts = allocate_bytes([math.prod(shape) * dtype.itemsize for shape, dtype in layouts])
        outputs = []
        for part, (shape, dtype) in zip(parts, layouts, strict=True):
            bits = np.ndarray(shape, bits_dtype(dtype), part)
            outputs.append(BatchTensor(from_bits(bits, dtype), bits))
        return outputs

    return allocate


def private_bytes(sizes: Sequence[int]) -> list[Array]:
    """Allocate with NumPy, which asks for huge pages. With torch's small pages, page faults cost more than the copy."""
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
    """Allocates private memory, and reuses a batch's memory once every view of it has been dropped.

    Freed memory may go back to the system, which then clears it for the next batch. That costs a fifth of the speed.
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
