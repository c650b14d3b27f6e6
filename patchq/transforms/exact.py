"""Deterministic steps that give TorchIO's very bits: the same operations in the same order, on fewer copies.

Each takes (C, W, H, D) voxels and leaves them alone. None stands for a case that TorchIO raises or warns of.
"""

from __future__ import annotations

import math

import numpy as np
import torch

from patchq.voxels import contiguous, empty


def standardised(data: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor | None:
    """Less the mean and over the deviation of the voxels under `mask`, or of all."""
    floats = _as_floats(data)
    # torch would list the coordinates of every voxel under the mask first.
    values = floats.view(-1) if mask is None else torch.from_numpy(floats.numpy()[mask.numpy()])
    mean, deviation = values.mean(), values.std()
    if deviation == 0:
        return None
    return floats.sub_(mean).div_(deviation)


def rescaled(data: torch.Tensor, low: float, high: float) -> torch.Tensor | None:
    """Stretched from its own minimum and maximum to `low` and `high`."""
    floats = _as_floats(data).numpy()
    least, most = floats.min(), floats.max()
    if not 0 < float(most) - float(least) < float(np.finfo(np.float32).max):
        return None
    floats -= least
    floats /= most - least
    floats *= high - low
    floats += low
    return torch.from_numpy(floats)


def one_hot(data: torch.Tensor, classes: int) -> torch.Tensor | None:
    """A channel for each class, in the label's dtype. With -1 classes, as many as the label needs."""
    labels = contiguous(data).numpy()
    least, most = float(labels.min()), float(labels.max())
    if len(labels) > 1 or not 0 <= least <= most < (math.inf if classes == -1 else classes):
        return None
    whole = np.trunc(labels[0]) if labels.dtype.kind == "f" else labels[0]
    result = np.zeros((max(classes, int(most) + 1), *whole.shape), labels.dtype)
    for value in range(int(least), int(most) + 1):
        np.equal(whole, value, out=result[value], casting="unsafe")
    return torch.from_numpy(result)


def _as_floats(data: torch.Tensor) -> torch.Tensor:
    """A contiguous float32 copy."""
    return empty(data.shape, torch.float32).copy_(contiguous(data))
