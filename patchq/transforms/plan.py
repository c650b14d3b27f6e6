"""Work out where each step of a transform will run, without reading a subject."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torchio as tio

from patchq.transforms.fast.drawing import can_be_fused
from patchq.transforms.own_steps import reads_surroundings
from patchq.transforms.steps import children_of, is_container, leaf_steps, name_of

_FLIPS = (tio.RandomFlip, tio.Flip)
_ALIKE_ON_PATCHES = (tio.RandomFlip, tio.RandomAffine, tio.RandomNoise, tio.RandomGamma)


def with_first_unfused_step(transform: Any, end: Any = None, earlier: Any = None) -> Iterator[tuple[Any, Any]]:
    """Yield each step of a patch transform, with the first earlier step that it cannot be fused with, or None."""
    if not is_container(transform):
        yield transform, earlier if reads_surroundings(transform) else end
        return
    for child in children_of(transform):
        yield from with_first_unfused_step(child, end, earlier)
        if end is None and type(transform) is tio.Compose:  # The children of a OneOf never follow each other.
            end = next((part for part in leaf_steps(child) if not can_be_fused(part)), None)
            earlier = earlier or next(iter(leaf_steps(child)), None)


def can_see_volume(step: Any) -> bool:
    """Tell whether a step reads the volume around the patch, if it comes early enough."""
    return can_be_fused(step) or reads_surroundings(step)


def late_step_warnings(patch_transform: Any) -> Iterator[str]:
    """Yield a warning for each resampling that comes too late to see the volume around the patch."""
    for part, end in with_first_unfused_step(patch_transform):
        if end is not None and can_see_volume(part) and type(part) not in _FLIPS:
            fix = f"Put the spatial steps before {name_of(end)}, or leave them in the dataset's transform."
            if reads_surroundings(part) or reads_surroundings(end):
                fix = f"{name_of(part if reads_surroundings(part) else end)} must be the first and only spatial step."
            yield (
                f"{name_of(part)} comes after {name_of(end)} in patch_transform, so it sees only the bare patch and "
                f"pads its borders. {fix}"
            )


def can_move_to_patches(steps: Sequence[Any], patch_transform: Any) -> bool:
    """Tell whether these steps would have a similar effect at the start of `patch_transform`, with no padding."""
    if not all(type(part) in _ALIKE_ON_PATCHES for step in steps for part in leaf_steps(step)):
        return False
    return not any(late_step_warnings(tio.Compose([*steps] if patch_transform is None else [*steps, patch_transform])))
