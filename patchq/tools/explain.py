"""Where each step runs, and why."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from rich.table import Table

from patchq.adapter.augment.draw import can_be_fused
from patchq.adapter.augment.forms import obstacle, only_saves_a_copy
from patchq.adapter.augment.placement import with_what_ends_fusing
from patchq.adapter.datasets import Origin
from patchq.adapter.steps import Vouched, is_random, name_of, parts_of, steps_of
from patchq.cache.head import Head
from patchq.stats import rendered
from patchq.visits.maker import PatchMaker


class Row(NamedTuple):
    """One step, where it runs, and why there."""

    step: str
    where: str
    reason: str


class Explanation(tuple[Row, ...]):
    """The rows in the order in which their steps run. It prints as a table."""

    def __str__(self) -> str:
        table = Table("Step", "Where", "Why", box=None, pad_edge=False)
        for row in self:
            table.add_row(*row)
        return rendered(table) if self else "There are no transforms."

    __repr__ = __str__


def explain(maker: PatchMaker) -> Explanation:
    origins, has_cache = maker.source.catalogue.distinct_origins(), maker.source.cache is not None
    on_volumes = [row for origin in origins for row in _on_volumes(origin, has_cache)]
    return Explanation([*on_volumes, *(() if maker.patch_transform is None else _on_patches(maker))])


def _on_volumes(origin: Origin, has_cache: bool) -> Iterator[Row]:
    if not origin.stock:
        yield Row(origin.getter_name, "volume, in TorchIO", "the dataset's own code loads and transforms each subject")
        return
    steps = steps_of(origin.transform)
    head = Head.of(steps)
    for number, step in enumerate(steps):
        for part in parts_of(step):
            if number < len(head.steps) and has_cache:
                why = "cacheable() vouches for it" if isinstance(part, Vouched) else "it is deterministic"
                yield Row(name_of(part), "cached", why)
                continue
            reasons = [_why_not_cached(steps, number, head), fault := obstacle(part, on_patch=False)]
            if fault is None and only_saves_a_copy(part):
                reasons.append("TorchIO's code runs without its copy of the subject")
            where = "volume, fast" if fault is None else "volume, in TorchIO"
            yield Row(name_of(part), where, "; ".join(filter(None, reasons)))


def _why_not_cached(steps: list[Any], number: int, head: Head) -> str:
    if number < len(head.steps):
        return "cache_dir is not set"
    if is_random(steps[number]):
        return (
            "it is random"
            if parts_of(steps[number]) == [steps[number]]
            else f"it is in a random {name_of(steps[number])}"
        )
    return head.ending if number == len(head.steps) else f"it comes after {name_of(steps[len(head.steps)])}"


def _on_patches(maker: PatchMaker) -> Iterator[Row]:
    for part, end in with_what_ends_fusing(maker.patch_transform):
        if not can_be_fused(part):
            yield Row(name_of(part), "bare patch", "only TorchIO's own flips, affine and elastic steps are fused")
        elif end is not None:
            yield Row(name_of(part), "bare patch", f"it comes after {name_of(end)}")
        else:
            proviso = "" if maker.rule else ", if the sampler gives plain crops"
            yield Row(name_of(part), "fused", f"it is a leading spatial step, and sees the volume around it{proviso}")
