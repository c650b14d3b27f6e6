"""The kernels of patchq/nnunet/kernels.py, in plain NumPy and SciPy."""

import numpy as np
from scipy import ndimage


def warp_image(source, matrix, size):
    return ndimage.affine_transform(source.astype(float), matrix, output_shape=size, order=1, mode="grid-constant")


def shares(label, interpolate):
    """Return the classes, and the share of each in every new voxel."""
    classes = np.unique(label)
    return classes, np.stack([interpolate((label == value).astype(float)) for value in classes])


def warp_shares(label, matrix, size, fill):
    classes, found = shares(label, lambda mask: warp_image(mask, matrix, size))
    return np.append(classes, fill), np.concatenate([found, 1 - found.sum(0, keepdims=True)])


def resize_shares(label, shape):
    zoom = np.divide(shape, label.shape)
    return shares(label, lambda mask: ndimage.zoom(mask, zoom, order=1, mode="nearest", grid_mode=True))


def shortfall(result, classes, found):
    """Return how far the share of each voxel's label is below the highest share there."""
    totals = {value: found[classes == value].sum(0) for value in classes}
    return np.max(list(totals.values()), axis=0) - sum(total * (result == value) for value, total in totals.items())


def filter_axes(source, indices, weights):
    for axis in range(3):
        source = np.moveaxis((np.moveaxis(source, axis, -1)[..., indices[axis]] * weights[axis]).sum(-1), -1, axis)
    return source


def moments(values):
    return values.mean(dtype=float), values.var(dtype=float) * len(values)


def place(source, start, flips, fill, size):
    padding = [(first, p - n - first) for first, n, p in zip(start, source.shape, size, strict=True)]
    return np.pad(np.flip(source, np.flatnonzero(flips)), padding, constant_values=fill)


def raise_scaled(values, zero, scale, exponent):
    return ((values.astype(float) - zero) * scale) ** exponent
