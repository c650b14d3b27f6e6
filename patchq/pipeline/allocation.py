"""The memory that a batch is made in: this process's own, pinned, or a shared block."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from patchq.voxels import Array, Layout, bits_dtype, bits_of, from_bits

_ALIGNMENT = 64  # As torch's own tensors have.


class Output(NamedTuple):
    """One of a batch's tensors, and the same memory as the array that its voxels are read into."""

    tensor: torch.Tensor
    bits: Array


Allocate = Callable[[Sequence[Layout]], list[Output]]
"""Gives the tensors of one batch, all at once."""


def in_bytes(allocate_bytes: Callable[[Sequence[int]], list[Array]]) -> Allocate:
    """Lay the tensors out in the byte arrays that `allocate_bytes` gives for their sizes."""

    def allocate(layouts: Sequence[Layout]) -> list[Output]:
        parts = allocate_bytes([math.prod(shape) * dtype.itemsize for shape, dtype in layouts])
        outputs = []
        for part, (shape, dtype) in zip(parts, layouts, strict=True):
            bits = np.ndarray(shape, bits_dtype(dtype), part)
            outputs.append(Output(from_bits(bits, dtype), bits))
        return outputs

    return allocate


def private_bytes(sizes: Sequence[int]) -> list[Array]:
    """NumPy asks for huge pages and torch does not. A new batch takes longer to fault in by small ones than to copy."""
    parts = [np.empty(size + _ALIGNMENT, np.uint8) for size in sizes]
    return [part[-part.__array_interface__["data"][0] % _ALIGNMENT :] for part in parts]


def pinned_for(device: torch.device) -> Allocate:
    def allocate(layouts: Sequence[Layout]) -> list[Output]:
        with torch.cuda.device(device):
            tensors = [torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True) for shape, dtype in layouts]
        return [Output(tensor, bits_of(tensor)) for tensor in tensors]

    return allocate
