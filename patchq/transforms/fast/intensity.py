"""The fast forms of the random intensity transforms."""

from __future__ import annotations

import functools
import math

import numpy as np
import torch
import torchio as tio

from patchq.core.voxels import Box
from patchq.data.subjects.access import voxels
from patchq.transforms.fast.drawing import fixed_form
from patchq.transforms.fast.lazy_subject import LazySubject
from patchq.transforms.kernels import intensity
from patchq.transforms.kernels.deferred import Operation

_LARGEST_EXPONENT = 80  # Beyond this, float32 may overflow, and TorchIO raises an error.


def noise(step: tio.RandomNoise, lazy: LazySubject) -> None:
    draws = {name: step.get_params(step.mean_range, step.std_range) for name in step.get_images_dict(lazy.subject)}
    for name, draw in draws.items():
        image = lazy[name]
        drawn = intensity.Noise(image.shape, *draw)
        lazy[name] = image.then(Operation(step.name, drawn.add), torch.promote_types(image.dtype, drawn.dtype))
    if draws:
        means, stds, seeds = ({name: draw[i] for name, draw in draws.items()} for i in range(3))
        lazy.record(fixed_form(tio.Noise, step, mean=means, std=stds, seed=seeds))


def gamma(step: tio.RandomGamma, lazy: LazySubject) -> None:
    gammas = {}
    for name in step.get_images_dict(lazy.subject):
        gammas[name] = [step.get_params(step.log_gamma_range) for _ in range(lazy[name].shape[0])]
        lazy[name] = lazy[name].then(Operation(step.name, functools.partial(_raised, gammas[name])), torch.float32)
    if gammas:
        lazy.record(fixed_form(tio.Gamma, step, gamma=gammas))


def _raised(exponents: list[float], data: torch.Tensor, _: Box) -> torch.Tensor:
    return intensity.gamma(data, exponents)


def blur(step: tio.RandomBlur, lazy: LazySubject) -> None:
    images = step.get_images_dict(lazy.subject)
    stds = {name: step.get_params(step.std_ranges) for name in images}
    lazy.compute(images)
    for name, image in images.items():
        image["data"] = intensity.blur(voxels(image), np.asarray(stds[name], float) / image.spacing)
    if stds:
        lazy.record(fixed_form(tio.Blur, step, std=stds))


def is_too_steep(step: tio.RandomBiasField) -> bool:
    return bool(math.comb(step.order + 3, 3) * max(map(abs, step.coefficients_range)) >= _LARGEST_EXPONENT)


def bias_field(step: tio.RandomBiasField, lazy: LazySubject) -> None:
    drawn = {name: step.get_params(step.order, step.coefficients_range) for name in step.get_images_dict(lazy.subject)}
    for name, coefficients in drawn.items():
        image = lazy[name]
        run = functools.partial(
            intensity.bias_field, shape=image.shape[1:], order=step.order, coefficients=coefficients
        )
        lazy[name] = image.then(Operation(step.name, run), torch.promote_types(image.dtype, torch.float32))
    if drawn:
        lazy.record(fixed_form(tio.BiasField, step, coefficients=drawn, order=dict.fromkeys(drawn, step.order)))
