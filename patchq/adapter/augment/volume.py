"""Run the steps of a dataset's transform on a volume: through fast forms where there are any, or else in TorchIO.

A fast form makes TorchIO's draws, and gives its dtypes, affines, errors and history. A deterministic one gives its
very bits. A random one agrees with it to rounding, so each resampling is its own.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torchio as tio

from patchq.adapter import subjects
from patchq.adapter.augment.draw import happens, leaves, spatial_step
from patchq.adapter.augment.intensity import FAST_FORMS
from patchq.adapter.methods import has_replaced_methods
from patchq.adapter.steps import children_of, name_of
from patchq.adapter.subjects import history_entry, images_of, voxels
from patchq.transforms import exact
from patchq.voxels import flipped

_WRITTEN_FOR = "1.2."
_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float32, torch.float64)
_LARGEST_EXPONENT = 80  # Past this, float32 may overflow, which TorchIO raises for.

Form = Callable[[Any, tio.Subject], tio.Subject]
"""Does what calling the step would, after its first draw. It may change the subject."""


class VolumeRun:
    """One subject on its way through a transform's steps. It must be nobody else's to begin with."""

    def __init__(self, subject: tio.Subject) -> None:
        self.subject = subject
        self._is_private = True
        """False after code that may keep what it returns. TorchIO does not know, and copies at every step."""

    def apply(self, step: Any) -> None:
        if not any(type(part) in _FORMS for part in _parts_of(step)) or not _is_written_for():
            return self._call(step)
        if step.copy:
            self._make_private()
        with np.errstate(all="raise", under="ignore"):  # As in any call of a TorchIO transform.
            for leaf in leaves(step):
                if (form := _form_for(leaf, self.subject)) is None:
                    self._call(leaf)
                elif happens(leaf):
                    self._make_private()
                    self.subject = form(leaf, self.subject)

    def _call(self, step: Any) -> None:
        self.subject = subjects.require_subject(step(self.subject), f"The transform {name_of(step)}")
        self._is_private = False

    def _make_private(self) -> None:
        if not self._is_private:
            self.subject, self._is_private = subjects.deep_copy(self.subject, torch.clone), True


def _is_written_for() -> bool:
    return subjects.torchio_version().startswith(_WRITTEN_FOR)


def _parts_of(step: Any) -> list[Any]:
    if type(step) not in (tio.Compose, tio.OneOf):
        return [step]
    return [part for child in children_of(step) for part in _parts_of(child)]


def _form_for(step: Any, subject: tio.Subject) -> Form | None:
    """None for a subclass, an option or a kind of image that the forms were not written for."""
    if type(step) not in _FORMS or step.keep is not None or not step.parse_input or has_replaced_methods(step):
        return None
    images = images_of(subject).values()
    if len(set(map(id, images))) < len(images):  # TorchIO transforms such an image once for each of its names.
        return None
    for image in images:
        if type(image) not in (tio.ScalarImage, tio.LabelMap) or not subjects.is_loaded(image):
            return None
        data = voxels(image)
        if type(data) is not torch.Tensor or data.dtype not in _DTYPES or data.requires_grad or not data.is_cpu:
            return None
    return _FORMS[type(step)]


def _uncopied(step: tio.Transform, subject: tio.Subject) -> tio.Subject:
    """TorchIO's own code, without its copy of the subject."""
    subject = step.apply_transform(subject)
    step._add_transform_to_subject_history(subject)
    return subject


def _flip(step: tio.Transform, subject: tio.Subject) -> tio.Subject:
    if not all(isinstance(axis, int) for axis in step.axes):
        if not all(isinstance(axis, str) for axis in step.axes):
            return _uncopied(step, subject)
        subject.check_consistent_orientation()
    if (flip := spatial_step(step, subject.get_first_image())) is not None:
        for image in flip.get_images(subject):
            image["data"] = flipped(voxels(image), flip.axes)
        subject.applied_transforms.append(history_entry(flip))
    return subject


def _warp(step: tio.Transform, subject: tio.Subject) -> tio.Subject:
    # Imported here, because Numba takes a second to import.
    from patchq.adapter.augment.warp import can_warp_whole, warp_whole

    if type(step) is tio.RandomElasticDeformation or step.check_shape:
        subject.check_consistent_spatial_shape()
    drawn: Any = spatial_step(step, subject.get_first_image())
    if not can_warp_whole(drawn, images := drawn.get_images(subject)):
        return _uncopied(drawn, subject)
    warp_whole(drawn, images)
    subject.applied_transforms.append(history_entry(drawn))
    return subject


def _intensity(step: tio.Transform, subject: tio.Subject) -> tio.Subject:
    if images := step.get_images_dict(subject):
        subject.applied_transforms.append(history_entry(FAST_FORMS[type(step)](step, images)))
    return subject


def _bias_field(step: tio.RandomBiasField, subject: tio.Subject) -> tio.Subject:
    steepest = math.comb(step.order + 3, 3) * max(map(abs, step.coefficients_range))
    return (_intensity if steepest < _LARGEST_EXPONENT else _uncopied)(step, subject)


def _standardise(step: tio.ZNormalization, subject: tio.Subject) -> tio.Subject:
    for name, image in step.get_images_dict(subject).items():
        method, data = step.masking_method, voxels(image)
        mask = None if method is None else step.get_mask_from_masking_method(method, subject, data)
        fits = method is None or (type(mask) is torch.Tensor and mask.dtype == torch.bool and mask.shape == data.shape)
        if fits and (result := exact.standardised(data, mask)) is not None:
            image["data"] = result
        else:
            step.apply_normalization(subject, name, step.ones(data) if method is None else mask)
    subject.applied_transforms.append(history_entry(step))
    return subject


def _rescale(step: tio.RescaleIntensity, subject: tio.Subject) -> tio.Subject:
    if step.masking_method is not None or step.in_min_max is not None or tuple(step.percentiles) != (0, 100):
        return _uncopied(step, subject)
    for name, image in step.get_images_dict(subject).items():
        if (result := exact.rescaled(voxels(image), step.out_min, step.out_max)) is not None:
            image["data"] = result
        else:
            step.apply_normalization(subject, name, step.ones(voxels(image)))
    subject.applied_transforms.append(history_entry(step))
    return subject


def _one_hot(step: tio.OneHot, subject: tio.Subject) -> tio.Subject:
    if step.invert_transform or type(step.num_classes) is not int:
        return _uncopied(step, subject)
    for image in step.get_images(subject):
        if (result := exact.one_hot(voxels(image), step.num_classes)) is not None:
            image["data"] = result
        else:
            step.one_hot(image)
    subject.applied_transforms.append(history_entry(step))
    return subject


_FORMS: dict[type, Form] = {
    tio.RandomFlip: _flip,
    **dict.fromkeys((tio.RandomAffine, tio.RandomElasticDeformation), _warp),
    **dict.fromkeys((tio.RandomNoise, tio.RandomGamma, tio.RandomBlur), _intensity),
    tio.RandomBiasField: _bias_field,
    tio.ZNormalization: _standardise,
    tio.RescaleIntensity: _rescale,
    tio.OneHot: _one_hot,
    **dict.fromkeys((tio.ToCanonical, tio.Clamp, tio.CropOrPad, tio.Flip, tio.Resample), _uncopied),
}
