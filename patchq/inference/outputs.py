"""Turn a voxel's logits into its value in the result: the logits themselves, or a label."""

from __future__ import annotations

from typing import Protocol

import torch

from patchq.errors import ArgumentError

_RULED_OUT = -100.0  # A logit whose softmax beside 0, and whose sigmoid, is 0 for any purpose.


class OutputKind(Protocol):
    """One kind of result, for a network with a given number of classes."""

    background: torch.Tensor
    """Each channel's value where the network saw nothing, in the result's dtype."""

    def of(self, logits: torch.Tensor) -> torch.Tensor:
        """Return the result's channels from (classes, ...) logits."""


class Logits:
    """The blended logits, as float32."""

    def __init__(self, classes: int) -> None:
        self.background = torch.full((classes,), _RULED_OUT, dtype=torch.float32, device="cpu")
        if classes > 1:
            self.background[0] = 0

    def of(self, logits: torch.Tensor) -> torch.Tensor:
        return logits


class Labels:
    """The label is the first class with the highest logit. A single logit gives 1 where it is above 0."""

    def __init__(self, classes: int) -> None:
        dtype = next(kind for kind in (torch.uint8, torch.int16, torch.int32) if classes - 1 <= torch.iinfo(kind).max)
        self.background = torch.zeros(1, dtype=dtype, device="cpu")

    def of(self, logits: torch.Tensor) -> torch.Tensor:
        highest, classes = _highest(logits)
        if highest.max().isnan():
            raise ArgumentError(
                "The model gave NaN, from which no label can be chosen. Check its weights, and the scan for NaNs."
            )
        return (highest > 0 if len(logits) == 1 else classes).to(self.background.dtype)


def _highest(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `logits.max(0, keepdim=True)`.

    On the CPU, pooling does this in half the time, with vector instructions.
    """
    if logits.device.type != "cpu":
        return logits.max(0, keepdim=True)
    voxels_as_channels = logits.contiguous().view(1, len(logits), 1, -1).permute(0, 3, 1, 2)
    highest, classes = torch.nn.functional.max_pool2d(voxels_as_channels, (len(logits), 1), return_indices=True)
    return highest.reshape(1, *logits.shape[1:]), classes.reshape(1, *logits.shape[1:])
