"""Cut the windows that a network takes out of a scan's images."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from patchq.core.voxels import Array, PaddedVoxels, Voxels, bits_dtype, tensor_of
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
        shape = len(windows), sum(self._channels), *self._windows.size
        if self._device.type == "cpu":
            return self._read(windows, np.empty(shape, bits_dtype(dtype)), dtype)
        batch = torch.empty(shape, dtype=dtype, device=self._device)
        for window, row in zip(windows, batch, strict=True):
            self._cut(window, row.split(self._channels))
        return batch

    def _read(self, windows: Sequence[Window], batch: Array, dtype: torch.dtype) -> torch.Tensor:
        for number, (i, j, k) in enumerate(windows):
            start, free = (i.start, j.start, k.start), batch[number]
            for image in self._images:
                out, free = free[: image.shape[0]], free[image.shape[0] :]
                if image.dtype == dtype:
                    image.read(start, out)
                else:
                    torch.from_numpy(out).copy_(tensor_of(image, start, out.shape))
        return torch.from_numpy(batch)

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
