"""The fast form of `Resample`, for grids whose axes are those of the world. It is bit-identical to ITK."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np
import SimpleITK as sitk
import torch
import torchio as tio
from torchio.data.io import get_ras_affine_from_sitk

from patchq.core.voxels import Array, contiguous, is_finite
from patchq.data.subjects.access import voxels
from patchq.transforms.fast.fixed import uncopied
from patchq.transforms.fast.lazy_subject import LazySubject
from patchq.transforms.fast.mappings import FAST_INTERPOLATIONS, frame_of
from patchq.transforms.kernels.stretching import stretched


class _Stretch(NamedTuple):
    """The work for one image."""

    places: list[Array]
    """For each axis, the position in the image of each new voxel."""
    is_linear: bool
    affine: Array


def resample(step: tio.Resample, lazy: LazySubject) -> None:
    subject = lazy.compute()
    if step.pre_affine_name is not None or step.antialias or not _rounds_as_itk_does():
        return uncopied(step, lazy)
    target = subject.get(step.target) if isinstance(step.target, str) else step.target
    images = [one for one in step.get_images(subject) if one is not target]
    images = [one for one in images if type(one) is tio.ScalarImage or not step.scalars_only]
    stretches = [stretch for image in images if (stretch := _stretch_for(step, subject, image)) is not None]
    if len(stretches) < len(images):
        return uncopied(step, lazy)
    for image, (places, is_linear, affine) in zip(images, stretches, strict=True):
        image["data"] = torch.from_numpy(stretched(contiguous(voxels(image)).numpy(), places, is_linear))
        image.affine = affine
    lazy.record(step)


def _stretch_for(step: tio.Resample, subject: tio.Subject, image: tio.Image) -> _Stretch | None:
    """Return None if ITK must do the work."""
    kind = step.image_interpolation if type(image) is tio.ScalarImage else step.label_interpolation
    data = voxels(image)
    if kind not in FAST_INTERPOLATIONS or not data.numel() or (kind == "linear" and not is_finite(data)):
        return None
    old, new = frame_of(image), sitk.Image([1, 1, 1], sitk.sitkUInt8)
    resampler = step._get_resampler(sitk.sitkLinear, old, subject, step.target)
    new.SetOrigin(resampler.GetOutputOrigin())
    new.SetSpacing(resampler.GetOutputSpacing())
    new.SetDirection(resampler.GetOutputDirection())
    own_axes, new_axes = (np.not_equal(frame.GetDirection(), 0) for frame in (old, new))
    if own_axes.sum() != 3 or (own_axes != new_axes).any() or not min(size := resampler.GetSize()):
        return None
    places = _places(old, new, size)
    return None if places is None else _Stretch(places, kind == "linear", get_ras_affine_from_sitk(new))


def _places(old: sitk.Image, new: sitk.Image, size: Any) -> list[Array] | None:
    """Work out the positions with ITK's own rounding, which decides between two equally near voxels.

    Return None if its inverse of the grid's matrix has rounding errors in place of zeros.
    """

    def place(*index: int) -> Any:
        return old.TransformPhysicalPointToContinuousIndex(new.TransformIndexToPhysicalPoint(index))

    steps = [old.TransformPhysicalPointToContinuousIndex(point) for point in (old.GetOrigin() + np.eye(3)).tolist()]
    if np.count_nonzero(steps) > 3:
        return None
    first, end = place(0, 0, 0)[0], place(size[0], 0, 0)[0]  # ITK interpolates along the first axis.
    others = np.array([place(0, n, n) for n in range(max(size[1:]))])
    return [first + np.arange(size[0]) / size[0] * (end - first), others[: size[1], 1], others[: size[2], 2]]


@functools.cache
def _rounds_as_itk_does() -> bool:
    """Tell whether this build of ITK gives the same bits. One that fuses its multiplications and sums does not."""
    image = tio.ScalarImage(tensor=np.sin(np.arange(990.0)).reshape(1, 11, 10, 9), affine=np.diag([0.7, 1.3, 2.1, 1]))
    subject, step, data = tio.Subject(image=image), tio.Resample(0.9), image.numpy().copy()
    stretch = _stretch_for(step, subject, image)
    theirs = step.apply_transform(subject)["image"].numpy()
    return stretch is not None and np.array_equal(stretched(data, stretch.places, True), theirs)
