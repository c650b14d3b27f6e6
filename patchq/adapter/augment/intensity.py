"""The usual intensity transforms, with TorchIO's draws and history but without its copies of the subject."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import numpy as np
import torch
import torchio as tio
from scipy import ndimage

from patchq.adapter.augment.draw import fixed_form
from patchq.adapter.subjects import voxels

Images = dict[str, tio.Image]

_PART = 1 << 16


def _noise(transform: tio.RandomNoise, images: Images) -> tio.Transform:
    draws = {name: transform.get_params(transform.mean_range, transform.std_range) for name in images}
    for name, (mean, std, seed) in draws.items():
        # torch's generator, so that the seed in the history gives this very noise again.
        data, generator = voxels(images[name]), torch.Generator().manual_seed(seed)
        noise = torch.empty(data.shape).normal_(mean, std, generator=generator)
        images[name]["data"] = data + noise if data.dtype == torch.float64 else noise.add_(data)
    means, stds, seeds = ({name: draw[i] for name, draw in draws.items()} for i in range(3))
    return fixed_form(tio.Noise, transform, mean=means, std=stds, seed=seeds)


def _gamma(transform: tio.RandomGamma, images: Images) -> tio.Transform:
    gammas = {}
    for name, image in images.items():
        data = voxels(image).float()
        gammas[name] = [transform.get_params(transform.log_gamma_range) for _ in data]
        image["data"] = torch.empty(data.shape, dtype=torch.float32)
        for gamma, channel, result in zip(gammas[name], data, image["data"], strict=True):
            # Twice as fast as pow, in parts that stay in the processor's cache.
            for part, out in zip(channel.reshape(-1).split(_PART), result.view(-1).split(_PART), strict=True):
                torch.abs(part, out=out).log_().mul_(gamma).exp_().copysign_(part)
    return fixed_form(tio.Gamma, transform, gamma=gammas)


def _blur(transform: tio.RandomBlur, images: Images) -> tio.Transform:
    stds = {name: transform.get_params(transform.std_ranges) for name in images}
    for name, image in images.items():
        data, sigmas = voxels(image), np.asarray(stds[name], float) / image.spacing
        if data.dtype == torch.float32 and max(data.shape) <= 256 and data.sum().isfinite():
            # SciPy's filter along each axis, as a matrix. That would spread a NaN, and is slow on long axes.
            x, y, z = (
                torch.from_numpy(ndimage.gaussian_filter(np.eye(n), (sigma, 0))).float()
                for n, sigma in zip(data.shape[1:], sigmas, strict=True)
            )
            image["data"] = (x @ (y @ (data @ z.T)).flatten(2)).view(data.shape)
        else:
            image["data"] = torch.from_numpy(ndimage.gaussian_filter(data.numpy(), (0, *sigmas)))
    return fixed_form(tio.Blur, transform, std=stds)


def _bias_field(transform: tio.RandomBiasField, images: Images) -> tio.Transform:
    order = transform.order
    drawn = {name: transform.get_params(order, transform.coefficients_range) for name in images}
    terms = [powers for powers in itertools.product(range(order + 1), repeat=3) if sum(powers) <= order]
    for name, image in images.items():
        data, polynomial = voxels(image), np.zeros((order + 1,) * 3)
        polynomial[tuple(np.transpose(terms))] = drawn[name]
        x, y, z = (np.vander(np.linspace(-1, 1, n) * (n > 1), order + 1, increasing=True) for n in data.shape[1:])
        rows = torch.from_numpy(np.einsum("abc,ia,jb->ijc", polynomial, x, y, optimize=True)).float()
        image["data"] = data * (rows @ torch.from_numpy(z.T).float()).exp_()
    return fixed_form(tio.BiasField, transform, coefficients=drawn, order=dict.fromkeys(images, order))


LEAN: dict[type, Callable[[tio.Transform, Images], tio.Transform]] = {
    tio.RandomNoise: _noise,
    tio.RandomGamma: _gamma,
    tio.RandomBlur: _blur,
    tio.RandomBiasField: _bias_field,
}
"""Each replaces the images' voxels, and returns the fixed transform that would have done the same."""
