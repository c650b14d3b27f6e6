"""The steps of batchgeneratorsv2 that have a fast form, and the conditions for using one.

A form lets the step draw its own parameters, and only does the work in another way. So the odds and the ranges are
always the trainer's. Steps that are fast already, such as brightness and contrast, have no form.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from patchq.core.voxels import Array
from patchq.nnunet import intensity, kernels
from patchq.nnunet.training import cascade, filters, warping
from patchq.nnunet.training.sample import IMAGE, LABEL, Sample


class Form(NamedTuple):
    """A faster way to apply one class of steps."""

    apply: Callable[[Any, Sample], None]
    settings: str
    """The attributes that the form knows. A step with any other is from a later release, or was changed."""
    unusual: Callable[[Any], str | None] = lambda _: None
    """Returns the name of a setting whose value the form does not reproduce."""


def _drawn(step: Any, sample: Sample) -> tuple[dict[str, Any], Array]:
    return step.get_parameters(**sample.data), sample.voxels(IMAGE)


def _noise(step: Any, sample: Sample) -> None:
    drawn, image = _drawn(step, sample)
    for place, number in enumerate(drawn["apply_idx"].tolist()):
        deviation = drawn["sigmas"] if step.synchronize_channels else drawn["sigmas"][place]
        intensity.add_noise(image[number], float(deviation), int(torch.randint(1 << 32, ())))


def _blur(step: Any, sample: Sample) -> None:
    drawn, image = _drawn(step, sample)
    for place, number in enumerate(np.flatnonzero(drawn["apply_to_channel"].numpy())):
        sigmas = drawn["sigmas"] if step.synchronize_channels else drawn["sigmas"][place]
        intensity.blur(image[number], (1, *sigmas)[-3:])


def _low_resolution(step: Any, sample: Sample) -> None:
    drawn, image = _drawn(step, sample)
    for number, scales in zip(drawn["apply_to_channel"], drawn["scales"].tolist(), strict=True):
        intensity.coarsen(image[int(number)], (1, *scales)[-3:])


def _unusual_upsampling(step: Any) -> str | None:
    return None if step.upmodes == {1: "linear", 2: "bilinear", 3: "trilinear"} else "upmodes"


def _gamma(step: Any, sample: Sample) -> None:
    drawn, image = _drawn(step, sample)
    if drawn["gamma"] is not None:
        values = (drawn[key].tolist() for key in ("apply_to_channel", "gamma", "invert_image", "retain_stats"))
        for number, *how in zip(*values, strict=True):
            intensity.gamma(image[number], *how)


def _median(step: Any, sample: Sample) -> None:
    drawn, image = _drawn(step, sample)
    for channel, applies, size in zip(image, drawn["apply_channel"], drawn["filter_sizes"], strict=True):
        if applies:
            filters.median(channel, (size if len(sample.shape) == 4 else 1, size, size))


def _sharpen(step: Any, sample: Sample) -> None:
    drawn, image = _drawn(step, sample)
    values = (drawn[key] for key in ("apply_channel", "strengths", "clamp_intensities"))
    for channel, applies, strength, keeps_range in zip(image, *values, strict=True):
        if applies:
            low, high = map(np.float32, (channel.min(), channel.max()) if keeps_range else (-np.inf, np.inf))
            filters.sharpen(np.pad(channel, 1, "edge"), np.float32(strength), low, high, channel)


def _mirror(step: Any, sample: Sample) -> None:
    axes = [range(4 - len(sample.shape), 3)[axis] for axis in step.get_parameters()["axes"]]
    for channel in (*sample.voxels(IMAGE), *sample.voxels(LABEL)) if axes else ():
        kernels.mirror(channel, (0 in axes, 1 in axes, 2 in axes))


def _unusual_axes(step: Any) -> str | None:
    return None if sorted(step.allowed_axes) == sorted({*step.allowed_axes} & {0, 1, 2}) else "allowed_axes"


def _mask(step: Any, sample: Sample) -> None:
    is_outside = sample.voxels(LABEL)[step.channel_idx_in_seg] < 0
    for number in step.apply_to_channels:
        np.copyto(sample.voxels(IMAGE)[number], step.set_outside_to, where=is_outside)


def _remove_label(step: Any, sample: Sample) -> None:
    labels = sample.voxels(LABEL)
    for number in range(len(labels)) if step.segmentation_channels is None else step.segmentation_channels:
        kernels.replace(labels[number].reshape(-1), step.label_value, step.set_to)


def _regions(step: Any, sample: Sample) -> None:
    labels = sample.voxels(LABEL)[step.channel_in_seg]
    masks = sample.room(LABEL, (len(step.regions), *labels.shape), np.bool_)
    if np.may_share_memory(masks, labels):
        labels = labels.copy()
    for mask, values in zip(masks, step.regions, strict=True):
        mask[...] = functools.reduce(np.logical_or, (labels == value for value in values.long().tolist()))
    sample.put(LABEL, masks)


def _targets(step: Any, sample: Sample) -> None:
    labels, axes = sample.voxels(LABEL), len(sample.shape) - 1
    scales = ((1, *one)[-3:] if isinstance(one, tuple | list) else (1, *[one] * axes)[-3:] for one in step.ds_scales)
    sample.put(
        LABEL, [functools.reduce(np.ndarray.__getitem__, _thinning(labels.shape[1:], one), labels) for one in scales]
    )


@functools.lru_cache(maxsize=256)
def _thinning(shape: tuple[int, ...], scales: tuple[float, ...]) -> list[Any]:
    """Return the indices that pick a coarser grid's nearest voxels, one after another. Even steps need no copy."""
    picks = [intensity.nearest_indices(length, round(length * n)) for length, n in zip(shape, scales, strict=True)]
    if any(length % len(at) for length, at in zip(shape, picks, strict=True)):
        return [(*[slice(None)] * axis, at) for axis, at in enumerate(picks, 1)]
    return [(slice(None), *(slice(at[0], None, length // len(at)) for length, at in zip(shape, picks, strict=True)))]


FORMS = {
    "SpatialTransform": Form(warping.warp, warping.SETTINGS, warping.unusual_setting),
    "MirrorTransform": Form(_mirror, "allowed_axes", _unusual_axes),
    "GaussianNoiseTransform": Form(_noise, "noise_variance p_per_channel synchronize_channels"),
    "GaussianBlurTransform": Form(
        _blur,
        "blur_sigma p_per_channel synchronize_channels synchronize_axes benchmark benchmark_use_fft benchmark_num_runs",
    ),
    "SimulateLowResolutionTransform": Form(
        _low_resolution,
        "scale p_per_channel synchronize_channels synchronize_axes ignore_axes allowed_channels upmodes",
        _unusual_upsampling,
    ),
    "GammaTransform": Form(_gamma, "gamma p_per_channel synchronize_channels p_invert_image p_retain_stats"),
    "MedianFilterTransform": Form(_median, "filter_size p_per_channel p_same_for_each_channel"),
    "SharpeningTransform": Form(_sharpen, "strength p_per_channel p_same_for_each_channel p_clamp_intensities"),
    "MaskImageTransform": Form(_mask, "apply_to_channels channel_idx_in_seg set_outside_to"),
    "RemoveLabelTransform": Form(_remove_label, "label_value set_to segmentation_channels"),
    "MoveSegAsOneHotToDataTransform": Form(cascade.one_hot, "source_channel_idx all_labels remove_channel_from_source"),
    "ApplyRandomBinaryOperatorTransform": Form(
        cascade.grow_or_shrink, "channel_idx p_per_label any_of_these strel_size", cascade.unusual_operator
    ),
    "RemoveRandomConnectedComponentFromOneHotEncodingTransform": Form(
        cascade.remove_component,
        "channel_idx p_per_label fill_with_other_class_p dont_do_if_covers_more_than_x_percent",
    ),
    "ConvertSegmentationToRegionsTransform": Form(_regions, "regions channel_in_seg"),
    "DownsampleSegForDSTransform": Form(_targets, "ds_scales"),
}
"""The form for each of batchgeneratorsv2's classes."""
