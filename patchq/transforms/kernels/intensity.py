"""Noise, gamma, a bias field, and filters along the axes and in k-space. None changes its (C, W, H, D) input."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from types import ModuleType

import numpy as np
import torch
from scipy import ndimage

from patchq.core.voxels import Array, Box, empty

_PART = 1 << 18
_BAND = 32  # New voxels that are made by one product of matrices.


class Noise:
    """The noise for one image. It is drawn whole, as torch draws it, so that the seed in a history reproduces it."""

    def __init__(self, shape: tuple[int, ...], mean: float, std: float, seed: int) -> None:
        self._shape, self._mean, self._std, self._seed = shape, mean, std, seed
        self._kept: torch.Tensor | None = None
        self.dtype = torch.get_default_dtype()

    def add(self, data: torch.Tensor, box: Box) -> torch.Tensor:
        if data.shape == self._shape:
            drawn = self._draw()
        else:
            self._kept = self._draw() if self._kept is None else self._kept
            drawn = self._kept[box.slices].clone(memory_format=torch.contiguous_format)
        return data + drawn if data.dtype == torch.float64 else drawn.add_(data)

    def _draw(self) -> torch.Tensor:
        out = empty(self._shape, self.dtype)
        if self.dtype != torch.float32 or out.numel() < _loops().GROUP or not _draws_as_torch_does():
            return out.normal_(self._mean, self._std, generator=torch.Generator().manual_seed(self._seed))
        _loops().fill_normal(self._seed, np.float32(self._mean), np.float32(self._std), out.numpy().reshape(-1))
        return out


@functools.cache
def _draws_as_torch_does() -> bool:
    """Tell whether the compiled noise equals torch's, which may differ between releases and processors."""
    _loops().fill_normal(1, np.float32(0), np.float32(1), ours := np.empty(1001, np.float32))
    theirs = torch.from_numpy(np.empty_like(ours)).normal_(generator=torch.Generator().manual_seed(1))
    return np.allclose(ours, theirs.numpy(), rtol=0, atol=1e-5)


def _loops() -> ModuleType:
    """Import the compiled loops on first use, because Numba takes a second to import."""
    from patchq.transforms.kernels import pointwise

    return pointwise


def gamma(data: torch.Tensor, exponents: Sequence[float]) -> torch.Tensor:
    """Raise each channel to its power, keeping the signs."""
    result = empty(data.shape, torch.float32)
    for exponent, channel, out in zip(exponents, data.float().numpy(), result.numpy(), strict=True):
        _loops().raise_to(channel.ravel(), np.float32(exponent), out.reshape(-1))
    return result


