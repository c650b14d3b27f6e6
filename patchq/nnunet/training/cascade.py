"""The fast forms of the steps that turn the previous stage's labels into channels, and then damage those."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import torch

from patchq.core.voxels import Array
from patchq.nnunet.resizing import nonzero_box
from patchq.nnunet.training.sample import IMAGE, LABEL, Sample

_OPERATORS = {
    "binary_dilation_torch": (True,),
    "binary_erosion_torch": (False,),
    "binary_opening_torch": (False, True),
    "binary_closing_torch": (True, False),
}
"""Each operator as its steps. True lets the mask grow, and False lets it shrink."""


def one_hot(step: Any, sample: Sample) -> None:
    image, labels = sample.voxels(IMAGE), sample.voxels(LABEL)
    joined = sample.room(IMAGE, (len(image) + len(step.all_labels), *image.shape[1:]), np.float32)
    joined[: len(image)] = image
    for value, channel in zip(step.all_labels, joined[len(image) :], strict=True):
        channel[...] = labels[step.source_channel_idx] == int(value)
    sample.put(IMAGE, joined)
    if step.remove_channel_from_source:
        kept = [number for number in range(len(labels)) if number != step.source_channel_idx]
        sample.put(LABEL, labels[:1] if kept == [0] else labels[kept])


def unusual_operator(step: Any) -> str | None:
    names = (one.__name__ for one in step.any_of_these if getattr(one, "__module__", "") == type(step).__module__)
    return None if sum(name in _OPERATORS for name in names) == len(step.any_of_these) else "any_of_these"


def grow_or_shrink(step: Any, sample: Sample) -> None:
    from skimage.morphology import ball, disk

    drawn, image = _unshuffled(step).get_parameters(**sample.data), sample.voxels(IMAGE)
    for number, operator, radius in zip(*map(drawn.get, ("apply_to_channels", "operators", "strel_size")), strict=True):
        footprint = ball(radius, dtype=bool) if len(sample.shape) == 4 else disk(radius, dtype=bool)[None]
        mask = image[number] != 0
        if not footprint.any():  # Then even the voxels far from the mask may change.
            box: tuple[slice, ...] = (slice(None),) * 3
        elif mask.any():
            box = _around(mask, margin=footprint.shape[-1] + 1)
        else:
            continue
        result = mask[box]
        for grows in _OPERATORS[operator.__name__]:
            result = dilated(result, footprint) if grows else ~dilated(~result, footprint)
        if len(step.channel_idx) > 1 and (added := result & ~mask[box]).any():
            places = np.ravel_multi_index(
                [at + (own.start or 0) for at, own in zip(added.nonzero(), box, strict=True)], mask.shape
            )
            for other in step.channel_idx:
                image[other].reshape(-1)[places] = 0
        image[number][box] = result


def remove_component(step: Any, sample: Sample) -> None:
    """Run the step's own code, but only in the box around each class."""
    drawn, image = (step := _unshuffled(step)).get_parameters(**sample.data), sample.voxels(IMAGE)
    most_voxels = step.dont_do_if_covers_more_than_x_percent * image[0].size
    for number in drawn["apply_to_channels"]:
        if (mask := image[number] != 0).any():
            part = image[(slice(None), *_around(mask, margin=0))]
            step.dont_do_if_covers_more_than_x_percent = most_voxels / part[0].size
            step._apply_to_image(torch.from_numpy(part), apply_to_channels=[number])


def dilated(mask: Array, footprint: Array) -> Array:
    """Tell, for each voxel, whether the footprint there touches the mask. Eight voxels share a byte meanwhile."""
    width, height, depth = mask.shape
    padded = np.pad(mask, [((n - 1) // 2, n // 2) for n in footprint.shape])
    shifted = [np.packbits(padded[:, :, k : k + depth], axis=2) for k in range(footprint.shape[2])]
    result = np.zeros((width, height, shifted[0].shape[2]), np.uint8)
    for line in np.unique(footprint[footprint.any(axis=2)], axis=0):  # A ball has few different lines.
        spread = np.bitwise_or.reduce([shifted[k] for k in np.flatnonzero(line)])
        for i, j in np.argwhere((footprint == line).all(axis=2)):
            result |= spread[i : i + width, j : j + height]
    return np.unpackbits(result, axis=2, count=depth).view(bool)


def _around(mask: Array, margin: int) -> tuple[slice, ...]:
    return tuple(slice(max(0, first - margin), first + n + margin) for first, n in zip(*nonzero_box(mask), strict=True))


def _unshuffled(step: Any) -> Any:
    """Return a copy of a step that shuffles its own list of channels. A patch would depend on those before it."""
    own = copy.copy(step)
    own.channel_idx = list(step.channel_idx)
    return own
