"""Keep the plans of a catalogue's transforms up to date, since the user may change a transform in place."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from patchq.data.datasets.catalogue import Catalogue
from patchq.data.subjects.base_dataset import BaseDataset
from patchq.plan.visits import Visit
from patchq.transforms.fast.forms import version_warnings
from patchq.transforms.placement import PatchPlan
from patchq.transforms.plan import HashStep, TransformPlan
from patchq.transforms.steps import leaf_steps, name_of, steps_of


@dataclass
class _Known:
    """One dataset's latest plan."""

    plan: TransformPlan
    epoch: int
    changed: set[int] = field(default_factory=set)
    """The cached steps that have changed since the last epoch that found them unchanged."""
    is_due: bool = False
    """Whether the transform may have changed since the plan was made."""


class PlanWatch:
    """Gives each visit its `TransformPlan`. It stops caching a step that keeps changing, which would fill the disk."""

    def __init__(
        self,
        catalogue: Catalogue,
        has_cache: bool,
        hash_step: HashStep,
        patch_plan: PatchPlan | None = None,
        changing: Iterable[Any] = (),
    ) -> None:
        self._catalogue, self._has_cache, self._hash_step, self._patch_plan = (
            catalogue,
            has_cache,
            hash_step,
            patch_plan,
        )
        self._changing = {id(step): step for step in changing}
        self._known: dict[int, _Known] = {}
        self.warnings = list(map(_keeps_changing, self._changing.values()))

    def __reduce__(self) -> tuple[Any, ...]:
        return PlanWatch, (
            self._catalogue,
            self._has_cache,
            self._hash_step,
            self._patch_plan,
            [*self._changing.values()],
        )

    def reread(self, patch_plan: PatchPlan) -> None:
        """Make each plan again when it is next needed."""
        self._patch_plan = patch_plan
        for known in self._known.values():
            known.is_due = True

    def review(self, epoch: int) -> None:
        """Look at the transforms before new workers get them. Only this process can see that one keeps changing."""
        for base in self._catalogue.bases.values() if self._has_cache else ():
            self._renew(base, epoch)

    def begin(self, visit: Visit) -> TransformPlan:
        """Return the plan for a visit that is about to be loaded, with the steps that the transform has now.

        Without a cache a plan costs little, so each visit gets a new one. With a cache it costs a hash of each step.
        """
        if not self._has_cache:
            return self.of(visit, again=True)
        plan = self.of(visit)
        has_other_steps = plan.base.stock and _ids(plan.steps) != _ids(steps_of(plan.base.transform))
        return self.of(visit, again=True) if has_other_steps else plan

    def of(self, visit: Visit, *, again: bool = False) -> TransformPlan:
        """Return a visit's plan. It is made once an epoch, and `again` before anything is stored under its key."""
        base, _ = self._catalogue.locate(visit.subject)
        known = self._known.get(id(base))
        if again or known is None or known.is_due or known.epoch != visit.epoch:
            known = self._renew(base, visit.epoch)
        return known.plan

    def epoch_of(self, visit: Visit) -> int:
        """Return the epoch that the plan of a visit's dataset was last made for, or else the visit's own."""
        known = self._known.get(id(self._catalogue.locate(visit.subject)[0]))
        return visit.epoch if known is None else known.epoch

    def new(self, base: BaseDataset) -> TransformPlan:
        return TransformPlan(base, self._patch_plan, self._has_cache, self._hash_step, self._changing)

    def distinct(self) -> list[TransformPlan]:
        """Return a new plan for each different transform."""
        return list(map(self.new, self._catalogue.distinct_bases()))

    def remedies(self) -> dict[str, str]:
        """Return a sentence of advice for each step that has one, by the step's name in `stats`."""
        found = defaultdict(set)
        for name, remedy in (pair for plan in self.distinct() for pair in plan.remedies()):
            found[name].add(remedy)
        # Steps of one name are timed as one, so a remedy must hold for all of them.
        return {name: remedy for name, (remedy, *others) in found.items() if remedy and not others}

    def about_cache(self) -> Iterator[tuple[int, str]]:
        """Yield a log level and a message about what is cached of each transform."""
        for could_be_more, message in (plan.about_cache() for plan in self.distinct() if self._has_cache):
            yield logging.WARNING if could_be_more else logging.INFO, message

    def about_torchio(self) -> Iterator[str]:
        """Yield a warning if TorchIO's version keeps any step from its fast form."""
        on_volumes = [part for plan in self.distinct() for step in plan.steps for part in leaf_steps(step)]
        return version_warnings(on_volumes, [] if self._patch_plan is None else self._patch_plan.unfused_steps())

    def _renew(self, base: BaseDataset, epoch: int) -> _Known:
        before, new = self._known.get(id(base)), _Known(self.new(base), epoch)
        if self._has_cache:
            self._note_changes(before or new, new)
        self._known[id(base)] = new
        return new

    def _note_changes(self, before: _Known, new: _Known) -> None:
        """Compare two plans' cached steps. A step that has changed twice in a row is no longer cached."""
        old_digests, digests = _digests(before.plan), _digests(new.plan)
        changed = {key for key in digests.keys() & old_digests.keys() if digests[key] != old_digests[key]}
        recent = before.changed if new.epoch <= before.epoch + 1 else set()  # No step changed in the epochs between.
        if twice := {id(step): step for step in new.plan.prefix.steps if id(step) in changed & recent}:
            self._changing |= twice
            self.warnings += map(_keeps_changing, twice.values())
            new.plan = self.new(new.plan.base)
        if (warning := new.plan.prefix.warning) not in ("", *self.warnings):
            self.warnings.append(warning)
        new.changed = changed | (recent if new.epoch == before.epoch else set())


def _ids(steps: list[Any]) -> list[int]:
    return list(map(id, steps))


def _digests(plan: TransformPlan) -> dict[int, str]:
    return {id(step): one.digest() for step, one in zip(plan.prefix.steps, plan.prefix.fingerprints, strict=True)}


def _keeps_changing(step: Any) -> str:
    return (
        f"{name_of(step)} is no longer cached, since its state keeps changing and each change would store the dataset "
        "again. If it is a method of a model, move it to a function or an object that holds only its own parameters."
    )
