"""Find and count the classes of a label map."""

from __future__ import annotations

from collections import Counter

import numpy as np

from patchq.core.voxels import Array, Voxels, run_starts, values_of
from patchq.data.files.stores.array_reader import pieces_of

_MOST_CLASSES = 1 << 16


def classes_of(labels: Array) -> Array:
    """Round a label to whole classes. An interpolated label has fractional values at its edges."""
    return np.rint(np.nan_to_num(labels, posinf=0)) if labels.dtype.kind == "f" else labels


def classes_in(label: Voxels) -> dict[int, int]:
    """Return the number of voxels in each class. Return nothing if there are too many classes."""
    total: Counter[int] = Counter()
    for piece in pieces_of(label):
        total.update(counts := class_counts(values_of(piece)))
        if len(total) > _MOST_CLASSES or not (counts or len(piece) > 1):
            return {}
    return dict(total)


def class_counts(label: Array) -> dict[int, int]:
    if len(label) > 1:
        return {n: count for n, channel in enumerate(label) if (count := int(np.count_nonzero(channel >= 0.5)))}
    flat = classes_of(label).ravel("K")
    # Labels come in long runs, which are far fewer than the voxels.
    starts = run_starts(flat)
    values, which = np.unique(flat[starts], return_inverse=True)
    counts = np.bincount(which, np.diff(starts, append=len(flat)))
    return dict(zip(map(int, values), map(int, counts), strict=True)) if len(values) <= _MOST_CLASSES else {}
