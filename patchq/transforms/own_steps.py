"""The base classes of patchq's own TorchIO transforms."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from typing import Any

import torchio as tio
from torchio.transforms.augmentation import RandomTransform

from patchq.core.errors import SubjectError
from patchq.core.voxels import ORIGIN, ArrayVoxels, Box, Voxels
from patchq.data.subjects import access
from patchq.transforms.methods import has_replaced_methods


class FixedStep(tio.Transform):  # type: ignore[misc]
    """A deterministic step that leaves its input unchanged. Its result is cached."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "copy": False})

    def as_released(self) -> FixedStep:
        """Return the step under whose key an earlier release has cached its results."""
        return self

    def is_as_released(self, subject: tio.Subject) -> bool:
        """Tell whether an earlier release has made the same result of this loaded subject."""
        return True


class SurroundedStep(RandomTransform):  # type: ignore[misc]
    """A random step that reads its patch from the volume itself, if it comes first in `patch_transform`."""

    def __init__(self) -> None:
        super().__init__(copy=False)

    @abc.abstractmethod
    def apply_around(self, patch: tio.Subject, sources: Mapping[str, Voxels], place: Box, extent: Box) -> tio.Subject:
        """Return a new patch from the voxels at `place`. It may read the `sources` anywhere in `extent`."""

    def apply_transform(self, subject: tio.Subject) -> tio.Subject:
        access.load(subject := access.shallow_copy(subject))
        sources = {name: ArrayVoxels.of(access.voxels(image)) for name, image in access.images_of(subject).items()}
        shapes: dict[str, Any] = {name: voxels.shape[1:] for name, voxels in sources.items()}
        if len(set(shapes.values())) > 1:
            raise SubjectError(f"{self.name} needs images of one shape, and they have {shapes}. Add tio.Resample.")
        whole = Box(ORIGIN, next(iter(shapes.values())))
        return self.apply_around(subject, sources, whole, whole)


def reads_surroundings(step: Any) -> bool:
    """Tell whether a queue may call a step's `apply_around` in place of the step. A subclass may do more in a call."""
    is_own = isinstance(step, SurroundedStep) and type(step).__module__.startswith("patchq.")
    return is_own and step.probability == 1 and not has_replaced_methods(step)


def record_crop(subject: tio.Subject, kept: Box, shape: Sequence[int]) -> tio.Subject:
    """Note in a subject's history that it was cropped from this shape, so that `predict` knows what was cut."""
    cropping = tuple(n for first, size, whole in zip(*kept, shape, strict=True) for n in (first, whole - first - size))
    subject.applied_transforms.append(access.history_entry(tio.Crop(cropping)))
    return subject
