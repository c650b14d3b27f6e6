"""`TransformPlan`, which decides where each step of a dataset's transform runs.

The cache, the visits, `explain()` and the advice in `stats` all read the plan. No subject is read to make it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from patchq.data.subjects.base_dataset import BaseDataset
from patchq.transforms.fast import forms
from patchq.transforms.monai_steps import takes_dicts
from patchq.transforms.own_steps import FixedStep, SurroundedStep
from patchq.transforms.placement import PatchPlan, Placement, Where
from patchq.transforms.steps import (
    MarkedDeterministic,
    has_users_code,
    is_deterministic,
    is_random,
    leaf_steps,
    may_blur_labels,
    name_of,
    steps_of,
)


class Obstacle(NamedTuple):
    """The reason why a step cannot be cached, and so neither can any later step."""

    reason: str
    """The words that follow the step's name in a message."""
    could_be_marked: bool = False
    """Whether `cacheable` could remove the obstacle."""
    warning: str = ""
    """A warning, if the step cannot be cached although it is wrapped in `cacheable`."""


HashStep = Callable[[Any], Any]
"""Gives the cache's fingerprint of a deterministic step, or an `Obstacle` if the cache cannot see all of the step."""


class Prefix(NamedTuple):
    """The first steps of a transform, up to the first one that cannot be cached."""

    steps: list[Any]
    fingerprints: list[Any]
    obstacle: Obstacle | None

    @property
    def warning(self) -> str:
        return "" if self.obstacle is None else self.obstacle.warning


