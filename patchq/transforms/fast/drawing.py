"""TorchIO's random choices, made by its own methods and in its own order, without running a transform."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import torchio as tio

from patchq.data.subjects.access import images_of
from patchq.transforms.methods import has_replaced_methods
from patchq.transforms.steps import is_container

_SPATIAL = (
    *(tio.RandomFlip, tio.RandomAffine, tio.RandomElasticDeformation),
    *(tio.Flip, tio.Affine, tio.ElasticDeformation),
)
_INTERPOLATIONS = ("image_interpolation", "label_interpolation")


def can_be_fused(step: Any) -> bool:
    """Tell whether a step can be part of a patch's one resampling. Its `get_params` is called there as in TorchIO."""
    return type(step) in _SPATIAL and not has_replaced_methods(step, harmless=("get_params",))


def happens(transform: tio.Transform) -> bool:
    """Decide whether a transform is applied, with the random draw that each TorchIO call begins with."""
    return bool(torch.rand(1).item() <= transform.probability)


def leaves(transform: Any) -> Iterator[Any]:
    """Yield the transforms that this draw selects, through any `Compose` and `OneOf`.

    Run each one before asking for the next.
    """
    if not is_container(transform):
        yield transform
    elif happens(transform):
        if type(transform) is tio.Compose:
            children = transform.transforms
        else:
            weights = torch.Tensor(list(transform.transforms_dict.values()))
            children = [list(transform.transforms_dict)[torch.multinomial(weights, 1)]]
        for child in children:
            yield from leaves(child)


def images_for(transform: tio.Transform, subject: tio.Subject) -> dict[str, tio.Image]:
    """Return the images that `transform` acts on, by name."""
    chosen = set(map(id, transform.get_images(subject)))
    return {name: image for name, image in images_of(subject).items() if id(image) in chosen}


def fixed_form(kind: Any, random: tio.Transform, *inherited: str, **drawn: Any) -> tio.Transform:
    """Return the deterministic transform that TorchIO would build from a random transform's draw."""
    names = ("include", "exclude", "copy", *inherited)
    fixed = kind(**drawn, **{name: getattr(random, name) for name in names if hasattr(random, name)})
    happens(fixed)
    return fixed


def spatial_step(transform: tio.Transform, image: tio.Image) -> tio.Transform | None:
    """Draw a spatial step: a `Flip`, `Affine` or `ElasticDeformation`. Return None if no axis is flipped."""
    if type(transform) is tio.RandomFlip:
        flipped = transform.get_params(transform.flip_probability)
        axes = [axis for axis in sorted(set(flip_axes(transform, image))) if flipped[axis]]
        return fixed_form(tio.Flip, transform, axes=axes) if axes else None
    if type(transform) is tio.RandomAffine:
        ranges = (transform.scales, transform.degrees, transform.translation, transform.isotropic)
        scales, degrees, translation = (tuple(drawn.tolist()) for drawn in transform.get_params(*ranges))
        inherited = ("center", "default_pad_value", "default_pad_label", "check_shape", *_INTERPOLATIONS)
        return fixed_form(tio.Affine, transform, *inherited, scales=scales, degrees=degrees, translation=translation)
    if type(transform) is tio.RandomElasticDeformation:
        grid = (transform.num_control_points, transform.max_displacement, transform.num_locked_borders)
        points = transform.get_params(*grid)
        return fixed_form(
            tio.ElasticDeformation, transform, "max_displacement", *_INTERPOLATIONS, control_points=points
        )
    return transform


def stands_still(step: tio.Transform) -> bool:
    return type(step) is tio.ElasticDeformation and not any(step.max_displacement)


def flip_axes(transform: tio.Transform, image: tio.Image) -> list[int]:
    return [3 + image.axis_name_to_index(axis) if isinstance(axis, str) else axis for axis in transform.axes]
