"""The fast form of batchgeneratorsv2's `SpatialTransform`."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import torch

from patchq.core.voxels import Array
from patchq.nnunet.training.sample import IMAGE, Sample, Warp

SETTINGS = """
    patch_size patch_center_dist_from_border random_crop p_elastic_deform elastic_deform_scale elastic_deform_magnitude
    p_synchronize_def_scale_across_axes center_deformation p_rotation rotation p_rot_per_axis p_scaling scaling
    p_synchronize_scaling_across_axes bg_style_seg_sampling seg_tiebreak mode_seg border_mode_seg padding_value_seg
    mode_image padding_mode_image padding_value_image align_corners _grid_cache
"""

_NOTHING = torch.zeros((), dtype=torch.float32, device="cpu")
_small_grids: dict[Any, Any] = {}


def unusual_setting(step: Any) -> str | None:
    """Return the name of a setting whose value the fast form does not reproduce."""
    is_voted = step.mode_seg != "nearest"
    allowed: dict[str, tuple[Any, ...]] = {
        "mode_image": ("bilinear", "nearest"),
        "mode_seg": ("bilinear", "nearest"),
        "padding_mode_image": ("zeros",) if getattr(step, "padding_value_image", 0) else ("zeros", "constant"),
        "border_mode_seg": ("zeros", "constant"),
        "align_corners": (False,),
        "bg_style_seg_sampling": (False, not is_voted),
        "seg_tiebreak": ("nearest",) if is_voted else ("nearest", "lowest", "highest"),
    }
    return next((name for name, values in allowed.items() if getattr(step, name, values[0]) not in values), None)


def warp(step: Any, sample: Sample, in_plane: bool = False) -> None:
    """Turn, scale and crop. With `in_plane`, each slice along the first axis is treated alike, as a 2D picture."""
    shape, axes, small = sample.shape, len(step.patch_size), copy.copy(step)
    seen = (shape[0] * shape[1], *shape[2:]) if in_plane else shape
    # A function of the user's may look at the voxels. Otherwise only their shape matters.
    image = sample.data[IMAGE].reshape(seen) if callable(step.rotation) or callable(step.scaling) else _NOTHING
    # The step draws as always, but makes its grid for a patch of two voxels along each axis.
    vars(small).update(patch_size=(2,) * axes, p_elastic_deform=0, _grid_cache=_small_grids)
    drawn = small.get_parameters(image=image.expand(seen))
    shift = [centre - length / 2 for centre, length in zip(drawn["center_location_in_pixels"], seen[1:], strict=True)]
    i, j, k = map(int, (shape[1] if in_plane else 1, *step.patch_size)[-3:])
    sample.warp(
        Warp(
            size=(i, j, k),
            matrix=None if drawn["grid"] is None else _matrix_of(drawn["grid"].numpy(), seen[1:]),
            shift=(0, *shift)[-3:],
            label_fill=int(step.padding_value_seg) if step.border_mode_seg == "constant" else 0,
            is_image_nearest=step.mode_image == "nearest",
            is_label_nearest=step.mode_seg == "nearest",
        )
    )


def _matrix_of(grid: Array, shape: tuple[int, ...]) -> Array:
    """Read the 3×3 matrix from a small grid. The releases differ in whether they transpose the one that they draw."""
    matrix, corners = np.eye(3), grid.reshape(-1, len(shape)).tolist()
    for row, length in enumerate(shape[::-1]):  # The grid has the axes in reverse, and runs from -1 to 1.
        for column in range(len(shape)):  # After the rounding, a fixed axis has exactly 1.
            matrix[2 - row, 2 - column] = round((corners[1 << column][row] - corners[0][row]) * length / 2, 6)
    return matrix
