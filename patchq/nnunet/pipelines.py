"""Tell whether one of nnU-Net's transform pipelines is one that patchq reproduces, by its classes and their values."""

from __future__ import annotations

import numbers
from typing import Any, NamedTuple

import numpy as np

from patchq.nnunet import draws
from patchq.nnunet.draws import Odds, Recipe

_ANY = object()


class OtherRecipe(Exception):
    """A pipeline has something that patchq does not reproduce. The message says what."""


class Pipeline(NamedTuple):
    """What a pipeline does to each patch."""

    recipe: Recipe | None
    """The augmentation. It is None for validation."""
    masked_channels: list[int]
    regions: list[list[int]] | None
    scales: list[Any] | None
    """The scales of the targets for deep supervision."""


class _AroundOne(NamedTuple):
    """The range of a factor that is below 1 half of the time."""

    range: tuple[float, float]


def _intensity_steps(ignore_axes: tuple[int, ...] | None) -> list[tuple[Odds, str, dict[str, Any]]]:
    def gamma(odds: Odds, inverts: int) -> tuple[Odds, str, dict[str, Any]]:
        return odds, "Gamma", {"gamma": _AroundOne(odds.range), "p_invert_image": inverts, "p_retain_stats": 1}

    blur = {"blur_sigma": draws.BLUR.range, "synchronize_axes": False}
    blur |= dict.fromkeys(("benchmark", "benchmark_use_fft", "benchmark_num_runs"), _ANY)
    coarse = {"scale": draws.LOW_RESOLUTION.range, "synchronize_axes": True, "ignore_axes": ignore_axes}
    coarse |= {"allowed_channels": None, "upmodes": {1: "linear", 2: "bilinear", 3: "trilinear"}}
    return [
        (draws.NOISE, "GaussianNoise", {"noise_variance": draws.NOISE.range, "synchronize_channels": True}),
        (draws.BLUR, "GaussianBlur", blur),
        (draws.BRIGHTNESS, "MultiplicativeBrightness", {"multiplier_range": _AroundOne(draws.BRIGHTNESS.range)}),
        (draws.CONTRAST, "Contrast", {"contrast_range": _AroundOne(draws.CONTRAST.range), "preserve_range": True}),
        (draws.LOW_RESOLUTION, "SimulateLowResolution", coarse),
        gamma(draws.INVERTED_GAMMA, 1),
        gamma(draws.GAMMA, 0),
    ]


_SPATIAL = {
    **dict.fromkeys(("p_rotation", "rotation", "_grid_cache"), _ANY),
    # These have no effect without a random crop and an elastic deformation.
    **dict.fromkeys(("patch_center_dist_from_border", "elastic_deform_scale", "elastic_deform_magnitude"), _ANY),
    **dict.fromkeys(("p_synchronize_def_scale_across_axes", "center_deformation"), _ANY),
    "random_crop": False,
    "p_elastic_deform": 0,
    "p_rot_per_axis": 1,
    "align_corners": False,
    "p_scaling": draws.SCALING.chance,
    "scaling": draws.SCALING.range,
    "p_synchronize_scaling_across_axes": 1,
    "mode_image": "bilinear",
    "padding_mode_image": "zeros",
    "padding_value_image": 0,
    "mode_seg": "bilinear",
    "border_mode_seg": "constant",
    "padding_value_seg": -1,
    "bg_style_seg_sampling": False,
    "seg_tiebreak": "nearest",
}


def pipeline_of(transform: Any, patch_size: list[int]) -> Pipeline:
    """Describe a pipeline for training or for validation, or raise `OtherRecipe`."""
    steps = list(_checked(transform, "ComposeTransforms", {"transforms": _ANY}).transforms)

    def take(name: str, **values: Any) -> Any:
        return _checked(steps.pop(0) if steps else None, f"{name}Transform", values)

    def comes(name: str) -> bool:
        return bool(steps) and type(steps[0]).__name__ == f"{name}Transform"

    recipe, is_2d = None, len(patch_size) == 2
    if (is_thick := comes("Convert3DTo2D") and take("Convert3DTo2D")) or comes("Spatial"):
        spatial = take("Spatial", **_SPATIAL, patch_size=patch_size[bool(is_thick) :])
        if is_thick:
            take("Convert2DTo3D")
        for odds, name, values in _intensity_steps((0,) if is_thick else None):
            step = take("Random", transform=_ANY, apply_probability=odds.chance).transform
            _checked(
                step, f"{name}Transform", {"p_per_channel": odds.each_channel, "synchronize_channels": False} | values
            )
        mirror = take("Mirror", allowed_axes=_ANY).allowed_axes if comes("Mirror") else ()
        rotation = Odds(spatial.p_rotation, _range_of(spatial.rotation))
        recipe = Recipe(rotation, 0 if is_thick or is_2d else None, tuple(axis + is_2d for axis in mirror))
        if len(set(mirror)) < len(mirror) or not set(mirror) <= set(range(len(patch_size))):
            raise OtherRecipe(f"MirrorTransform has the axes {mirror}")
    masked, regions, scales = [], None, None
    if comes("MaskImage"):
        masked = list(
            take("MaskImage", apply_to_channels=_ANY, channel_idx_in_seg=0, set_outside_to=0).apply_to_channels
        )
    take("RemoveLabel", label_value=-1, set_to=0, segmentation_channels=None)
    if comes("ConvertSegmentationToRegions"):
        regions = [
            one.long().tolist() for one in take("ConvertSegmentationToRegions", regions=_ANY, channel_in_seg=0).regions
        ]
    if comes("DownsampleSegForDS"):
        scales = list(take("DownsampleSegForDS", ds_scales=_ANY).ds_scales)
    if steps:
        raise OtherRecipe(f"it has a further {type(steps[0]).__name__}")
    return Pipeline(recipe, masked, regions, scales)


def _checked(step: Any, name: str, values: dict[str, Any]) -> Any:
    """Return a step if it is of batchgeneratorsv2's class of this name, and has exactly these values."""
    if type(step).__name__ != name or not type(step).__module__.startswith("batchgeneratorsv2."):
        raise OtherRecipe(f"it has {type(step).__module__}.{type(step).__name__} where nnU-Net's {name} is expected")
    for key in (*values, *vars(step)):
        if key not in values or (values[key] is not _ANY and key not in vars(step)):
            raise OtherRecipe(f"{name} {'lacks' if key in values else 'has'} the setting {key}")
        if values[key] is not _ANY and not _equals(vars(step)[key], values[key]):
            raise OtherRecipe(f"{name} has {key}={vars(step)[key]!r}")
    return step


def _equals(found: Any, wanted: Any) -> bool:
    if isinstance(wanted, _AroundOne):
        return _checked(found, "BGContrast", {"contrast_range": wanted.range}) is found
    return bool(np.array_equal(found, wanted))


def _range_of(rotation: Any) -> tuple[float, float]:
    ends = rotation if isinstance(rotation, tuple | list) else (rotation, rotation)
    if len(ends) != 2 or not all(isinstance(end, numbers.Real) for end in ends):
        raise OtherRecipe(f"SpatialTransform has rotation={rotation!r}")
    return float(ends[0]), float(ends[1])
