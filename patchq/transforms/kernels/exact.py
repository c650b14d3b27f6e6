"""Deterministic steps that are bit-identical to TorchIO: the same operations in the same order, with fewer copies.

Each takes (C, W, H, D) voxels and does not change them. It returns None in a case where TorchIO raises or warns.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from patchq.core.voxels import Array, contiguous, empty, is_finite, run_starts

_PERCENTILES = np.array([1, *range(10, 100, 10), 99], float)
_LANDMARKS = [0, 1, 2, 4, 5, 6, 7, 8, 10, 11, 12]  # TorchIO stores the quartiles too, and does not use them.
_PART = 1 << 15


class _Sorted(np.ndarray[Any, Any]):
    """Sorted values. `np.percentile` need not partition them, and still does its own arithmetic, so its bits match."""

    def partition(self, *_: Any, **__: Any) -> None:
        """Do nothing, since the values are sorted already."""


def standardised(data: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor | None:
    """Subtract the mean and divide by the standard deviation, both of the voxels under `mask` or of all voxels."""
    floats = _as_floats(data)
    # torch would list the coordinates of every voxel under the mask first.
    values = floats.view(-1) if mask is None else torch.from_numpy(floats.numpy()[mask.numpy()])
    mean, deviation = values.mean(), values.std()
    if deviation == 0:
        return None
    return floats.sub_(mean).div_(deviation)


def rescaled(data: torch.Tensor, low: float, high: float) -> torch.Tensor | None:
    """Map the voxels linearly, so that their minimum becomes `low` and their maximum becomes `high`."""
    floats = _as_floats(data).numpy()
    least, most = floats.min(), floats.max()
    if not 0 < float(most) - float(least) < float(np.finfo(np.float32).max):
        return None
    floats -= least
    floats /= most - least
    floats *= high - low
    floats += low
    return torch.from_numpy(floats)


def equalised(data: torch.Tensor, mask: torch.Tensor | None, landmarks: Array) -> torch.Tensor | None:
    """Map the voxels piecewise, so that the percentiles under `mask`, or of all voxels, become the `landmarks`."""
    floats = _as_floats(data).numpy()
    flat = floats.reshape(-1)
    values = flat.copy() if mask is None else floats[mask.numpy()]
    if not len(values) or not is_finite(torch.from_numpy(floats)):
        return None
    values.sort()  # NumPy sorts faster than it selects this many ranks.
    edges = np.asarray(np.percentile(values.view(_Sorted), _PERCENTILES, overwrite_input=True))
    targets = landmarks[_LANDMARKS]
    widths = np.diff(edges)
    widths[widths < 1e-5] = np.inf
    slopes = (np.diff(targets) / widths).astype(float)
    intercepts = (targets[:-1] - slopes * edges[:-1]).astype(float)
    for part in np.array_split(flat, 1 + len(flat) // _PART):
        doubles, pieces = part.astype(float), np.zeros(len(part), np.uint8)
        for edge in edges[1:-1]:
            pieces += (doubles >= edge).view(np.uint8)
        index = pieces.astype(np.intp)
        part[:] = slopes.take(index) * doubles + intercepts.take(index)
    return torch.from_numpy(floats)


class Runs(NamedTuple):
    """A label as runs of equal voxels, which are far fewer than the voxels."""

    values: torch.Tensor
    """Each of its values once, as (1, 1, 1, n) voxels."""
    which: Array
    lengths: Array
    shape: torch.Size

    @classmethod
    def of(cls, label: torch.Tensor) -> Runs:
        flat = contiguous(label).numpy().reshape(-1)
        bits = flat.view(f"u{flat.itemsize}")  # So -0 stays apart from 0, and a NaN equals itself.
        starts = run_starts(bits)
        distinct = np.unique(firsts := bits[starts])
        values = torch.from_numpy(distinct.view(flat.dtype)).view(1, 1, 1, -1)
        return cls(values, distinct.searchsorted(firsts), np.diff(starts, append=len(flat)), label.shape)

    def with_values(self, values: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(values.numpy().take(self.which).repeat(self.lengths)).view(self.shape)


def one_hot_channels(data: torch.Tensor, classes: int) -> int | None:
    """Return the number of channels that `one_hot` gives this label. With -1 classes, it is as many as needed."""
    least, most = (float(bound) for bound in torch.aminmax(data))
    if len(data) > 1 or not 0 <= least <= most < (math.inf if classes == -1 else classes):
        return None
    return max(classes, int(most) + 1)


def one_hot(data: torch.Tensor, classes: int) -> torch.Tensor:
    """Return a label with one channel for each class, in the label's dtype."""
    (labels,) = data.numpy()
    whole = np.trunc(labels) if labels.dtype.kind == "f" else labels
    result = np.zeros((classes, *whole.shape), labels.dtype)
    for value in range(int(whole.min()), int(whole.max()) + 1):
        np.equal(whole, value, out=result[value], casting="unsafe")
    return torch.from_numpy(result)


def _as_floats(data: torch.Tensor) -> torch.Tensor:
    """Return a contiguous float32 copy."""
    return empty(data.shape, torch.float32).copy_(contiguous(data))