@dataclass(frozen=True, eq=False)
class TransformPlan:
    """For each step: whether it is cached, run on the whole volume, deferred or run on the patch, and why.

    Each part of the plan is worked out when it is first needed.
    """

    base: BaseDataset
    patch_plan: PatchPlan | None
    """It is None if the caller takes whole volumes, as `predict` does."""
    has_cache: bool
    hash_step: HashStep
    changing: Container[int] = ()
    """The `id` of each step whose state keeps changing."""

    @functools.cached_property
    def steps(self) -> list[Any]:
        """The steps that patchq runs. A dataset with its own `__getitem__` runs its steps itself."""
        return steps_of(self.base.transform) if self.base.stock else []

    @functools.cached_property
    def prefix(self) -> Prefix:
        """The steps that are cached if there is a cache."""
        fingerprints: list[Any] = []
        for step in self.steps:
            if is_random(step):
                found = Obstacle("is random")
            elif id(step) in self.changing:
                found = Obstacle("keeps changing")
            elif not is_deterministic(step):
                found = Obstacle("cannot be cached: it is not known to be deterministic", could_be_marked=True)
            elif not isinstance(found := self.hash_step(step), Obstacle):
                fingerprints.append(found)
                continue
            return Prefix(self.steps[: len(fingerprints)], fingerprints, found)
        return Prefix(self.steps, fingerprints, None)

    @functools.cached_property
    def deterministic(self) -> int:
        """The number of steps before the first one that may be random. A cache could end after any of them."""
        return next((number for number, step in enumerate(self.steps) if not is_deterministic(step)), len(self.steps))

    @functools.cached_property
    def steps_that_see_nans(self) -> int:
        """The number of steps that see a file's NaNs. The user's own do, since they may be there to replace them."""
        return self._up_to_the_last(has_users_code)

    @functools.cached_property
    def steps_that_may_blur(self) -> int:
        """The number of steps up to the last one that may mix a label's classes."""
        return self._up_to_the_last(may_blur_labels)

    def placements(self) -> Iterator[Placement]:
        """Yield the place of each step of the dataset's transform. `patch_plan` has those of the patch transform."""
        if not self.base.stock:
            reason = "the dataset's own code loads and transforms each subject"
            yield Placement(self.base.getter_name, Where.IN_TORCHIO, reason)
        defers = self.patch_plan is not None and self.patch_plan.lets_steps_wait
        parts = [(number, part) for number, step in enumerate(self.steps) for part in leaf_steps(step)]
        for place, (number, part) in enumerate(parts):
            if self.has_cache and number < len(self.prefix.steps):
                why = "it is marked cacheable()" if isinstance(part, MarkedDeterministic) else "it is deterministic"
                yield Placement(name_of(part), Where.CACHED, why)
                continue
            where, reasons = Where.WHOLE, [self._why_not_cached(number)]
            if (fault := _why_in_torchio(part)) is not None:
                where, reasons = Where.IN_TORCHIO, [*reasons, fault]
            elif forms.only_saves_a_copy(part):
                reasons.append("TorchIO's code runs without its copy of the subject")
            elif defers and all(forms.can_wait(later) for _, later in parts[place:]):
                where = Where.DEFERRED
            yield Placement(name_of(part), where, "; ".join(reasons))

    def about_cache(self) -> tuple[bool, str]:
        """Return whether the user could have more cached, and a message about what is cached."""
        if not self.base.stock:
            return True, (
                f"Nothing is cached: {type(self.base.dataset).__name__} has its own __getitem__, which the cache would "
                "bypass. Move its work into the transform of a tio.SubjectsDataset, wrapped in patchq.cacheable()."
            )
        cached, obstacle = ", ".join(map(name_of, self.prefix.steps)), self.prefix.obstacle
        text = f"Caching the volumes after {cached}." if cached else "Caching the volumes as they are read."
        if obstacle is None:
            return False, text
        text += f" {self._why_the_prefix_ends(obstacle)}, so it and what follows run at every visit."
        fix = " If it is deterministic, wrap it in patchq.cacheable()." if obstacle.could_be_marked else ""
        return obstacle.could_be_marked, text + fix

    def remedies(self) -> Iterator[tuple[str, str]]:
        """Yield each step's name, with advice that makes it cheaper and keeps the kind of patch, or with ""."""
        if not self.base.stock:
            yield (
                self.base.getter_name,
                "Move its work into the transform of a tio.SubjectsDataset, which has fast forms.",
            )
        for number, step in enumerate(self.steps):
            remedy = self._remedy(number)
            yield from ((name_of(part), remedy) for part in (step, *leaf_steps(step)))

    def _remedy(self, number: int) -> str:
        if number < self.deterministic:
            return "" if self.has_cache else "Set cache_dir, so that it runs once for each subject."
        if number == self.deterministic and not is_random(self.steps[number]):
            also = "" if self.has_cache else " and set cache_dir"
            return f"If it is deterministic, wrap it in patchq.cacheable(){also}."
        if self.patch_plan is not None and self.patch_plan.could_begin_with(self.steps[number:]):
            return "If each patch may have a draw of its own, move it and what follows to the start of patch_transform."
        return ""

    def _why_not_cached(self, number: int) -> str:
        step, first_uncached = self.steps[number], len(self.prefix.steps)
        if (obstacle := self.prefix.obstacle) is None or number < first_uncached:
            return "cache_dir is not set"
        if is_random(step):
            return "it is random" if leaf_steps(step) == [step] else f"it is in a random {name_of(step)}"
        if number == first_uncached:
            return self._why_the_prefix_ends(obstacle)
        return f"it comes after {name_of(self.steps[first_uncached])}"

    def _why_the_prefix_ends(self, obstacle: Obstacle) -> str:
        return f"{name_of(self.steps[len(self.prefix.steps)])} {obstacle.reason}"

    def _up_to_the_last(self, is_wanted: Callable[[Any], bool]) -> int:
        return max((count for count, step in enumerate(self.steps, 1) if is_wanted(step)), default=0)


def _why_in_torchio(step: Any) -> str | None:
    if takes_dicts(step):
        return "it is MONAI's"
    return None if isinstance(step, FixedStep | SurroundedStep) else forms.why_no_fast_form(step, on_patch=False)
