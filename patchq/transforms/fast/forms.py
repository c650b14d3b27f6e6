"""The TorchIO transforms that have a fast form, and the conditions for using one.

A fast form makes the same random draws as TorchIO, and gives the same dtypes, affines, errors and history. A
deterministic form is bit-identical to TorchIO. A random form differs only by rounding, so two resamplings in a row are
never merged into one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torchio as tio

from patchq.data.subjects import access
from patchq.transforms.fast import fixed, intensity, kspace, parts, resampling, spatial
from patchq.transforms.fast.lazy_subject import LazySubject
from patchq.transforms.fast.mappings import FAST_IN_WARPS, FAST_INTERPOLATIONS
from patchq.transforms.methods import has_replaced_methods

WRITTEN_FOR = (1, 2)
"""The release of TorchIO that the forms follow."""

Form = Callable[[Any, LazySubject], None]
"""A function that does the work of calling a step, after the draw that decides whether the step is applied."""

_AFFINE_AND_ELASTIC: Any = getattr(tio, "RandomAffineElasticDeformation", None)  # Older releases lack it.

FORMS: dict[type, Form] = {
    tio.RandomFlip: spatial.flip,
    tio.RandomAffine: spatial.warp,
    tio.RandomElasticDeformation: spatial.warp,
    tio.RandomNoise: intensity.noise,
    tio.RandomGamma: intensity.gamma,
    tio.RandomBlur: intensity.blur,
    tio.RandomBiasField: intensity.bias_field,
    tio.RandomMotion: kspace.motion,
    tio.RandomGhosting: kspace.ghosting,
    tio.ZNormalization: fixed.standardise,
    tio.RescaleIntensity: fixed.rescale,
    tio.HistogramStandardization: fixed.equalise,
    tio.OneHot: fixed.one_hot,
    tio.Resample: resampling.resample,
    **dict.fromkeys((tio.RemapLabels, tio.RemoveLabels, tio.SequentialLabels), fixed.relabel),
    **dict.fromkeys((tio.RandomAnisotropy, tio.RandomSpike, tio.RandomSwap), parts.from_parts),
    **dict.fromkeys((tio.Resize, tio.EnsureShapeMultiple, _AFFINE_AND_ELASTIC), parts.from_parts),
    **dict.fromkeys((tio.ToCanonical, tio.Clamp, tio.CropOrPad, tio.Flip, tio.Pad, tio.Mask), fixed.uncopied),
}

_WAITING = (spatial.flip, spatial.warp, intensity.noise, intensity.gamma, intensity.bias_field, fixed.one_hot)
"""The forms that only record their work, so that it can be done later inside each patch."""

_ON_PATCHES_IN_ANY_RELEASE = (tio.RandomNoise, tio.RandomGamma, tio.RandomBlur, tio.RandomBiasField)
_INTERPOLATIONS = {
    tio.RandomAffine: FAST_IN_WARPS,
    tio.RandomElasticDeformation: FAST_IN_WARPS,
    tio.RandomMotion: FAST_INTERPOLATIONS,
}
_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float32, torch.float64)


def why_no_fast_form(step: Any, on_patch: bool) -> str | None:
    """Return the reason why `step` has no fast form for any subject, or None if it has one."""
    kind = type(step)
    if kind not in FORMS:
        parent = next((base for base in kind.__mro__ if base in FORMS), None)
        return "it has no fast form" if parent is None else f"it is a subclass of {parent.__name__}"
    if _needs_another_release(step, on_patch):
        return "its fast form was written for TorchIO {}.{}".format(*WRITTEN_FOR)
    if step.keep is not None or not getattr(step, "parse_input", True):
        return "it has keep, or parse_input=False"
    if has_replaced_methods(step):
        return "one of its methods was replaced"
    if kind in _INTERPOLATIONS and step.image_interpolation not in _INTERPOLATIONS[kind]:
        return f"its interpolation is {step.image_interpolation}"
    if kind is tio.RandomBiasField and intensity.is_too_steep(step):
        return "its field may overflow"
    return None


def version_warnings(on_volumes: Iterable[Any], on_patches: Iterable[Any]) -> Iterator[str]:
    """Yield one warning if any of these steps would be faster under the TorchIO that the forms were written for."""
    if any(_needs_another_release(step, False) for step in on_volumes) or any(
        _needs_another_release(step, True) for step in on_patches
    ):
        major, minor = WRITTEN_FOR
        yield (
            f"patchq's fast forms of TorchIO's transforms are off, because they need TorchIO {major}.{minor} and "
            f"{access.torchio_version()} is installed. The transforms run in TorchIO, which is correct and several "
            f'times slower. To turn them on: pip install "torchio>={major}.{minor},<{major}.{minor + 1}"'
        )


def _needs_another_release(step: Any, on_patch: bool) -> bool:
    is_bound_to_release = type(step) in FORMS and not (on_patch and type(step) in _ON_PATCHES_IN_ANY_RELEASE)
    return is_bound_to_release and access.torchio_release() != WRITTEN_FOR


def only_saves_a_copy(step: Any) -> bool:
    """Tell whether a step's fast form is only TorchIO's own code without its copy of the subject."""
    return FORMS.get(type(step)) is fixed.uncopied


def can_wait(step: Any) -> bool:
    """Tell whether a step has a fast form that can be computed later, inside each patch."""
    waits = FORMS.get(type(step)) in _WAITING or type(step) is _AFFINE_AND_ELASTIC
    return waits and why_no_fast_form(step, on_patch=False) is None


def can_use_fast_forms(subject: tio.Subject) -> bool:
    """Tell whether all of a subject's images are of the kinds that the fast forms were written for."""
    images = access.images_of(subject).values()
    if len(set(map(id, images))) < len(images):  # TorchIO transforms such an image once for each of its names.
        return False
    for image in images:
        if type(image) not in (tio.ScalarImage, tio.LabelMap) or not access.is_loaded(image):
            return False
        data = access.voxels(image)
        if type(data) is not torch.Tensor or data.dtype not in _DTYPES or data.requires_grad or not data.is_cpu:
            return False
    return True
