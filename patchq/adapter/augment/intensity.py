"""The usual intensity transforms, with TorchIO's draws and history but without its copies of the subject."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torchio as tio

from patchq.adapter.augment.draw import fixed_form
from patchq.adapter.subjects import voxels
from patchq.transforms import intensity

Images = dict[str, tio.Image]


def _noise(transform: tio.RandomNoise, images: Images) -> tio.Transform:
    draws = {name: transform.get_params(transform.mean_range, transform.std_range) for name in images}
    for name, image in images.items():
        image["data"] = intensity.noise(voxels(image), *draws[name])
    means, stds, seeds = ({name: draw[i] for name, draw in draws.items()} for i in range(3))
    return fixed_form(tio.Noise, transform, mean=means, std=stds, seed=seeds)


def _gamma(transform: tio.RandomGamma, images: Images) -> tio.Transform:
    gammas = {}
    for name, image in images.items():
        gammas[name] = [transform.get_params(transform.log_gamma_range) for _ in voxels(image)]
        image["data"] = intensity.gamma(voxels(image), gammas[name])
    return fixed_form(tio.Gamma, transform, gamma=gammas)


def _blur(transform: tio.RandomBlur, images: Images) -> tio.Transform:
    stds = {name: transform.get_params(transform.std_ranges) for name in images}
    for name, image in images.items():
        image["data"] = intensity.blur(voxels(image), np.asarray(stds[name], float) / image.spacing)
    return fixed_form(tio.Blur, transform, std=stds)


def _bias_field(transform: tio.RandomBiasField, images: Images) -> tio.Transform:
    order = transform.order
    drawn = {name: transform.get_params(order, transform.coefficients_range) for name in images}
    for name, image in images.items():
        image["data"] = intensity.bias_field(voxels(image), order, drawn[name])
    return fixed_form(tio.BiasField, transform, coefficients=drawn, order=dict.fromkeys(images, order))


FAST_FORMS: dict[type, Callable[[tio.Transform, Images], tio.Transform]] = {
    tio.RandomNoise: _noise,
    tio.RandomGamma: _gamma,
    tio.RandomBlur: _blur,
    tio.RandomBiasField: _bias_field,
}
"""Each replaces the images' voxels, and returns the fixed transform that would have done the same."""
