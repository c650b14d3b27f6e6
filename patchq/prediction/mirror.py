"""The axes that `predict` flips, which are numbers or anatomical names."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from nibabel.orientations import io_orientation

from patchq.core.errors import ArgumentError, whole_number
from patchq.core.voxels import Array

_WORLD_AXES = {"L": 0, "R": 0, "P": 1, "A": 1, "I": 2, "S": 2}
_TOP_AND_BOTTOM = ("T", "B")  # TorchIO's names for the second axis of a picture.


def checked_axes(mirror: Any) -> list[int | str]:
    """Check a user's `mirror`. A name counts by its first letter, as in `tio.RandomFlip`."""
    axes: list[int | str] = []
    for axis in mirror if isinstance(mirror, Iterable) and not isinstance(mirror, str) else [mirror]:
        if not isinstance(axis, str):
            axes.append(whole_number("An axis in mirror", axis, 0, 2))
        elif (letter := axis[:1].upper()) in (*_WORLD_AXES, *_TOP_AND_BOTTOM):
            axes.append(letter if letter in _WORLD_AXES else 1)
        else:
            raise ArgumentError(f"An axis in mirror must be 0, 1, 2, 'LR', 'AP' or 'IS', not {axis!r}.")
    return axes


def spatial_axes(axes: Sequence[int | str], affine: Array) -> list[int]:
    """Return the numbers that `checked_axes` have in a volume with this affine."""
    world_axes = io_orientation(affine)[:, 0].tolist() if any(isinstance(axis, str) for axis in axes) else []
    return sorted({world_axes.index(_WORLD_AXES[axis]) if isinstance(axis, str) else axis for axis in axes})
