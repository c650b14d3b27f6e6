"""Noise, gamma, blur and a bias field. Each takes (C, W, H, D) voxels, leaves them alone, and returns new ones."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from scipy import ndimage

from patchq.voxels import Array, empty

_PART = 1 << 16


def noise(data: torch.Tensor, mean: float, std: float, seed: int) -> torch.Tensor:
    # torch's generator, so that the seed in a history gives this very noise again.
    generator = torch.Generator().manual_seed(seed)
    drawn = empty(data.shape, torch.get_default_dtype()).normal_(mean, std, generator=generator)
    return data + drawn if data.dtype == torch.float64 else drawn.add_(data)


def gamma(data: torch.Tensor, exponents: Sequence[float]) -> torch.Tensor:
    """Raise each channel to its power, keeping the signs."""
    result = empty(data.shape, torch.float32)
    for exponent, channel, out_channel in zip(exponents, data.float(), result, strict=True):
        # Twice as fast as pow, in parts that stay in the processor's cache.
        for part, out in zip(channel.reshape(-1).split(_PART), out_channel.view(-1).split(_PART), strict=True):
            torch.abs(part, out=out).log_().mul_(exponent).exp_().copysign_(part)
    return result


def blur(data: torch.Tensor, sigmas: Array) -> torch.Tensor:
    """A Gaussian filter, with each axis's deviation in voxels."""
    if data.dtype != torch.float32 or max(data.shape) > 256 or not data.sum().isfinite():
        return torch.from_numpy(ndimage.gaussian_filter(data.numpy(), (0, *sigmas)))
    # SciPy's filter along each axis, as a matrix. That would spread a NaN, and is slow on long axes.
    x, y, z = (
        torch.from_numpy(ndimage.gaussian_filter(np.eye(n), (sigma, 0))).float()
        for n, sigma in zip(data.shape[1:], sigmas, strict=True)
    )
    return (x @ (y @ (data @ z.T)).flatten(2)).view(data.shape)


def bias_field(data: torch.Tensor, order: int, coefficients: Sequence[float]) -> torch.Tensor:
    """Multiply by the exponential of a polynomial in coordinates that run from -1 to 1."""
    terms = [powers for powers in itertools.product(range(order + 1), repeat=3) if sum(powers) <= order]
    polynomial = np.zeros((order + 1,) * 3)
    polynomial[tuple(np.transpose(terms))] = coefficients
    x, y, z = (np.vander(np.linspace(-1, 1, n) * (n > 1), order + 1, increasing=True) for n in data.shape[1:])
    rows = torch.from_numpy(np.einsum("abc,ia,jb->ijc", polynomial, x, y, optimize=True)).float()
    return data * (rows @ torch.from_numpy(z.T).float()).exp_()
