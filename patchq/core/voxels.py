"""One protocol for reading an image's voxels, wherever they are stored."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

Triple = tuple[int, int, int]
Array = NDArray[Any]
Layout = tuple[tuple[int, ...], torch.dtype]
"""A shape and a dtype."""

ORIGIN = (0, 0, 0)

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_LARGE = 1 << 16  # Voxels. From this size up, torch's copy is faster than NumPy's, though it costs more to start.
_SLAB = 20_000  # Voxels that are reordered at once.


class Box(NamedTuple):
    """A part of a volume."""

    start: Triple
    size: Triple

    @classmethod
    def between(cls, low: Any, high: Any) -> Box:
        """Return the box from the voxel `low` up to the voxel `high`, which it does not include."""
        (i, j, k), (x, y, z) = map(int, low), map(int, high)
        return cls((i, j, k), (x - i, y - j, z - k))

    @property
    def slices(self) -> tuple[slice, ...]:
        """The index that selects the box from (C, W, H, D) voxels."""
        return slice(None), *(slice(first, first + n) for first, n in zip(self.start, self.size, strict=True))

    def shared_with(self, other: Box) -> Box | None:
        """Return the part that two boxes have in common, or None if there is none."""
        i, j, k = start = tuple(map(max, self.start, other.start))
        x, y, z = (min(self.start[a] + self.size[a], other.start[a] + other.size[a]) - start[a] for a in range(3))
        return Box((i, j, k), (x, y, z)) if min(x, y, z) > 0 else None

    def relative_to(self, other: Box) -> Box:
        """Return this box, counted from the start of the other."""
        i, j, k = (first - origin for first, origin in zip(self.start, other.start, strict=True))
        return Box((i, j, k), self.size)

    def mirrored(self, axes: Sequence[int], shape: Triple) -> Box:
        """Return where the box lies after a volume of this `shape` is flipped along `axes`."""
        i, j, k = (shape[a] - self.size[a] - first if a in axes else first for a, first in enumerate(self.start))
        return Box((i, j, k), self.size)


class Voxels(Protocol):
    """The (C, W, H, D) voxels of one image."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def read(self, start: Triple, out: Array) -> None:
        """Copy the box at `start` into `out`, which has the box's size and is the `bits_of` a tensor of this dtype.

        The box lies inside the image. Several threads may read at once.
        """


