"""Split a dataset's transform into steps, and tell which steps are deterministic."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torchio as tio
from torchio.transforms.augmentation import RandomTransform

from patchq.core.isolation.modules import root_of
from patchq.data.subjects.monai_objects import monai_kinds
from patchq.transforms.methods import has_replaced_methods, is_patched_class
from patchq.transforms.own_steps import FixedStep

# By name, so that a class added to TorchIO counts as unknown until someone has read it. LabelsToImage and PCA
# are absent on purpose: they draw random numbers.
_FIXED = frozenset(
    """Affine AffineElasticDeformation BiasField Blur Clamp Contour CopyAffine Crop CropOrPad ElasticDeformation
    EnsureShapeMultiple Flip Gamma Ghosting HistogramStandardization KeepLargestComponent Mask Motion Noise OneHot
    Pad RemapLabels RemoveLabels Resample RescaleIntensity Resize SequentialLabels Spike Swap To ToCanonical
    ToOrientation ToReferenceSpace Transpose ZNormalization""".split()  # noqa: SIM905
)


class MarkedDeterministic:
    """The base class of the wrapper that `cacheable` returns."""

    transform: Any


def only_sequences(transform: Any) -> bool:
    """Tell whether a `Compose` or `OneOf` does nothing but call its children."""
    has_options = any(getattr(transform, name, None) is not None for name in ("include", "exclude", "keep"))
    return not (has_options or has_replaced_methods(transform))


def is_container(transform: Any) -> bool:
    """Tell whether a transform is a plain `Compose` or `OneOf`, whose children can be run in its place."""
    return type(transform) in (tio.Compose, tio.OneOf) and only_sequences(transform)


def children_of(transform: tio.Compose | tio.OneOf) -> list[Any]:
    return list(transform.transforms if isinstance(transform, tio.Compose) else transform.transforms_dict)


def leaf_steps(transform: Any) -> list[Any]:
    """Return every transform that a call may reach, looking inside each plain `Compose` and `OneOf`."""
    if not is_container(transform):
        return [transform]
    return [part for child in children_of(transform) for part in leaf_steps(child)]


def steps_of(transform: Any) -> list[Any]:
    if transform is None:
        return []
    if type(transform) is tio.Compose and transform.probability == 1 and only_sequences(transform):
        return [step for child in transform.transforms for step in steps_of(child)]
    return [transform]


def applies_to(arguments: Mapping[str, Any], name: str) -> bool:
    """Tell whether a step with these arguments transforms the image of this name."""
    include, exclude = arguments.get("include"), arguments.get("exclude")
    return (include is None or name in include) and name not in (exclude or ())


def is_random(step: Any) -> bool:
    return isinstance(step, tio.Transform) and (
        isinstance(step, RandomTransform)
        or step.probability < 1
        or (isinstance(step, tio.CropOrPad) and getattr(step, "location", None) == "random")
        or (isinstance(step, tio.Compose) and any(map(is_random, step.transforms)))
    )


def random_monai_parts(step: Any) -> Iterator[Any]:
    """Yield the random MONAI transforms that `step` is, or that it wraps or composes. MONAI need not be installed."""
    kinds = monai_kinds(step)
    if isinstance(step, tio.Compose) or ("Compose" in kinds and not kinds & {"OneOf", "RandomOrder", "SomeOf"}):
        inner = step.transforms
    elif kinds & {"Randomizable", "RandomizableTrait"}:
        yield step
        return
    else:
        names = ("monai_transform", "function") if isinstance(step, tio.Transform) else ()
        inner = [step.transform] if isinstance(step, MarkedDeterministic) else [vars(step).get(name) for name in names]
    for part in inner:
        yield from random_monai_parts(part)


def is_deterministic(step: Any) -> bool:
    """Tell whether `step` is known to be deterministic, or its user has marked it so."""
    if isinstance(step, MarkedDeterministic):
        return True
    if is_random(step) or not _is_torchios_or_ours(step) or is_patched_class(type(step)):
        return False
    if isinstance(step, FixedStep):
        return True
    return all(map(is_deterministic, step.transforms)) if type(step) is tio.Compose else type(step).__name__ in _FIXED


def is_stock(step: Any) -> bool:
    """Tell whether a step or a reader is TorchIO's or patchq's own, and is not there to call a user's function."""
    calls_others = isinstance(step, MarkedDeterministic | tio.Lambda | tio.Compose | tio.OneOf)
    return _is_torchios_or_ours(step) and not calls_others


def _is_torchios_or_ours(step: Any) -> bool:
    return root_of(type(step).__module__) in ("torchio", "patchq")


def has_users_code(step: Any) -> bool:
    """Tell whether some part of a step is the user's own."""
    return not all(map(is_stock, leaf_steps(step)))


def may_blur_labels(step: Any) -> bool:
    """Tell whether some part of a step is the user's own, or interpolates labels as it does intensities."""
    return not all(
        is_stock(part) and getattr(part, "label_interpolation", "nearest") in ("nearest", "label_gaussian")
        for part in leaf_steps(step)
    )


def is_optional(step: Any) -> bool:
    """Tell whether some part of `step` runs only on some calls."""
    if isinstance(step, tio.OneOf) or getattr(step, "probability", 1) < 1:
        return True
    return isinstance(step, tio.Compose) and any(map(is_optional, step.transforms))


def name_of(step: Any) -> str:
    step = step.transform if isinstance(step, MarkedDeterministic) else step
    return str(getattr(step, "__qualname__", type(step).__name__))


def faults_on_patches(transform: Any) -> Iterator[str]:
    """Yield a message for each step that numbers only the classes that it finds. A patch may lack some classes."""
    if isinstance(transform, tio.Compose | tio.OneOf):
        for child in children_of(transform):
            yield from faults_on_patches(child)
    elif isinstance(transform, tio.OneHot) and transform.num_classes in (None, -1) and not transform.invert_transform:
        yield (
            "OneHot in patch_transform has no num_classes, so a patch that lacks the highest class gets fewer "
            "channels. Pass num_classes."
        )
    elif isinstance(transform, tio.SequentialLabels):
        yield (
            "SequentialLabels in patch_transform gives a class another number in each patch that lacks a lower one. "
            "Use tio.RemapLabels."
        )


def may_add_images(transform: Any) -> bool:
    """Tell whether a transform may give a subject an image of a new name."""
    return any(
        not type(step).__module__.startswith("torchio.")
        or step.keep is not None
        or isinstance(step, tio.Compose | tio.OneOf)
        or step.name in ("LabelsToImage", "MonaiAdapter", "Lambda")
        for step in steps_of(transform)
    )
