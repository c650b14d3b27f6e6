"""Shared memory that carries patches from the workers, one reused slot each.

The slots lie far apart in one sparse file that has no name. Only written pages take memory, so a slot grows
with its patches and nothing needs to be sized ahead. The system frees the file with its last process, and a
container's small /dev/shm does not limit it.
"""

from __future__ import annotations

import os
import tempfile
from dataclasses import dataclass
from multiprocessing.reduction import DupFd
from typing import Any

import torch

SLOT_SIZE = 1 << 32


class Slots:
    def __init__(self, inherited: Any = None) -> None:
        if inherited is not None:
            self._descriptor: int = inherited.detach()
        elif hasattr(os, "memfd_create"):
            self._descriptor = os.memfd_create("patchq-slots")
        else:
            self._descriptor, name = tempfile.mkstemp(prefix="patchq-slots-")
            os.unlink(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return Slots, (DupFd(self._descriptor),)

    def write(self, offset: int, data: memoryview) -> None:
        while data.nbytes:
            written = os.pwrite(self._descriptor, data, offset)
            data, offset = data[written:], offset + written

    def read_into(self, offset: int, out: memoryview) -> None:
        while out.nbytes:
            if not (count := os.preadv(self._descriptor, [out], offset)):
                raise EOFError("A patch was asked for after its slot had been freed.")
            out, offset = out[count:], offset + count

    def close(self) -> None:
        os.ftruncate(self._descriptor, 0)  # Later forks hold the file open too.
        os.close(self._descriptor)
        self._descriptor = -1


@dataclass(frozen=True)
class Stored:
    """Stands for a tensor that lies in a slot."""

    slots: Slots
    offset: int
    shape: torch.Size
    dtype: torch.dtype

    def copy_into(self, out: torch.Tensor) -> None:
        direct = out if out.dtype == self.dtype else torch.empty(self.shape, dtype=self.dtype)
        self.slots.read_into(self.offset, bytes_of(direct))
        if direct is not out:
            out.copy_(direct)


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """A view if `tensor` is contiguous."""
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().data