class ArrayVoxels:
    """Voxels in this process's memory, or in a file that it has mapped."""

    __slots__ = ("array", "dtype")

    def __init__(self, array: Array, dtype: torch.dtype) -> None:
        self.array, self.dtype = array, dtype

    def __reduce__(self) -> tuple[Any, ...]:
        # NumPy's own way leaves a chain of views behind each array, which is larger than a small patch.
        return _unpickled, (self.array.tobytes(), self.shape, self.dtype)

    @classmethod
    def of(cls, tensor: torch.Tensor) -> ArrayVoxels:
        return cls(bits_of(tensor), tensor.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    def read(self, start: Triple, out: Array) -> None:
        box = self.box(start, out.shape[1:])
        if out.size < _LARGE:
            out[...] = box
        elif box.strides[1] < box.strides[2] < box.strides[3]:
            _reorder(box, out)
        else:
            torch.from_numpy(out).copy_(torch.from_numpy(box))

    def box(self, start: Triple, size: Sequence[int]) -> Array:
        (i, j, k), (di, dj, dk) = start, size
        return self.array[:, i : i + di, j : j + dj, k : k + dk]


class PaddedVoxels:
    """An image that is smaller than its patches. The part of a box outside it is filled with each channel's value."""

    def __init__(self, image: Voxels, fill: torch.Tensor) -> None:
        self._image, self._fill = image, bits_of(fill).reshape(-1, 1, 1, 1)
        self.shape, self.dtype, self.fill = image.shape, image.dtype, fill

    def read(self, start: Triple, out: Array) -> None:
        (_, width, height, depth), box = self.shape, Box(start, out.shape[1:])
        if (inside := box.shared_with(Box(ORIGIN, (width, height, depth)))) != box:
            out[...] = self._fill
        if inside is not None:
            self._image.read(inside.start, out[inside.relative_to(box).slices])


def _reorder(source: Array, out: Array) -> None:
    """Copy voxels that are still in their file's memory order.

    A few planes at a time are first gathered in that order, which brings them into the processor's cache.
    """
    _, width, height, depth = source.shape
    planes = max(1, _SLAB // (width * depth))
    for j in range(0, height, planes):
        slab = source[:, :, j : j + planes].transpose(0, 2, 3, 1).copy()
        out[:, :, j : j + planes] = slab.transpose(0, 3, 1, 2)


def _unpickled(raw: bytes, shape: tuple[int, ...], dtype: torch.dtype) -> ArrayVoxels:
    return ArrayVoxels(np.ndarray(shape, bits_dtype(dtype), raw).copy(), dtype)


def bits_of(tensor: torch.Tensor) -> Array:
    """Return a tensor's memory as an array. The array holds integers if NumPy lacks the tensor's dtype."""
    try:
        return tensor.numpy(force=True)
    except TypeError:
        return tensor.detach().view(_INTEGERS[tensor.dtype.itemsize]).numpy(force=True)


@functools.cache
def bits_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    """Return the dtype of the array that `bits_of` gives for a tensor of this dtype."""
    return bits_of(torch.empty(0, dtype=dtype, device="cpu")).dtype


def from_bits(array: Array, dtype: torch.dtype) -> torch.Tensor:
    """Return a tensor of this dtype over an array from `bits_of`."""
    tensor = torch.from_numpy(array)
    return tensor if tensor.dtype is dtype else tensor.view(dtype)


def empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Return `torch.empty`, but in NumPy's huge pages.

    With small pages, the page faults take longer than most steps.
    """
    return from_bits(np.empty(shape, bits_dtype(dtype)), dtype)


def values_of(tensor: torch.Tensor) -> Array:
    """Return a tensor's values as an array."""
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().numpy()


def is_finite(data: torch.Tensor) -> bool:
    """Tell whether every voxel, and the difference between any two, is finite in float32."""
    if not data.is_floating_point():
        return True
    return sum(abs(float(bound)) for bound in torch.aminmax(data)) < torch.finfo(torch.float32).max


def run_starts(flat: Array) -> Array:
    """Return the index at which each run of equal values begins."""
    return np.concatenate([[0], np.flatnonzero(flat[1:] != flat[:-1]) + 1])


def copy_box(voxels: Voxels, start: Triple, shape: Sequence[int]) -> ArrayVoxels:
    """Return a copy of the box that has this (C, W, H, D) `shape` and begins at `start`."""
    out = np.empty(shape, bits_dtype(voxels.dtype))
    voxels.read(start, out)
    return ArrayVoxels(out, voxels.dtype)


def tensor_of(voxels: Voxels, start: Triple = ORIGIN, shape: Sequence[int] | None = None) -> torch.Tensor:
    """Return a box, or by default the whole image, as a tensor. It is a view if possible, and otherwise a copy."""
    shape = tuple(voxels.shape if shape is None else shape)
    box = voxels.box(start, shape[1:]) if isinstance(voxels, ArrayVoxels) else copy_box(voxels, start, shape).array
    return from_bits(box, voxels.dtype)


def values_in(voxels: Voxels, start: Triple, size: Triple) -> Array:
    """Return the values in a box as an array. Do not change it, since it may be a view."""
    if isinstance(voxels, ArrayVoxels) and voxels.dtype is not torch.bfloat16:
        return voxels.box(start, size)
    return values_of(tensor_of(voxels, start, (voxels.shape[0], *size)))


def contiguous(data: torch.Tensor) -> torch.Tensor:
    """Return `data.contiguous()`. This is faster for a volume that is still in its file's memory order."""
    if data.is_contiguous():
        return data
    if data.stride(1) != 1 or data.numel() < 1 << 20:
        return data.contiguous()
    _reorder(bits_of(data), bits_of(out := empty(data.shape, data.dtype)))
    return out


def copied(data: torch.Tensor) -> torch.Tensor:
    """Return a contiguous copy that does not track gradients."""
    return data.detach().clone(memory_format=torch.contiguous_format)


def flipped(data: torch.Tensor, axes: Sequence[int]) -> torch.Tensor:
    """Return a copy that is flipped along these spatial axes. torch cannot flip every dtype."""
    if not axes:
        return copied(data)
    return from_bits(np.flip(bits_of(data), tuple(1 + axis for axis in axes)).copy(), data.dtype)


def padding_for(shape: Sequence[int], size: Sequence[int]) -> list[tuple[int, int]]:
    """Return the number of voxels to add before and after each axis, so that a patch of `size` fits."""
    lacks = [max(0, p - n) for n, p in zip(shape, size, strict=True)]
    return [(lack // 2, lack - lack // 2) for lack in lacks]


def dimensions(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape))
