"""The places where a step can run, and the place of each step of a patch transform."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torchio as tio

from patchq.transforms.fast.drawing import can_be_fused
from patchq.transforms.monai_views import viewing_steps
from patchq.transforms.own_steps import reads_surroundings
from patchq.transforms.restoring import transforms_in
from patchq.transforms.steps import (
    children_of,
    has_users_code,
    is_container,
    leaf_steps,
    may_blur_labels,
    name_of,
    steps_of,
)

_FLIPS = (tio.RandomFlip, tio.Flip)
_ALIKE_ON_PATCHES = (tio.RandomFlip, tio.RandomAffine, tio.RandomNoise, tio.RandomGamma)


class Where(enum.Enum):
    """The places where a step can run."""

    CACHED = enum.auto()
    """On the whole volume, once. Its result is read from the cache."""
    IN_TORCHIO = enum.auto()
    """On the whole volume at every visit, as it is."""
    WHOLE = enum.auto()
    """On the whole volume at every visit, through its fast form."""
    DEFERRED = enum.auto()
    """It is drawn for the whole volume. It is computed only inside the patches, if they have fewer voxels."""
    FUSED = enum.auto()
    """On each patch, in one resampling that reads the volume around the patch."""
    BARE_PATCH = enum.auto()
    """On each patch, with nothing around it."""


class Placement(NamedTuple):
    """One step, where it runs, and the reason."""

    name: str
    where: Where
    reason: str


class PatchPlan:
    """What a queue does with a volume after the dataset's transform: it samples patches, and may transform them."""

    def __init__(self, transform: Any, knows_sampler: bool) -> None:
        self.transform = transform
        self.knows_sampler = knows_sampler
        """Whether patchq places the patches itself. A user's own sampler is called, and needs the whole volume."""
        self.torchios_steps = transforms_in(transform)
        self.has_users_code, self.may_blur_labels = has_users_code(transform), may_blur_labels(transform)
        self.viewing_steps = viewing_steps(transform)

    @property
    def lets_steps_wait(self) -> bool:
        """Whether the dataset's steps may be deferred. A user's sampler and a patch transform need the whole volume."""
        return self.knows_sampler and self.transform is None

    @functools.cached_property
    def reads_only_the_patch(self) -> bool:
        """Whether patchq cuts each patch, and no step needs the volume around it."""
        steps = leaf_steps(self.transform)
        return self.knows_sampler and all(type(step) in _FLIPS or not _can_see_volume(step) for step in steps)

    @property
    def reads_its_own_voxels(self) -> bool:
        """Whether the first step cuts its patch from the volume itself, so that none must be cut for it."""
        return any(map(reads_surroundings, steps_of(self.transform)[:1]))

    def placements(self) -> Iterator[Placement]:
        for step, end in () if self.transform is None else _with_first_unfused_step(self.transform):
            if not _can_see_volume(step):
                where, reason = Where.BARE_PATCH, "only TorchIO's own flips, affine and elastic steps are fused"
            elif end is not None:
                where, reason = Where.BARE_PATCH, f"it comes after {name_of(end)}"
            else:
                proviso = "" if self.knows_sampler else ", if the sampler gives plain crops"
                where, reason = Where.FUSED, f"it is a leading spatial step, and sees the volume around it{proviso}"
            yield Placement(name_of(step), where, reason)

    def unfused_steps(self) -> list[Any]:
        steps = _with_first_unfused_step(self.transform)
        return [step for step, end in steps if end is not None or not can_be_fused(step)]

    def late_step_warnings(self) -> Iterator[str]:
        """Yield a warning for each resampling that comes too late to see the volume around the patch."""
        for step, end in _late_steps(self.transform):
            fix = f"Put the spatial steps before {name_of(end)}, or leave them in the dataset's transform."
            if reads_surroundings(step) or reads_surroundings(end):
                fix = f"{name_of(step if reads_surroundings(step) else end)} must be the first and only spatial step."
            yield (
                f"{name_of(step)} comes after {name_of(end)} in patch_transform, so it sees only the bare patch and "
                f"pads its borders. {fix}"
            )

    def could_begin_with(self, steps: Sequence[Any]) -> bool:
        """Tell whether these steps would have a similar effect at the start of the patch transform, with no padding."""
        are_alike = all(type(part) in _ALIKE_ON_PATCHES for step in steps for part in leaf_steps(step))
        joined = [*steps] if self.transform is None else [*steps, self.transform]
        return self.knows_sampler and are_alike and not _late_steps(tio.Compose(joined))


def _with_first_unfused_step(transform: Any, end: Any = None, earlier: Any = None) -> Iterator[tuple[Any, Any]]:
    """Yield each step of a patch transform, with the first earlier step that it cannot be fused with, or None."""
    if not is_container(transform):
        yield transform, earlier if reads_surroundings(transform) else end
        return
    for child in children_of(transform):
        yield from _with_first_unfused_step(child, end, earlier)
        if end is None and type(transform) is tio.Compose:  # The children of a OneOf never follow each other.
            end = next((part for part in leaf_steps(child) if not can_be_fused(part)), None)
            earlier = earlier or next(iter(leaf_steps(child)), None)


def _can_see_volume(step: Any) -> bool:
    """Tell whether a step reads the volume around the patch, if it comes early enough."""
    return can_be_fused(step) or reads_surroundings(step)


def _late_steps(transform: Any) -> list[tuple[Any, Any]]:
    steps = _with_first_unfused_step(transform)
    return [
        (step, end) for step, end in steps if end is not None and _can_see_volume(step) and type(step) not in _FLIPS
    ]
