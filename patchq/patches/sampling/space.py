"""Check that a volume's images lie in one space, and that a patch fits in them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from patchq.core.errors import ArgumentError, SubjectError, error_like
from patchq.core.grids import is_same_grid
from patchq.core.records import Volume
from patchq.core.voxels import Triple, dimensions
from patchq.data.subjects.convert import in_same_space
from patchq.patches.sampling.centres import Uniform
from patchq.patches.sampling.mismatch import explain_mismatch


def patch_size_of(value: Any) -> Triple:
    """Check a user's `patch_size`, and return it as three ints."""
    sizes = np.ravel(np.array(value, object)).tolist()
    if len(sizes) not in (1, 3) or not all(hasattr(n, "__index__") and 0 < n < 1 << 16 for n in sizes):
        raise ArgumentError(
            f"patch_size must be one integer or three, from 1 to 65535, not {value!r}. "
            "For 2D slices, give a third size of 1."
        )
    i, j, k = map(int, sizes * (3 // len(sizes)))
    return i, j, k


def common_shape(volume: Volume) -> tuple[int, ...]:
    """Return a volume's spatial shape. Raise an error unless its images lie in one space, by TorchIO's tolerances."""
    (first_name, first), *others = volume.metadata.images.items()
    shape = first.shape[1:]
    for name, image in others:
        is_same = image.affine.tobytes() == first.affine.tobytes()
        if image.shape[1:] != shape or not (is_same or in_same_space(first, image)):
            raise SubjectError(explain_mismatch(volume, first_name, name))
    return shape


def require_same_grid(volume: Volume, names: Sequence[str]) -> None:
    """Raise an error unless these images exist, and their voxels lie in the same places."""
    images = volume.metadata.images
    for name in names:
        if name not in images:
            raise error_like(SubjectError, KeyError, f"It has no image {name!r}, only {list(images)}. Set image_name.")
        if not is_same_grid(images[names[0]].grid, images[name].grid):
            raise SubjectError(explain_mismatch(volume, names[0], name))


def require_fit(rule: Uniform, shape: Sequence[int]) -> None:
    if rule.pad_value is None and any(n < p for n, p in zip(shape, rule.size, strict=True)):
        raise SubjectError(
            f"It is {dimensions(shape)}, smaller than the {dimensions(rule.size)} patch. "
            "Use patchq.ForegroundSampler, which pads, or add tio.CropOrPad to the transform."
        )
