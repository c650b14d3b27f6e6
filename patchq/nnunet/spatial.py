"""Cut a patch that is turned, scaled and mirrored, and read only the voxels that it needs."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from nibabel.affines import from_matvec
from numpy.lib.stride_tricks import as_strided

from patchq.core.voxels import ORIGIN, Array, Box, Triple
from patchq.nnunet import kernels
from patchq.transforms.kernels.mapping import SpatialMapping


class Cut(NamedTuple):
    """Where one patch comes from in its volume."""

    size: Triple
    box: Box | None
    """The part of the volume to read. It is None if the patch lies outside the volume."""
    start: Triple
    """The first voxel of a plain crop."""
    flips: tuple[int, ...]
    matrix: Array | None
    """The 3×4 matrix from the patch's indices to those in `box`, with the flips. It is None for a plain crop."""

    @classmethod
    def of(
        cls,
        matrix: Array | None,
        flips: tuple[int, ...],
        size: Triple,
        around: Box,
        seen: Box | None,
        shift: Sequence[float] = ORIGIN,
    ) -> Cut:
        """Place a patch in the box `around`, at a `shift` from its middle. Only the voxels in `seen` are read.

        `matrix` leads from a voxel's offset from the patch's centre to its offset in the source. None is a crop.
        """
        i, j, k = (
            first + math.floor(n / 2 + by) - p // 2 for first, n, p, by in zip(*around, size, shift, strict=True)
        )
        if matrix is None or seen is None:
            return cls(size, seen and seen.shared_with(Box((i, j, k), size)), (i, j, k), flips, None)
        steps = matrix * [-1 if axis in flips else 1 for axis in range(3)]
        origin = np.add(around.start, np.subtract(around.size, 1) / 2) - steps @ np.subtract(size, 1) / 2 + shift
        (mapping := SpatialMapping(size)).add_matrix(from_matvec(steps, origin))
        lowest, highest = mapping.reach()
        box = seen.shared_with(Box.between(np.floor(lowest + 1e-6), np.ceil(highest - 1e-6) + 1))
        return cls(size, box, (i, j, k), flips, box and np.column_stack([steps, origin - box.start]))

    def fill(
        self, out: Array, read: Callable[[Box], Array], label_fill: int | None = None, is_nearest: bool = False
    ) -> None:
        """Fill (C, W, H, D) voxels. With a `label_fill` they are labels, and otherwise they are padded with zeros."""
        fill = out.dtype.type(label_fill or 0)
        if self.box is None:
            out[...] = fill
        elif self.matrix is None:
            part = self.box.relative_to(Box(self.start, self.size)).mirrored(self.flips, self.size)
            for channel, result in zip(read(self.box), out, strict=True):
                flips = tuple(axis in self.flips for axis in range(3))
                kernels.place(_readable(channel), part.start, flips, fill, result)
        else:
            for channel, result in zip(read(self.box), out, strict=True):
                flat, steps = _flat(_readable(channel), self.matrix)
                if is_nearest:
                    kernels.warp_nearest(flat, channel.shape, steps, self._without_ties(), fill, result)
                elif label_fill is None:
                    kernels.warp_image(flat, channel.shape, steps, self.matrix, result)
                else:
                    kernels.warp_label(
                        flat, channel.shape, steps, self._without_ties(), flat.dtype.type(label_fill), result
                    )

    def _without_ties(self) -> Array:
        """Return the matrix for choosing among voxels.

        Along an axis that is neither turned nor scaled, all voxels may lie half way between two. The side that wins
        then changes from patch to patch. Otherwise the labels would be off by half a voxel on average.
        """
        assert self.matrix is not None
        matrix = self.matrix.copy()
        for axis, (*steps, offset) in enumerate(matrix.tolist()):
            if offset % 1 == 0.5 and not any(step % 1 for step in steps):
                matrix[axis, 3] += 1e-3 if self.start[axis] % 2 else -1e-3
        return matrix


def _readable(channel: Array) -> Array:
    return channel.astype(np.float32) if channel.dtype == np.float16 else channel


def _flat(channel: Array, matrix: Array) -> tuple[Array, tuple[int, ...]]:
    """Return the memory of a box as one row, and the `steps` that the kernels take through it."""
    if min(channel.strides) <= 0 or sum(map(operator.mul, channel.shape, channel.strides)) >> 31:
        channel = channel.copy()
    strides, lasts = [stride // channel.itemsize for stride in channel.strides], [n - 1 for n in channel.shape]
    is_between = [last > 0 and any(n % 1 for n in row) for last, row in zip(lasts, matrix.tolist(), strict=True)]
    length = 1 + sum(map(operator.mul, lasts, strides))
    flat = channel.reshape(-1) if channel.flags.c_contiguous else as_strided(channel, (length,), (channel.itemsize,))
    flat.flags.writeable = False  # Otherwise each kernel would be compiled for both kinds of array.
    return flat, (*strides, *map(operator.mul, strides, is_between))
