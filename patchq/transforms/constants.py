"""Keep TorchIO's steps from writing a number into integers that cannot hold it. In uint8, -1 would become 255."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any

import torch
import torchio as tio

from patchq.core.errors import SubjectError
from patchq.data.subjects.access import images_of, is_label
from patchq.transforms.steps import applies_to, name_of

_WIDER = (torch.int16, torch.int32, torch.int64)


def constants_of(step: Any) -> list[float]:
    """Return the numbers that a step writes into voxels, and that some integers cannot hold."""
    if isinstance(step, tio.Pad | tio.CropOrPad):
        numbers = [step.padding_mode]
    else:
        numbers = list(step.remapping.values()) if isinstance(step, tio.RemapLabels) else []
    reals = (float(number) for number in numbers if isinstance(number, Real))
    return [number for number in reals if math.isfinite(number) and not 0 <= number < 128]


def narrow_images(step: Any, subject: tio.Subject) -> dict[str, torch.dtype]:
    """Return the images that cannot hold the numbers of a step, each with the integers that can.

    A step that pads scans and labels alike may mean its number only for the scans, so that is refused.
    """
    numbers, pads = constants_of(step), not isinstance(step, tio.RemapLabels)
    images = {name: image for name, image in images_of(subject).items() if applies_to(vars(step), name)}
    narrow = {}
    for name, image in images.items():
        if _holds(dtype := image.data.dtype, numbers) or not (_pads(step, image) if pads else is_label(image)):
            continue
        if not (pads and is_label(image) and not all(map(is_label, images.values()))):
            narrow[name] = next((one for one in _WIDER if _holds(one, numbers)), torch.float64)
        elif numbers[0] % (1 << torch.iinfo(dtype).bits):  # Otherwise it becomes 0, as -1024 does in uint8.
            raise SubjectError(
                f"{name!r} is {str(dtype).removeprefix('torch.')}, which cannot hold the padding_mode={numbers[0]:g} "
                f"of {name_of(step)}. Pad the label in a step of its own, with include=[{name!r}], and give this "
                f"step exclude=[{name!r}]."
            )
    return narrow


def _holds(dtype: torch.dtype, numbers: list[float]) -> bool:
    if dtype.is_floating_point or dtype.is_complex or dtype is torch.bool:
        return True
    return all(torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max for number in numbers)


def _pads(step: Any, image: tio.Image) -> bool:
    if isinstance(step, tio.Pad) or step.mask_name is not None:
        return True
    return any(size > own for size, own in zip(step.target_shape, image.spatial_shape, strict=True))
