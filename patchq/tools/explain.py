"""Explain where each step of the transforms runs, and why."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from patchq.core.pickles import held_in_pickles
from patchq.core.stats import text_table
from patchq.data.subjects.base_dataset import BaseDataset
from patchq.patches.maker import PatchMaker
from patchq.transforms.fast.forms import only_saves_a_copy, why_no_fast_form
from patchq.transforms.monai_steps import takes_dicts
from patchq.transforms.own_steps import FixedStep, SurroundedStep
from patchq.transforms.plan import can_see_volume, with_first_unfused_step
from patchq.transforms.steps import MarkedDeterministic, is_random, leaf_steps, name_of, steps_of
from patchq.volumes.cache.keys.prefix import CachedPrefix
from patchq.volumes.stores import stored_images, why_read_whole


@held_in_pickles
class Row(NamedTuple):
    """One step, where it runs, and the reason."""

    step: str
    where: str
    reason: str


@held_in_pickles
class Explanation(tuple[Row, ...]):
    """The rows of all steps, in the order in which the steps run. It prints as a table."""

    def __str__(self) -> str:
        return text_table(["Step", "Where", "Why"], self) or "There are no transforms."

    __repr__ = __str__


def explain(maker: PatchMaker) -> Explanation:
    bases, has_cache = maker.source.catalogue.distinct_bases(), maker.source.cache is not None
    on_volumes = [row for base in bases for row in _on_volumes(base, has_cache)]
    return Explanation(
        [*dict.fromkeys(_on_stores(maker)), *on_volumes, *(() if maker.patch_transform is None else _on_patches(maker))]
    )


def _on_stores(maker: PatchMaker) -> Iterator[Row]:
    catalogue = maker.source.catalogue
    for index, subject in enumerate(catalogue.subjects):
        if stored_images(subject):
            reason = why_read_whole(subject, catalogue.locate(index)[0], knows_sampler=maker.rule is not None)
            yield Row("ArrayReader", "volume" if reason else "boxes", reason or "only the patches' voxels are read")


def _on_volumes(base: BaseDataset, has_cache: bool) -> Iterator[Row]:
    if not base.stock:
        yield Row(base.getter_name, "volume, in TorchIO", "the dataset's own code loads and transforms each subject")
        return
    steps = steps_of(base.transform)
    prefix = CachedPrefix.of(steps)
    for number, step in enumerate(steps):
        for part in leaf_steps(step):
            if number < len(prefix.steps) and has_cache:
                why = "it is marked cacheable()" if isinstance(part, MarkedDeterministic) else "it is deterministic"
                yield Row(name_of(part), "cached", why)
                continue
            fault = None if isinstance(part, FixedStep | SurroundedStep) else why_no_fast_form(part, on_patch=False)
            fault = "it is MONAI's" if takes_dicts(part) else fault
            reasons = [_why_not_cached(steps, number, prefix), fault]
            if fault is None and only_saves_a_copy(part):
                reasons.append("TorchIO's code runs without its copy of the subject")
            where = "volume, fast" if fault is None else "volume, in TorchIO"
            yield Row(name_of(part), where, "; ".join(filter(None, reasons)))


def _why_not_cached(steps: list[Any], number: int, prefix: CachedPrefix) -> str:
    if number < len(prefix.steps):
        return "cache_dir is not set"
    if is_random(steps[number]):
        is_leaf = leaf_steps(steps[number]) == [steps[number]]
        return "it is random" if is_leaf else f"it is in a random {name_of(steps[number])}"
    return prefix.ending if number == len(prefix.steps) else f"it comes after {name_of(steps[len(prefix.steps)])}"


def _on_patches(maker: PatchMaker) -> Iterator[Row]:
    for part, end in with_first_unfused_step(maker.patch_transform):
        if not can_see_volume(part):
            yield Row(name_of(part), "bare patch", "only TorchIO's own flips, affine and elastic steps are fused")
        elif end is not None:
            yield Row(name_of(part), "bare patch", f"it comes after {name_of(end)}")
        else:
            proviso = "" if maker.rule else ", if the sampler gives plain crops"
            yield Row(name_of(part), "fused", f"it is a leading spatial step, and sees the volume around it{proviso}")
