"""The fast forms of deterministic transforms. Their results are bit-identical to TorchIO's."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
import torch
import torchio as tio

from patchq.core.voxels import Box
from patchq.data.subjects.access import HISTORY, assemble, voxels, with_voxels
from patchq.transforms.fast.drawing import images_for
from patchq.transforms.fast.lazy_subject import LazySubject
from patchq.transforms.kernels import exact
from patchq.transforms.kernels.deferred import Operation

_Normalise = Callable[[str, torch.Tensor, torch.Tensor | None], torch.Tensor | None]
"""A function from an image's name, voxels and mask to its new voxels. It returns None to let TorchIO do the work."""


def uncopied(step: tio.Transform, lazy: LazySubject) -> None:
    """Run TorchIO's own code for a step, without the copy of the subject that TorchIO makes first."""
    lazy.subject = step.apply_transform(lazy.compute())
    step._add_transform_to_subject_history(lazy.subject)


def standardise(step: tio.ZNormalization, lazy: LazySubject) -> None:
    _normalise(step, lazy, lambda _, data, mask: exact.standardised(data, mask))


def rescale(step: tio.RescaleIntensity, lazy: LazySubject) -> None:
    if step.masking_method is not None or step.in_min_max is not None or tuple(step.percentiles) != (0, 100):
        return uncopied(step, lazy)
    _normalise(step, lazy, lambda _, data, __: exact.rescaled(data, step.out_min, step.out_max))


def equalise(step: tio.HistogramStandardization, lazy: LazySubject) -> None:
    def equalised(name: str, data: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor | None:
        landmarks = step.landmarks_dict.get(name)
        fits = type(landmarks) is np.ndarray and landmarks.shape == (13,)
        return exact.equalised(data, mask, landmarks) if fits else None

    _normalise(step, lazy, equalised)


def _normalise(step: tio.Transform, lazy: LazySubject, normalise: _Normalise) -> None:
    method, images = step.masking_method, step.get_images_dict(lazy.subject)
    subject = lazy.compute([*images, method] if isinstance(method, str) else images)
    for name, image in images.items():
        data = voxels(image)
        mask = None if method is None else step.get_mask_from_masking_method(method, subject, data)
        fits = method is None or (type(mask) is torch.Tensor and mask.dtype == torch.bool and mask.shape == data.shape)
        if fits and (result := normalise(name, data, mask)) is not None:
            image["data"] = result
        else:
            step.apply_normalization(subject, name, step.ones(data) if method is None else mask)
    lazy.record(step)


def relabel(step: tio.RemapLabels | tio.SequentialLabels, lazy: LazySubject) -> None:
    """Let TorchIO run the step on labels that hold each of their values once, and look up each voxel in its result."""
    images = step.get_images_dict(subject := lazy.compute())
    if step.masking_method is not None or not images:
        return uncopied(step, lazy)
    runs = {name: exact.Runs.of(voxels(image)) for name, image in images.items()}
    labels = assemble(tio.Subject, images, {HISTORY: []})
    step._add_transform_to_subject_history(
        made := step.apply_transform(with_voxels(labels, {name: own.values for name, own in runs.items()}))
    )
    for name, image in images.items():
        image["data"] = runs[name].with_values(voxels(made[name]))
    subject.applied_transforms += made.applied_transforms


def one_hot(step: tio.OneHot, lazy: LazySubject) -> None:
    if step.invert_transform or type(step.num_classes) is not int:
        return uncopied(step, lazy)
    names = images_for(step, lazy.subject)
    lazy.compute(names)  # Any voxel may decide the number of channels, or be one that TorchIO refuses.
    for name in names:
        if (classes := exact.one_hot_channels(voxels(lazy.subject[name]), step.num_classes)) is None:
            step.one_hot(lazy.subject[name])
        else:
            lazy[name] = lazy[name].then(Operation(step.name, functools.partial(_one_hot, classes)), channels=classes)
    lazy.record(step)


def _one_hot(classes: int, data: torch.Tensor, _: Box) -> torch.Tensor:
    return exact.one_hot(data, classes)
