"""Blend windows of logits in a slab that moves through the volume."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from patchq.core.voxels import empty
from patchq.prediction.windows import Window, Windows


class Planes(NamedTuple):
    """Planes of blended logits that no later window overlaps. They are valid until the next planes are requested."""

    logits: torch.Tensor
    """The (classes, W, H, D) logits of the `new` planes along `axis`, and of the plane before them if there is one."""
    axis: int
    new: range

    @property
    def first(self) -> int:
        """The index in the volume of the first plane in `logits`."""
        return max(0, self.new.start - 1)


def slab_shape(windows: Windows, classes: int) -> tuple[int, ...]:
    """Return the slab's shape. It is one plane thicker than a window, for interpolating across its moves."""
    return classes, *(min(n, windows.size[a] + 1) if a == windows.axis else n for a, n in enumerate(windows.shape))


class Slab:
    """The sums of the logits in some neighbouring planes of a volume.

    To move forward, the slab starts later in its memory. The planes that it drops from one row become the new planes of
    the row before. So nothing is copied until its spare memory is used up.
    """

    def __init__(self, shape: tuple[int, ...], axis: int, device: torch.device) -> None:
        self._shape, self._axis, self._size = shape, axis, math.prod(shape)
        self._strides = [math.prod(shape[later:]) for later in range(1, 5)]
        self._plane = self._strides[1 + axis]
        self._offset = self.first = 0
        room = (self._size + max(self._size // 8, self._plane * shape[1 + axis]),)
        is_here = device.type == "cpu"
        self._memory = empty(room, torch.float32) if is_here else torch.empty(room, dtype=torch.float32, device=device)

    def part(self, box: Sequence[slice]) -> torch.Tensor:
        """Return the sums in a box of the volume."""
        (i, j, k), (_, di, dj, _) = box, self._strides
        start = self._offset - self.first * self._plane + i.start * di + j.start * dj + k.start
        size = self._shape[0], i.stop - i.start, j.stop - j.start, k.stop - k.start
        return self._memory.as_strided(size, self._strides, start)

    def planes(self, new: range) -> Planes:
        box = [
            slice(self.first, new.stop) if axis == self._axis else slice(0, n) for axis, n in enumerate(self._shape[1:])
        ]
        return Planes(self.part(box), self._axis, new)

    def move_to(self, first: int) -> None:
        """Move the slab so that it begins at the plane `first`. The new planes are not cleared."""
        self._offset, self.first = self._offset + (first - self.first) * self._plane, first
        if self._offset + self._size > len(self._memory):
            kept = self._memory[self._offset :]
            for start in range(0, len(kept), self._offset):  # In steps, since a copy must not overlap its source.
                step = kept[start : start + self._offset]
                self._memory[start : start + len(step)] = step
            self._offset = 0


def blended(windows: Windows, results: Iterable[tuple[Window, torch.Tensor]], slab: Slab) -> Iterator[Planes]:
    """Add up each window's logits in a slab of `slab_shape`, and yield planes as they are finished."""
    finished = 0
    for window, logits in results:
        if (start := window[windows.axis].in_volume.start) > finished:
            yield slab.planes(range(finished, start))
            slab.move_to(start - 1)
            finished = start
        _add(slab, window, logits)
        del logits  # Before the network makes the next.
    yield slab.planes(range(finished, windows.shape[windows.axis]))


def _add(slab: Slab, window: Window, logits: torch.Tensor) -> None:
    """This is as fast as memory allows. A compiled loop is slower, since torch's idle threads spin beside its own."""
    slab.part([span.unseen for span in window]).zero_()  # Only now, as it is then in the cache for the sum.
    sums, (i, j, k) = slab.part([span.in_volume for span in window]), (span.weights for span in window)
    inside = logits if logits.shape == sums.shape else logits[(slice(None), *(span.in_window for span in window))]
    sums.addcmul_(inside.to(sums), i * j * k)
