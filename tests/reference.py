"""The fused resampling in plain NumPy and SciPy, one point at a time through TorchIO's ITK transforms."""

import numpy as np
import torchio as tio
from scipy import ndimage


def source_coordinates(steps, image):
    """For each voxel of the patch `image`, where the steps fetch it from, in the patch's own indices."""
    frame = image.as_sitk(force_3d=True)
    points = np.indices(image.spatial_shape).reshape(3, -1).T.astype(float)
    for step in reversed(steps):
        if isinstance(step, tio.Flip):
            points[:, list(step.axes)] = (np.array(image.spatial_shape) - 1 - points)[:, list(step.axes)]
            continue
        itk = step.get_affine_transform(image) if isinstance(step, tio.Affine) else step.get_bspline_transform(frame)
        physical = map(frame.TransformContinuousIndexToPhysicalPoint, points.tolist())
        points = np.array([frame.TransformPhysicalPointToContinuousIndex(itk.TransformPoint(p)) for p in physical])
    return points.T.reshape(3, *image.spatial_shape)


def within(coordinates, shape, margin):
    last = np.reshape(shape, (3, 1, 1, 1)) - 1
    return (
        (coordinates >= np.minimum(margin, last / 2) - 1e-6)
        & (coordinates <= np.maximum(last - margin, last / 2) + 1e-6)
    ).all(0)


def resample(volume, coordinates, order, pad):
    """ITK's rule: a point within half a voxel of the volume is inside, and its edge continues."""
    values = ndimage.map_coordinates(volume.astype(float), coordinates, order=order, mode="nearest")
    return np.where(within(coordinates, volume.shape, -0.5), values, pad)
