"""The intensity steps of nnU-Net's augmentation. Each changes one contiguous float32 channel in place."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch

from patchq.core.voxels import ORIGIN, Array, Box
from patchq.nnunet import kernels
from patchq.nnunet.draws import ChannelDraw
from patchq.transforms.kernels.intensity import Noise

_TINY = 1e-7

Taps = tuple[Array, Array]
"""For each voxel along an axis, a row of the indices that it is made from, and a row of their weights."""


def change_intensities(channel: Array, drawn: ChannelDraw, flips: Sequence[int]) -> None:
    """Apply one channel's steps. nnU-Net mirrors last, and this channel has been mirrored along `flips` already."""
    values = torch.from_numpy(channel)
    if drawn.noise is not None:
        add_noise(channel, *drawn.noise)
    if drawn.blur is not None:
        blur(channel, drawn.blur)
    if drawn.brightness is not None:
        values.mul_(drawn.brightness)
    if drawn.contrast is not None:
        mean, (low, high) = float(values.mean()), torch.aminmax(values)
        values.sub_(mean).mul_(drawn.contrast).add_(mean).clamp_(float(low), float(high))
    if drawn.low_resolution is not None:
        coarsen(channel, drawn.low_resolution, flips)
    for exponent, is_inverted in ((drawn.inverted_gamma, True), (drawn.gamma, False)):
        if exponent is not None:
            gamma(channel, exponent, is_inverted, keeps_statistics=True)


def add_noise(channel: Array, deviation: float, seed: int) -> None:
    values = torch.from_numpy(channel)
    values.copy_(Noise(channel.shape, 0, deviation, seed).add(values, Box(ORIGIN, channel.shape)))


def blur(channel: Array, sigmas: Sequence[float]) -> None:
    _filter(channel, list(map(_gaussian, channel.shape, sigmas)), ())


def coarsen(channel: Array, scales: Sequence[float], flips: Sequence[int] = ()) -> None:
    _filter(channel, list(map(_coarsening, channel.shape, scales)), flips)


def gamma(channel: Array, exponent: float, is_inverted: bool, keeps_statistics: bool) -> None:
    """Raise the values, scaled to between 0 and 1, to a power. Then restore their range or their statistics."""
    values = torch.from_numpy(flat := channel.reshape(-1))
    (mean, squares), (low, high) = kernels.moments(flat), map(float, torch.aminmax(values))
    span = (low - high) if is_inverted else (high - low)
    zero, scale = high if is_inverted else low, 1 / math.copysign(max(abs(span), _TINY), span)
    kernels.raise_scaled(flat, np.float32(zero), np.float32(scale), np.float32(exponent))
    factor, offset = span, zero
    if keeps_statistics:
        (new_mean, new_squares), count = kernels.moments(flat), max(1, len(flat) - 1)
        factor = span * math.sqrt(squares / count) / max(abs(span) * math.sqrt(new_squares / count), _TINY)
        offset = mean - factor * new_mean
    torch.add(torch.tensor(offset, device="cpu"), values, alpha=factor, out=values)


@functools.lru_cache(maxsize=1024)
def nearest_indices(length: int, new_length: int) -> Array:
    """Return the voxels that torch's "nearest-exact" resampling picks."""
    line = torch.arange(length, dtype=torch.float32, device="cpu")[None, None]
    return torch.nn.functional.interpolate(line, new_length, mode="nearest-exact")[0, 0].long().numpy()


def linear_taps(length: int, new_length: int) -> tuple[Array, Array, Array]:
    """Return each new voxel's lower and higher neighbour, and its share of the way between them."""
    places = ((np.arange(new_length) + 0.5) * (length / new_length) - 0.5).clip(0, length - 1)
    return (low := places.astype(np.int64)), np.minimum(low + 1, length - 1), places - low


def _gaussian(length: int, sigma: float) -> Taps:
    offsets = np.arange(-(radius := int(3 * sigma + 0.25) * (length > 1)), radius + 1)
    bell = np.exp(-0.5 * (offsets / sigma) ** 2)
    reflected = np.pad(np.arange(length), radius, "reflect")
    return reflected[np.arange(length)[:, None] + radius + offsets], np.tile(bell / bell.sum(), (length, 1))


def _coarsening(length: int, scale: float) -> Taps:
    """Return the taps that pick a coarser grid's nearest voxels, and interpolate linearly back from them."""
    coarse = max(1, round(length * float(np.float32(scale))))
    low, high, way = linear_taps(coarse, length)
    return nearest_indices(length, coarse)[np.column_stack([low, high])], np.column_stack([1 - way, way])


def _filter(channel: Array, taps: list[Taps], flips: Sequence[int]) -> None:
    for axis in flips:
        taps[axis] = channel.shape[axis] - 1 - taps[axis][0][::-1], taps[axis][1][::-1]
    indices = tuple(np.ascontiguousarray(one, np.uint32) for one, _ in taps)
    kernels.filter_axes(channel.copy(), indices, tuple(np.ascontiguousarray(w, np.float32) for _, w in taps), channel)
