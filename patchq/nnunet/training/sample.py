"""`Sample`, one patch on its way through a trainer's pipeline."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from patchq.core.voxels import ORIGIN, Array, Box, Triple
from patchq.nnunet.spatial import Cut

IMAGE, LABEL = "image", "segmentation"

_OUTSIDE = -1  # nnU-Net's label for voxels outside the scan.
_ALSO_MOVED = frozenset({"regression_target", "keypoints", "bbox"})


class Warp(NamedTuple):
    """How a patch is taken from the voxels before it. `Cut.of` explains the first three values."""

    size: Triple
    matrix: Array | None = None
    shift: Sequence[float] = ORIGIN
    label_fill: int = _OUTSIDE
    is_image_nearest: bool = False
    is_label_nearest: bool = False


class BoxReader:
    """Reads boxes of arrays. It uses its memory again, since clearing new memory takes as long as unpacking a box."""

    def __init__(self) -> None:
        self._memory = np.empty(0, np.uint8)

    def read(self, array: Any, dtype: Any, box: Box) -> Array:
        """Return a box with a channel axis. The next call may overwrite it."""
        channels = math.prod(array.shape[:-3])
        if len(self._memory) < (size := channels * math.prod(box.size) * np.dtype(dtype).itemsize):
            self._memory = np.empty(size, np.uint8)
        _read_into(out := np.ndarray((channels, *box.size), dtype, self._memory), array, box)
        return out


def _read_into(out: Array, array: Any, box: Box) -> None:
    """A previous stage's label has no channel axis."""
    out, index = (out, box.slices) if array.ndim == 4 else (out[0], box.slices[1:])
    if hasattr(array, "read_into"):  # NumPy's arrays lack it, and so do those of an older Blosc2.
        array.read_into(out, index, casting="unsafe")
    else:
        out[...] = array[index]


class Sample:
    """The box `around` of a case. No voxel is read until a step needs it, so that a warp reads only what it reaches."""

    def __init__(
        self, scan: Any, labels: list[Any], around: Box, is_2d: bool, reader: BoxReader, rows: dict[str, Array]
    ) -> None:
        """`rows` is the patch's place in the batch. The patch is made there if it fits."""
        self._unread: tuple[Any, list[Any], Box] | None = scan, labels, around
        self._is_2d, self._reader, self._rows = is_2d, reader, rows
        self._data: dict[str, Any] = {}
        self.is_usual = True
        """Whether the fast forms were written for data of this kind. A user's step may have changed it in any way."""

    @property
    def data(self) -> dict[str, Any]:
        """The tensors that batchgeneratorsv2's steps take."""
        if self._unread is not None:
            self.warp(Warp(self._unread[2].size))
        return self._data

    @data.setter
    def data(self, data: dict[str, Any]) -> None:
        self._data, image, label = data, data.get(IMAGE), data.get(LABEL)
        self.is_usual = (
            type(image) is torch.Tensor
            and type(label) is torch.Tensor
            and (image.dtype, label.dtype) in ((torch.float32, torch.int16), (torch.float32, torch.bool))
            and image.ndim in (3, 4)
            and image.shape[1:] == label.shape[1:]
            and _ALSO_MOVED.isdisjoint(data)
        )
        self._is_2d = self.is_usual and data[IMAGE].ndim == 3

    @property
    def shape(self) -> tuple[int, ...]:
        """The image's shape, with its channels first."""
        if self._unread is None:
            return tuple(self._data[IMAGE].shape)
        return self._unread[0].shape[0], *self._unread[2].size[self._is_2d :]

    def voxels(self, name: str) -> Array:
        """Return the image or the label as contiguous (C, W, H, D) voxels, to be changed in place. In 2D, W is 1."""
        if not (tensor := self.data[name]).is_contiguous():
            tensor = self._data[name] = tensor.contiguous()
        array: Array = tensor.numpy()
        return array if array.ndim == 4 else array[:, None]

    def put(self, name: str, voxels: Array | list[Array]) -> None:
        """Replace the image or the label with (C, W, H, D) voxels, or with a list of them."""
        if isinstance(voxels, list):
            self._data[name], self.is_usual = list(map(self._tensor, voxels)), False
        else:
            self._data[name] = self._tensor(voxels)

    def room(self, name: str, shape: tuple[int, ...], dtype: Any) -> Array:
        """Return memory for (C, W, H, D) voxels. It is the start of the batch's row if they fit there."""
        if (row := self._rows.get(name)) is not None and row.dtype == dtype and len(row) >= shape[0]:
            row = row if row.ndim == 4 else row[:, None]
            if row.shape[1:] == shape[1:]:
                return row[: shape[0]]
        return np.empty(shape, dtype)

    def warp(self, warp: Warp) -> None:
        """Resample the image and the label. As in nnU-Net, nothing beyond the present voxels is seen."""
        if self._unread is None:
            scan, labels = self.voxels(IMAGE).copy(), [self.voxels(LABEL).astype(np.int16)]
            around = Box.between(ORIGIN, scan.shape[1:])
        else:
            (scan, labels, around), self._unread = self._unread, None
        seen = around.shared_with(Box(ORIGIN, scan.shape[1:]))
        cut = label_cut = Cut.of(warp.matrix, (), warp.size, around, seen, warp.shift)
        self._fill(cut, scan, image := self.room(IMAGE, (len(scan), *warp.size), np.float32), warp.is_image_nearest)
        counts = [math.prod(label.shape[:-3]) for label in labels]
        made, first = self.room(LABEL, (sum(counts), *warp.size), np.int16), 0
        if has_two_fills := warp.label_fill != _OUTSIDE and seen != around:
            label_cut = Cut.of(warp.matrix, (), warp.size, around, around, warp.shift)
        for label, count in zip(labels, counts, strict=True):
            out, first = made[first : first + count], first + count
            if has_two_fills:
                padded = functools.partial(self._padded, label, count)
                label_cut.fill(out, padded, warp.label_fill, warp.is_label_nearest)
            else:
                self._fill(cut, label, out, warp.is_label_nearest, warp.label_fill)
        self.put(IMAGE, image)
        self.put(LABEL, made)

    def _fill(self, cut: Cut, source: Any, out: Array, is_nearest: bool, label_fill: int | None = None) -> None:
        if cut.matrix is not None or cut.box is None:
            return cut.fill(out, functools.partial(self._reader.read, source, out.dtype), label_fill, is_nearest)
        inside = cut.box.relative_to(Box(cut.start, cut.size))
        for axis, (first, length) in enumerate(zip(*inside, strict=True), 1):
            if length < out.shape[axis]:
                along = out.swapaxes(0, axis)
                along[:first] = along[first + length :] = label_fill or 0
        _read_into(out[inside.slices], source, cut.box)

    def _padded(self, label: Any, channels: int, box: Box) -> Array:
        cut = Cut.of(None, (), box.size, box, box.shared_with(Box(ORIGIN, label.shape[-3:])))
        self._fill(cut, label, out := np.empty((channels, *box.size), np.int16), False, _OUTSIDE)
        return out

    def _tensor(self, voxels: Array) -> torch.Tensor:
        return torch.from_numpy(voxels[:, 0] if self._is_2d else voxels)
