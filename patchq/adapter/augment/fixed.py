"""The fast forms of deterministic transforms, which give TorchIO's very bits."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
import torch
import torchio as tio

from patchq.adapter.augment.draft import Draft
from patchq.adapter.augment.draw import images_for
from patchq.adapter.subjects import voxels
from patchq.transforms import exact
from patchq.transforms.deferred import Operation
from patchq.voxels import Box

_Normalise = Callable[[str, torch.Tensor, torch.Tensor | None], torch.Tensor | None]
"""From an image's name, voxels and mask to its new voxels. None leaves the image to TorchIO."""


def uncopied(step: tio.Transform, draft: Draft) -> None:
    """TorchIO's own code, without its copy of the subject."""
    draft.subject = step.apply_transform(draft.settle())
    step._add_transform_to_subject_history(draft.subject)


def standardise(step: tio.ZNormalization, draft: Draft) -> None:
    _normalise(step, draft, lambda _, data, mask: exact.standardised(data, mask))


def rescale(step: tio.RescaleIntensity, draft: Draft) -> None:
    if step.masking_method is not None or step.in_min_max is not None or tuple(step.percentiles) != (0, 100):
        return uncopied(step, draft)
    _normalise(step, draft, lambda _, data, __: exact.rescaled(data, step.out_min, step.out_max))


def equalise(step: tio.HistogramStandardization, draft: Draft) -> None:
    def equalised(name: str, data: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor | None:
        landmarks = step.landmarks_dict.get(name)
        fits = type(landmarks) is np.ndarray and landmarks.shape == (13,)
        return exact.equalised(data, mask, landmarks) if fits else None

    _normalise(step, draft, equalised)


def _normalise(step: tio.Transform, draft: Draft, normalise: _Normalise) -> None:
    method, images = step.masking_method, step.get_images_dict(draft.subject)
    subject = draft.settle([*images, method] if isinstance(method, str) else images)
    for name, image in images.items():
        data = voxels(image)
        mask = None if method is None else step.get_mask_from_masking_method(method, subject, data)
        fits = method is None or (type(mask) is torch.Tensor and mask.dtype == torch.bool and mask.shape == data.shape)
        if fits and (result := normalise(name, data, mask)) is not None:
            image["data"] = result
        else:
            step.apply_normalization(subject, name, step.ones(data) if method is None else mask)
    draft.record(step)


def one_hot(step: tio.OneHot, draft: Draft) -> None:
    if step.invert_transform or type(step.num_classes) is not int:
        return uncopied(step, draft)
    names = images_for(step, draft.subject)
    draft.settle(names)  # Any voxel may decide the number of channels, or be one that TorchIO refuses.
    for name in names:
        if (classes := exact.classes_in(voxels(draft.subject[name]), step.num_classes)) is None:
            step.one_hot(draft.subject[name])
        else:
            draft[name] = draft[name].then(Operation(step.name, functools.partial(_one_hot, classes)), channels=classes)
    draft.record(step)


def _one_hot(classes: int, data: torch.Tensor, _: Box) -> torch.Tensor:
    return exact.one_hot(data, classes)
