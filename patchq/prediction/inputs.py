"""Cut the windows that a network takes out of a scan's images."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from patchq.core.voxels import PaddedVoxels, Voxels, bits_of, empty, tensor_of
from patchq.prediction.windows import Window, Windows


class Inputs:
    """A scan's images, stacked as channels and padded with zeros to a window's size.

    For an accelerator, the planes that the slab's windows cover are copied to it in one piece, and are cut there.
    """

    def __init__(self, images: Sequence[Voxels], windows: Windows, device: torch.device) -> None:
        if any(n < p for n, p in zip(windows.shape, windows.size, strict=True)):
            images = [PaddedVoxels(image, torch.zeros((), dtype=image.dtype)) for image in images]
        self._images, self._windows, self._device = images, windows, device
        self._channels = [image.shape[0] for image in images]
        self._first_plane: int | None = None
        self._planes: list[torch.Tensor] = []

    def batch(self, windows: Sequence[Window], dtype: torch.dtype) -> torch.Tensor:
        """Return these windows as a new (B, C, W, H, D) tensor."""
        shape, is_here = (len(windows), sum(self._channels), *self._windows.size), self._device.type == "cpu"
        batch = empty(shape, dtype) if is_here else torch.empty(shape, dtype=dtype, device=self._device)
        for window, row in zip(windows, batch, strict=True):
            (self._read if is_here else self._cut)(window, row.split(self._channels))
        return batch

    def _read(self, window: Window, outs: Sequence[torch.Tensor]) -> None:
        i, j, k = (span.start for span in window)
        for image, out in zip(self._images, outs, strict=True):
            if image.dtype == out.dtype:
                image.read((i, j, k), bits_of(out))
            else:
                out.copy_(tensor_of(image, (i, j, k), out.shape))

    def _cut(self, window: Window, outs: Sequence[torch.Tensor]) -> None:
        axis, size = self._windows.axis, self._windows.size
        i, j, k = corner = [span.start if a == axis else min(span.start, 0) for a, span in enumerate(window)]
        if corner[axis] != self._first_plane:
            shape = [size[a] if a == axis else max(n, size[a]) for a, n in enumerate(self._windows.shape)]
            self._first_plane, self._planes = corner[axis], []
            self._planes = [tensor_of(one, (i, j, k), (one.shape[0], *shape)).to(self._device) for one in self._images]
        box = [slice(span.start - at, span.start - at + n) for span, at, n in zip(window, corner, size, strict=True)]
        for planes, out in zip(self._planes, outs, strict=True):
            out.copy_(planes[(slice(None), *box)])