def blur(data: torch.Tensor, sigmas: Array) -> torch.Tensor:
    """Apply a Gaussian filter. `sigmas` has each axis's standard deviation in voxels."""
    has_small_matrices = max(data.shape) ** 2 <= max(256**2, data.numel() // 4)
    if data.dtype != torch.float32 or not has_small_matrices or not data.sum().isfinite():
        return torch.from_numpy(ndimage.gaussian_filter(data.numpy(), (0, *sigmas)))
    pairs = zip(data.shape[1:], sigmas, strict=True)
    return _filtered(data, [ndimage.gaussian_filter(np.eye(n), (sigma, 0)) for n, sigma in pairs])


def spline_coefficients(data: torch.Tensor) -> torch.Tensor:
    """Return the coefficients of the cubic B-spline that goes through finite voxels, and is mirrored at their edges."""
    return _filtered(data.float(), [ndimage.spline_filter1d(np.eye(n), axis=0, mode="mirror") for n in data.shape[1:]])


def _filtered(data: torch.Tensor, matrices: Sequence[Array]) -> torch.Tensor:
    """Apply a filter along each axis, as a matrix. That would spread a NaN."""
    # Products with the tiniest weights would be subnormal, which some processors take very long for.
    x, y, z = (torch.from_numpy(np.where(abs(matrix) < 1e-12, 0, matrix)).float() for matrix in matrices)
    channels = [along(along(along(channel, 2, z), 1, y), 0, x) for channel in data]
    return torch.stack(channels) if channels[1:] else channels[0][None]


def along(data: torch.Tensor, axis: int, matrix: torch.Tensor) -> torch.Tensor:
    """Multiply by a matrix along an axis. Its weights fade within a few voxels, so only a band of it is used."""
    out = torch.from_numpy(np.empty([len(matrix) if a == axis else n for a, n in enumerate(data.shape)], np.float32))
    for first in range(0, len(matrix), _BAND):
        used = (rows := matrix[first : first + _BAND]).any(0).nonzero()
        start, count = int(used[0]), int(used[-1] - used[0]) + 1
        part, rows, result = (
            data.narrow(axis, start, count),
            rows.narrow(1, start, count),
            out.narrow(axis, first, len(rows)),
        )
        if axis == 0:
            torch.mm(rows, part.flatten(1), out=result.flatten(1))
        else:
            result.copy_(rows @ part if axis == 1 else part @ rows.T)
    return out


def bias_field(
    data: torch.Tensor, box: Box, shape: Sequence[int], order: int, coefficients: Sequence[float]
) -> torch.Tensor:
    """Multiply a box by the exponential of a polynomial in coordinates that run from -1 to 1 over `shape`."""
    exponents = [powers for powers in itertools.product(range(order + 1), repeat=3) if sum(powers) <= order]
    polynomial = np.zeros((order + 1,) * 3)
    polynomial[tuple(np.transpose(exponents))] = coefficients
    x, y, z = (
        np.vander(np.linspace(-1, 1, n)[span] * (n > 1), order + 1, increasing=True)
        for n, span in zip(shape, box.slices[1:], strict=True)
    )
    rows = torch.from_numpy(np.einsum("abc,ia,jb->ijc", polynomial, x, y, optimize=True)).float()
    return data * (rows @ torch.from_numpy(z.T).float()).exp_()


def with_wave(data: torch.Tensor, box: Box, heights: torch.Tensor, turns: Array) -> torch.Tensor:
    """Add a cosine wave to a box. It has a height for each channel, and `turns` for each voxel along each axis."""
    x, y, z = (
        np.exp(2j * np.pi * own * np.arange(at.start, at.stop)) for own, at in zip(turns, box.slices[1:], strict=True)
    )
    rows, columns = (torch.view_as_real(torch.from_numpy(one)).float() for one in (np.outer(x, y), z.conj()))
    return torch.addcmul(data.float(), heights.view(-1, 1, 1, 1), rows @ columns.T)


def mixed_in_k_space(parts: Sequence[tuple[torch.Tensor, torch.Tensor]], axis: int) -> torch.Tensor:
    """Return the real image whose centred spectrum is a weighted sum of the images' spectra.

    The weights vary only along `axis`, so the other axes need no Fourier transform.
    """
    first = parts[0][0]
    length, result = first.shape[1 + axis], empty(first.shape, torch.float32)
    halves = []
    for _, centred in parts:
        weights = torch.fft.ifftshift(centred)
        # Taking the real part gives a frequency and its negative the mean of their weights.
        halves.append(((weights + weights.flip(0).roll(1)) / 2)[: length // 2 + 1].view(-1, *[1] * (2 - axis)))
    across = 2 if axis == 0 else 1  # A few planes at a time stay in the processor's cache.
    planes = max(1, _PART * first.shape[across] // first.numel())
    pieces = [torch.split(data, planes, across) for data in (result, *(data for data, _ in parts))]
    for out, *slabs in zip(*pieces, strict=True):
        spectra = (torch.fft.rfft(slab.float(), dim=1 + axis) * half for slab, half in zip(slabs, halves, strict=True))
        out.copy_(torch.fft.irfft(sum(spectra), length, 1 + axis))
    return result
