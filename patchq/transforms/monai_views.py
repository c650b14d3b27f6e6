"""The fast form of a `patch_transform` that has only MONAI's flips, quarter turns, and shifts or scales of intensity.

These steps only change the order in which a patch is read, and what is added to it. So they are all done in the one
copy that brings the patch into its batch.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from patchq.core.records import ImageMetadata, Patch
from patchq.core.voxels import Array, Box, Triple
from patchq.data.subjects.convert import metadata_of, subject_of
from patchq.transforms.methods import has_replaced_methods
from patchq.transforms.steps import steps_of

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


@dataclass(frozen=True, eq=False)
class View:
    """One image of a patch after some steps. No voxel is computed until it is read."""

    data: torch.Tensor
    affine: Array
    dtype: torch.dtype
    flips: frozenset[int] = frozenset()
    arithmetic: tuple[tuple[Callable[..., torch.Tensor], float], ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.data.shape)

    def read(self, start: Triple, out: Array) -> None:
        (_, width, height, depth), result = self.shape, torch.from_numpy(out)
        values = self.data[Box(start, out.shape[1:]).mirrored([*self.flips], (width, height, depth)).slices]
        values = values.flip([1 + axis for axis in self.flips]) if self.flips else values
        if not self.arithmetic or values.dtype != self.dtype:
            values = result.copy_(values)
        for operation, number in self.arithmetic:
            values = operation(values, number, out=result)

    def flipped(self, axis: int) -> View:
        affine = self.affine.copy()
        affine[:, 3] += affine[:, axis] * (self.shape[1 + axis] - 1)
        affine[:, axis] *= -1
        return replace(self, affine=affine, flips=self.flips ^ {axis})

    def turned(self, first: int, second: int) -> View:
        """Return the view after a quarter turn from the first axis toward the second."""
        flipped, order = self.flipped(second), [0, 1, 2, 3]
        order[first], order[second] = second, first
        data, flips = self.data.transpose(1 + first, 1 + second), frozenset(order[axis] for axis in flipped.flips)
        return replace(self, data=data, affine=flipped.affine[:, order], flips=flips)


def _flip(step: Any, view: View, _: float) -> View:
    for axis in range(3) if step.flipper.spatial_axis is None else np.ravel(step.flipper.spatial_axis).tolist():
        view = view.flipped(axis % 3)
    return view


def _turn(step: Any, view: View, draw: float) -> View:
    for _ in range(1 + int(draw * step.max_k)):
        view = view.turned(*(axis % 3 for axis in step.spatial_axes))
    return view


def _shift(step: Any, view: View, draw: float) -> View:
    low, high = step.shifter.offsets
    return replace(view, arithmetic=(*view.arithmetic, (torch.add, low + (high - low) * draw)))


def _scale(step: Any, view: View, draw: float) -> View:
    low, high = step.scaler.factors
    return replace(view, arithmetic=(*view.arithmetic, (torch.mul, 1 + (low + (high - low) * draw))))


_FORMS: dict[str, Callable[[Any, View, float], View]] = {
    "RandFlipd": _flip,
    "RandRotate90d": _turn,
    "RandShiftIntensityd": _shift,
    "RandScaleIntensityd": _scale,
}


def viewing_steps(transform: Any) -> list[Any]:
    """Return a transform's steps if all have a form here. Otherwise return none."""
    steps = [leaf for step in steps_of(transform) for leaf in _leaves(step)]
    if not all(map(_has_form, steps)):
        return []
    # Steps whose RNGs were given one seed are meant to draw alike.
    states = {id(step.R): pickle.dumps(step.R.get_state()) for step in steps}
    return steps if len(set(states.values())) == len(states) else []


def can_view(steps: list[Any], images: Mapping[str, ImageMetadata], size: Triple) -> bool:
    """Tell whether the steps have their fast form for patches of these images. MONAI may take one slice for 2D."""
    changed = {name for step in steps if _FORMS[type(step).__name__] in (_shift, _scale) for name in step.keys}
    return (
        bool(steps)
        and size[2] > 1
        and all(name in images for step in steps for name in step.keys)
        and all(image.dtype in (*_INTEGERS, torch.float32) for image in images.values())
        and not any(images[name].is_label for name in changed)
    )


def viewed(crop: Patch, steps: list[Any], draws: list[float]) -> Patch:
    """Apply the steps to a plain crop. Each has two `draws` from 0 to 1: whether it is applied, and how much."""
    subject, images = subject_of(crop.metadata, tensors := crop.tensors(), crop.start), crop.metadata.images
    views = {
        name: View(tensors[name], subject[name]["affine"], image.dtype if image.is_label else torch.float32)
        for name, image in images.items()
    }
    for step, chance, amount in zip(steps, draws[::2], draws[1::2], strict=True):
        for name in step.keys if chance < step.prob else ():
            views[name] = _FORMS[type(step).__name__](step, views[name], amount)
    for name, view in views.items():
        subject[name]["affine"] = view.affine
    metadata = metadata_of(subject, {name: (view.shape, view.dtype) for name, view in views.items()})
    reshaped = tuple(name for name, view in views.items() if view.shape != images[name].shape)
    return Patch(crop.subject, metadata, {**views}, reshaped=reshaped)


def _is_monais(step: Any) -> bool:
    is_eager = getattr(step, "lazy", False) is False
    return type(step).__module__.startswith("monai.") and is_eager and not has_replaced_methods(step)


def _leaves(step: Any) -> list[Any]:
    if _is_monais(step) and type(step).__name__ == "Compose":
        return [leaf for child in step.transforms for leaf in _leaves(child)]
    return [step]


def _has_form(step: Any) -> bool:
    if not _is_monais(step) or len(set(keys := getattr(step, "keys", ()))) < len(keys):
        return False
    form = _FORMS.get(type(step).__name__)
    if form is _shift:
        return not (any(step.factor_key) or getattr(step.shifter, "channel_wise", False))
    if form is _scale:
        return step.scaler.dtype is np.float32 and not getattr(step.scaler, "channel_wise", False)
    if form is _flip:
        return step.flipper.spatial_axis is None or _are_axes(step.flipper.spatial_axis)
    return form is _turn and _are_axes(step.spatial_axes) and len(step.spatial_axes) == 2 and step.max_k >= 1


def _are_axes(given: Any) -> bool:
    axes = np.ravel(given).tolist()
    return all(type(axis) is int and -3 <= axis < 3 for axis in axes) and len({axis % 3 for axis in axes}) == len(axes)
