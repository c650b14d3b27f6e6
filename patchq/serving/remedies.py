"""Advice on making each step of a dataset's transform cheaper, without changing the kind of patch that it gives."""

from __future__ import annotations

from collections.abc import Iterator

from patchq.data.subjects.base_dataset import BaseDataset
from patchq.patches.maker import PatchMaker
from patchq.transforms.plan import can_move_to_patches
from patchq.transforms.steps import is_deterministic, is_random, leaf_steps, name_of, steps_of


def remedies(maker: PatchMaker) -> dict[str, str]:
    """Return a sentence of advice for each step that has one, by the step's name in `stats`."""
    found: dict[str, set[str]] = {}
    for base in maker.source.catalogue.distinct_bases():
        for name, remedy in _of_dataset(base, maker):
            found.setdefault(name, set()).add(remedy)
    # Steps of one name are timed as one, so a remedy must hold for all of them.
    return {name: remedy for name, (remedy, *others) in found.items() if remedy and not others}


def _of_dataset(base: BaseDataset, maker: PatchMaker) -> Iterator[tuple[str, str]]:
    if not base.stock:
        yield base.getter_name, "Move its work into the transform of a tio.SubjectsDataset, which has fast forms."
        return
    steps, has_cache = steps_of(base.transform), maker.source.cache is not None
    fixed = next((number for number, step in enumerate(steps) if not is_deterministic(step)), len(steps))
    for number, step in enumerate(steps):
        remedy = ""
        if number < fixed:
            remedy = "" if has_cache else "Set cache_dir, so that it runs once for each subject."
        elif number == fixed and not is_random(step):
            remedy = (
                f"If it is deterministic, wrap it in patchq.cacheable(){'' if has_cache else ' and set cache_dir'}."
            )
        elif maker.rule is not None and can_move_to_patches(steps[number:], maker.patch_transform):
            remedy = (
                "If each patch may have a draw of its own, move it and what follows to the start of patch_transform."
            )
        for part in (step, *leaf_steps(step)):
            yield name_of(part), remedy
