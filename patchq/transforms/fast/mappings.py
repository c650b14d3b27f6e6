"""Turn a sequence of TorchIO's spatial steps into one mapping, one interpolation and one pad value.

The matrices and control points are read from the ITK transforms that TorchIO builds. So they follow TorchIO's
conventions: LPS coordinates, the order of the rotations and the extent of the grid.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import SimpleITK as sitk
import torch
import torchio as tio
from torchio.data.io import get_sitk_metadata_from_ras_affine

from patchq.core.voxels import Array, values_of
from patchq.data.subjects.access import voxels
from patchq.transforms.fast.drawing import flip_axes
from patchq.transforms.kernels.mapping import Deformation, SpatialMapping

FAST_INTERPOLATIONS = ("nearest", "linear")
FAST_IN_WARPS = (*FAST_INTERPOLATIONS, "bspline")
"""The interpolations of a whole volume's affine or elastic step."""

_RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])


def mapping_of(steps: Sequence[tio.Transform], image: tio.Image) -> SpatialMapping:
    mapping = SpatialMapping(tuple(voxels(image).shape[1:]))
    to_world = _RAS_TO_LPS @ image["affine"]
    for step in reversed(steps):
        if type(step) is tio.ElasticDeformation:
            mapping.add_deformation(_deformation(step, image, to_world))
        elif type(step) is tio.Affine:
            mapping.add_matrix(_in_voxels(step.get_affine_transform(image), to_world))
        else:
            mapping.add_flip(flip_axes(step, image))
    return mapping


def linear_mapping(transform: sitk.Transform, image: tio.Image) -> SpatialMapping:
    """Return the mapping of one of ITK's linear transforms."""
    mapping = SpatialMapping(tuple(voxels(image).shape[1:]))
    mapping.add_matrix(_in_voxels(transform, _RAS_TO_LPS @ image["affine"]))
    return mapping


def interpolation_of(steps: Sequence[tio.Transform], image: tio.Image) -> str:
    """Return one interpolation for all the steps: the most elaborate one that any step asks for."""
    kinds = [s.image_interpolation if image["type"] == tio.INTENSITY else s.label_interpolation for s in steps]
    return max(kinds, key=lambda kind: (kind not in FAST_INTERPOLATIONS, kind == "linear"), default="nearest")


def pad_value(step: tio.Transform, image: tio.Image, channel: torch.Tensor, minimum: float | None = None) -> float:
    """Return the value that TorchIO pads this channel with. Pass the channel's `minimum` if it is known."""
    if type(step) is tio.Affine and image["type"] != tio.INTENSITY:
        return float(getattr(step, "default_pad_label", 0))
    method = step.default_pad_value if type(step) is tio.Affine else "minimum"
    if method == "minimum":
        return float(values_of(channel).min()) if minimum is None else minimum
    if method in ("mean", "otsu"):
        borders_mean = tio.transforms.augmentation.spatial.random_affine.get_borders_mean
        return float(borders_mean(sitk.GetImageFromArray(channel.numpy().T), filter_otsu=method == "otsu"))
    return float(method)


def _in_voxels(transform: sitk.Transform, to_world: Array) -> Array:
    origin, *units = (np.array(transform.TransformPoint(point)) for point in np.eye(4, 3, -1).tolist())
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = np.transpose(units - origin), origin
    return np.linalg.solve(to_world, matrix @ to_world)


def frame_of(image: tio.Image) -> sitk.Image:
    """Return an empty ITK image on an image's grid."""
    frame = sitk.Image(list(voxels(image).shape[1:]), sitk.sitkUInt8)
    origin, spacing, direction = get_sitk_metadata_from_ras_affine(image["affine"])
    frame.SetOrigin(origin)
    frame.SetSpacing(spacing)
    frame.SetDirection(direction)
    return frame


def _deformation(step: tio.ElasticDeformation, image: tio.Image, to_world: Array) -> Deformation:
    spline = step.get_bspline_transform(frame_of(image))
    step.parse_free_form_transform(spline, step.max_displacement)
    components = spline.GetCoefficientImages()
    grid = np.eye(4)
    grid[:3, :3] = np.reshape(components[0].GetDirection(), (3, 3)) * components[0].GetSpacing()
    grid[:3, 3] = components[0].GetOrigin()
    to_grid = np.linalg.solve(grid, to_world)[:3]
    control = np.stack([sitk.GetArrayFromImage(component).T for component in components], axis=-1)
    control = control @ np.linalg.inv(to_world[:3, :3]).T
    # ITK orders the grid's axes by the world's. The kernel is fastest when the last one follows the rows.
    order = np.argsort(np.abs(to_grid[:, 2]), kind="stable")
    return Deformation(np.ascontiguousarray(to_grid[order]), np.ascontiguousarray(control.transpose(*order, 3)))
