"""Read images through a mapping. Every warp by TorchIO's steps is read here, of a volume or of a patch.

Linear and nearest interpolation run in compiled loops, and so does a whole volume's B-spline.
Any other uses ITK's interpolator, at the same coordinates.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk
import torch

from patchq.core.voxels import ORIGIN, Array, Box, Triple, empty
from patchq.transforms.kernels import interpolation
from patchq.transforms.kernels.mapping import SpatialMapping

KERNELS = {"nearest": interpolation.nearest, "linear": interpolation.linear}

_BLOCK = 18432  # Voxels. Fewer make the calls cost more than the loops.
_MARGIN = 16  # A B-spline's prefilter fades by 0.27 a voxel, so nothing is left of a crop's edge by then.


class SourceRegion(NamedTuple):
    """The position of source arrays that hold only a part of their volume: the part that the mapping reads."""

    start: Triple
    whole: tuple[int, ...]
    """The volume's spatial shape."""


class WarpSource(NamedTuple):
    """One image that is read through a mapping."""

    voxels: Array
    interpolation: str
    pad_of: Callable[[int], float]
    """Gives a channel's value outside the volume. It is called only if some voxel lies there."""
    for_itk: tuple[int, Sequence[float]] | None = None
    """ITK's interpolator and the image's spacing. Without them, a B-spline's `voxels` are its coefficients."""


def margin_of(kinds: Sequence[str]) -> int:
    """Return the most voxels that these interpolations read around a point."""
    return 2 if KERNELS.keys() >= set(kinds) else _MARGIN + 4


def resample(
    mapping: SpatialMapping,
    sources: Sequence[WarpSource],
    box: Box,
    flips: Sequence[int] = (),
    part: SourceRegion | None = None,
) -> list[torch.Tensor]:
    """Return a float32 `box` for each source. The sources are read as if they were flipped along `flips`."""
    outs, outside = _with_kernels(mapping, sources, box, flips, part)
    for source, out in zip(sources, outs, strict=True):
        if source.for_itk is not None:
            assert part is not None
            _with_itk(mapping, source.voxels, *source.for_itk, out.numpy(), part)
        for number, channel in enumerate(out.numpy() if len(outside) else ()):
            channel.reshape(-1)[outside] = source.pad_of(number)
    return outs


def _with_kernels(
    mapping: SpatialMapping, sources: Sequence[WarpSource], box: Box, flips: Sequence[int], part: SourceRegion | None
) -> tuple[list[torch.Tensor], Array]:
    """Return the boxes, and the flat indices of the voxels that fell outside. A box for ITK is left empty."""
    shape, size = sources[0].voxels.shape[1:], box.size
    count, block = math.prod(size), max(1, _BLOCK // size[2]) * size[2]
    outs = [empty((len(source.voxels), *size), torch.float32) for source in sources]
    channels = [
        (KERNELS.get(source.interpolation), channel.reshape(-1), out_channel.reshape(-1))
        for source, out in zip(sources, outs, strict=True)
        if source.for_itk is None
        for channel, out_channel in zip(source.voxels, out.numpy(), strict=True)
    ]
    strides = _strides(shape, flips)
    if part is not None:
        shape, strides[3] = part.whole, -strides[:3].dot(part.start)
    steps, addressing = strides.view(np.uint64), strides.astype(float)
    (x, y, z), corners, ways = np.empty((3, block)), np.empty((2, block), np.uint64), np.empty((3, block), np.float32)
    inside = np.empty(count, bool)
    for start in range(0, count, block):
        if count - start < block:
            x, y, z = x[: count - start], y[: count - start], z[: count - start]
        _trace(mapping, box, start // size[2], x, y, z)
        interpolation.resolve(x, y, z, shape, addressing, corners.view(float), ways, inside[start:])
        for gather, channel, flat in channels:
            if gather is None:
                interpolation.cubic(channel, shape, x, y, z, flat[start : start + block])
            else:
                gather(channel, steps, corners, ways, flat[start : start + block])
    return outs, np.flatnonzero(np.logical_not(inside, out=inside))


def _trace(mapping: SpatialMapping, box: Box, first_row: int, x: Array, y: Array, z: Array) -> None:
    """Fill in the source coordinates of whole rows of a box."""
    interpolation.lay_out(mapping.matrices[0], box.start, box.size, first_row, x, y, z)
    for deformation, matrix in zip(mapping.deformations, mapping.matrices[1:], strict=True):
        interpolation.deform(*deformation, x, y, z)
        interpolation.move(matrix, x, y, z)


def _strides(shape: Sequence[int], flips: Sequence[int]) -> Array:
    """Return the step along each axis, and the address of the first voxel. An axis of length 1 has the step 0."""
    strides = np.array([shape[1] * shape[2], shape[2], 1, 0], np.int64) * (np.array([*shape, 0]) > 1)
    for axis in flips:
        strides[3] += (shape[axis] - 1) * strides[axis]
        strides[axis] *= -1
    return strides


def _with_itk(
    mapping: SpatialMapping, source: Array, interpolator: int, spacing: Sequence[float], out: Array, part: SourceRegion
) -> None:
    """Fill `out` with an ITK interpolator, at the same coordinates, from a crop that holds them all."""
    coordinates = np.empty((3, math.prod(mapping.size)))
    _trace(mapping, Box(ORIGIN, mapping.size), 0, *coordinates)
    last = np.array(part.whole)[:, None] - 0.501
    coordinates = np.clip(np.nan_to_num(coordinates), -0.5, last)
    low = np.maximum(coordinates.min(axis=1).astype(int) - _MARGIN, 0)
    high = coordinates.max(axis=1).astype(int) + _MARGIN + 2
    moves = (coordinates - low[:, None]).reshape(3, *mapping.size) - np.indices(mapping.size)
    field = sitk.GetImageFromArray(moves.T * spacing, isVector=True)
    field.SetSpacing(spacing)
    transform = sitk.DisplacementFieldTransform(field)
    for channel, out_channel in zip(source, out, strict=True):
        crop = sitk.GetImageFromArray(channel[tuple(map(slice, low - part.start, high - part.start))].T)
        crop.SetSpacing(spacing)
        resampled = sitk.Resample(
            crop, mapping.size, transform, interpolator, outputSpacing=spacing, outputPixelType=sitk.sitkFloat32
        )
        out_channel[...] = sitk.GetArrayViewFromImage(resampled).T
