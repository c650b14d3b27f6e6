"""Turn a voxel's logits into its value in the result: the logits themselves, a label, or its regions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from patchq.core.errors import ArgumentError, SubjectError
from patchq.core.pickles import held_in_pickles
from patchq.core.voxels import empty

_RULED_OUT = -100.0  # A logit whose softmax beside 0, and whose sigmoid, is 0 for any purpose.


class OutputKind:
    """One kind of result, for a network with a given number of classes."""

    background: torch.Tensor
    """Each channel's value where the scan was cropped, in the result's dtype."""

    def of(self, logits: torch.Tensor) -> torch.Tensor:
        """Return the result's channels from (classes, ...) logits."""
        return logits

    def finished(self, result: torch.Tensor) -> torch.Tensor:
        """Return the final result, from the channels that `of` has given for the whole scan."""
        return result

    @property
    def voxel_bytes(self) -> int:
        """The size of one voxel of the final result."""
        return self.background.nbytes


def has_threshold(name: str, classes: int) -> bool:
    """Tell whether each channel of this output is chosen by itself, and not by comparing the channels."""
    return name == "regions" or (name == "labels" and classes == 1)


class Output(NamedTuple):
    """The kind of result that is asked for, before the number of classes is known."""

    name: str
    fill: Sequence[float] | None = None
    region_labels: Sequence[int] | None = None
    """If the channels are regions: the label of each. A voxel gets that of the last region that it is in."""

    def kind(self, classes: int, threshold: float) -> OutputKind:
        if self.region_labels is not None:
            return RegionLabels(self.region_labels)
        if has_threshold(self.name, classes):
            return Regions(classes, threshold)
        if self.name == "labels":
            return Labels(classes)
        usual = [0] if self.name == "values" else [0] * (classes > 1) + [_RULED_OUT] * max(1, classes - 1)
        return Values(classes, usual if self.fill is None else self.fill)


class Values(OutputKind):
    """The blended output of the network, as float32."""

    def __init__(self, classes: int, fill: Sequence[float]) -> None:
        if len(fill) not in (1, classes):
            raise ArgumentError(f"fill has {len(fill)} numbers, and the model gives {classes} channels.")
        self.background = torch.tensor(fill, dtype=torch.float32, device="cpu").expand(classes)


class Labels(OutputKind):
    """The label is the first class with the highest logit."""

    def __init__(self, classes: int) -> None:
        self.background = _label_zero(classes - 1)

    def of(self, logits: torch.Tensor) -> torch.Tensor:
        highest, classes = _highest(logits)
        _require_number(float(highest.max()))
        return classes.to(self.background.dtype)


class RegionLabels(OutputKind):
    """The label is that of the last region whose logit is above 0."""

    def __init__(self, labels: Sequence[int]) -> None:
        self.background, self._labels = _label_zero(max(labels)), labels

    def of(self, logits: torch.Tensor) -> torch.Tensor:
        _require_number(float(logits.amax()))
        result = logits.new_zeros((1, *logits.shape[1:]), dtype=self.background.dtype)
        for label, region in zip(self._labels, logits, strict=False):
            result.masked_fill_(region > 0, label)
        return result


class Regions(OutputKind):
    """Each channel is 1 where it is above the threshold. Eight channels share a byte while the slab exists."""

    def __init__(self, classes: int, threshold: float) -> None:
        self.background = torch.zeros(-(-classes // 8), dtype=torch.uint8, device="cpu")
        self._classes, self._threshold = classes, threshold

    def of(self, logits: torch.Tensor) -> torch.Tensor:
        _require_number(float((logits := logits.contiguous()).amax()))
        # NumPy compares several times as fast as torch does on the CPU.
        above = torch.from_numpy(logits.numpy() > self._threshold) if logits.is_cpu else logits > self._threshold
        bits = above.view(torch.uint8)
        for bit in range(1, min(8, self._classes)):
            bits[::8][: len(bits[bit::8])].add_(bits[bit::8], alpha=1 << bit)
        return bits[::8]

    def finished(self, result: torch.Tensor) -> torch.Tensor:
        if self._classes == 1:
            return result
        regions = empty((self._classes, *result.shape[1:]), torch.uint8)
        for number, region in enumerate(regions):
            torch.bitwise_and(result[number // 8], 1 << number % 8, out=region).clamp_(max=1)
        return regions

    @property
    def voxel_bytes(self) -> int:
        return self._classes


@held_in_pickles
class NotANumber(SubjectError, ArgumentError):
    """The model gave NaN. The cause may be in the subject or in the model."""


def _label_zero(highest: int) -> torch.Tensor:
    dtype = next(kind for kind in (torch.uint8, torch.int16, torch.int32) if highest <= torch.iinfo(kind).max)
    return torch.zeros(1, dtype=dtype, device="cpu")


def _require_number(highest: float) -> None:
    if math.isnan(highest):
        raise NotANumber(
            "The model gave NaN, from which no label can be chosen. Check its weights, and the scan for NaNs."
        )


def _highest(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `logits.max(0, keepdim=True)`.

    On the CPU, pooling does this in half the time, with vector instructions.
    """
    if logits.device.type != "cpu":
        return logits.max(0, keepdim=True)
    voxels_as_channels = logits.contiguous().view(1, len(logits), 1, -1).permute(0, 3, 1, 2)
    highest, classes = torch.nn.functional.max_pool2d(voxels_as_channels, (len(logits), 1), return_indices=True)
    return highest.reshape(1, *logits.shape[1:]), classes.reshape(1, *logits.shape[1:])
