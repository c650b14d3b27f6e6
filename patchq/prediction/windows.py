"""Place the windows of a volume, and give each of their voxels a weight."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from patchq.core.voxels import Triple, padding_for

_DEVIATIONS = 8  # Standard deviations of the Gaussian across one window.


class WindowSpan(NamedTuple):
    """A window along one axis."""

    start: int
    """The window's first index. It is below 0 where the volume is padded."""
    in_volume: slice
    in_window: slice
    unseen: slice
    """The part of `in_volume` that no earlier span covers."""
    weights: torch.Tensor
    """The weight of each voxel in the volume. It has an axis of length 1 for each later axis.

    At each voxel the weights of all spans add up to 1.
    """


Window = tuple[WindowSpan, ...]


@dataclass(frozen=True)
class Tiling:
    """The size of the windows, how far they are apart, and where their weight is highest."""

    size: Triple
    overlap: float

    def longest_step(self, width: int) -> float:
        return max(1, math.floor(round(width * (1 - self.overlap), 6)))

    def peak(self, width: int) -> float:
        return (width - 1) / 2


class Windows:
    """The windows of one volume, in an order that finishes its planes along `axis` one after another."""

    def __init__(self, shape: tuple[int, ...], tiling: Tiling, device: torch.device) -> None:
        self.shape, self.size = shape, tiling.size
        self.axis = min(range(3), key=lambda axis: self.size[axis] / shape[axis])
        """The axis along which the slab moves. It is the one that makes the slab smallest."""
        self._spans = [_on(device, _spans(shape[axis], axis, tiling)) for axis in range(3)]

    def __len__(self) -> int:
        return math.prod(map(len, self._spans))

    def __iter__(self) -> Iterator[Window]:
        for span in self._spans[self.axis]:
            yield from itertools.product(*([span] if a == self.axis else self._spans[a] for a in range(3)))


def _on(device: torch.device, spans: list[WindowSpan]) -> list[WindowSpan]:
    """Move the weights of all these spans to the device in one copy."""
    if device.type == "cpu":
        return spans
    weights = torch.stack([span.weights for span in spans]).to(device)
    return [span._replace(weights=own) for span, own in zip(spans, weights, strict=True)]


@functools.lru_cache(maxsize=1024)  # Small scans have few different lengths.
def _spans(length: int, axis: int, tiling: Tiling) -> list[WindowSpan]:
    """Return the fewest windows that overlap enough, spread evenly from end to end."""
    width, form = tiling.size[axis], (-1, *[1] * (2 - axis))
    if length <= width:
        ((before, _),) = padding_for([length], [width])
        whole, ones = slice(0, length), torch.from_numpy(np.ones(length, np.float32)).view(form)
        return [WindowSpan(-before, whole, slice(before, before + length), whole, ones)]
    steps = math.ceil((length - width) / tiling.longest_step(width))
    starts = np.linspace(0, length - width, steps + 1).round().astype(int).tolist()
    bell = np.exp(-0.5 * ((np.arange(width) - tiling.peak(width)) * _DEVIATIONS / width) ** 2)
    total = np.zeros(length)
    for start in starts:
        total[start : start + width] += bell
    places = [slice(start, start + width) for start in starts]
    return [
        WindowSpan(
            at.start, at, slice(0, width), slice(seen, at.stop), torch.from_numpy(bell / total[at]).float().view(form)
        )
        for at, seen in zip(places, [0, *(at.stop for at in places)], strict=False)
    ]
