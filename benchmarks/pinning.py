"""A plain copy that stands for pinning on a machine without a GPU. The tests use it too."""

import contextlib
from collections import defaultdict, deque
from collections.abc import Iterator
from unittest import mock

import torch

BUFFERS = 4
"""The most batches that a caller may hold. CUDA's allocator reuses pinned memory too, so no page is faulted in."""


@contextlib.contextmanager
def copying_for_pinning() -> Iterator[None]:
    """Make `pin_memory=True` copy each tensor into ordinary memory, wherever it would have pinned it."""
    rings: dict[object, deque[torch.Tensor]] = defaultdict(deque)

    def pin_memory(tensor: torch.Tensor) -> torch.Tensor:
        ring = rings[tensor.shape, tensor.dtype]
        # With the same strides, as torch does it. The copy then refuses an expanded tensor.
        new = len(ring) < BUFFERS
        ring.append(torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype) if new else ring.popleft())
        return ring[-1].copy_(tensor)

    cuda = {"is_available": lambda: True, "current_device": lambda: 0, "device": contextlib.nullcontext}
    with mock.patch.multiple(torch.cuda, **cuda), mock.patch.object(torch.Tensor, "pin_memory", pin_memory):
        yield
