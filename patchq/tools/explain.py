"""Explain where each step of the transforms runs, and why."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from patchq.core.pickles import held_in_pickles
from patchq.core.stats import text_table
from patchq.patches.maker import PatchMaker
from patchq.transforms.placement import Where
from patchq.volumes.stores import stored_images, why_read_whole

_WORDS = {
    Where.CACHED: "cached",
    Where.IN_TORCHIO: "volume, in TorchIO",
    Where.WHOLE: "volume, fast",
    Where.DEFERRED: "volume, fast",  # The patches are the same either way.
    Where.FUSED: "fused",
    Where.BARE_PATCH: "bare patch",
}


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
    placements = [one for plan in maker.source.plans.distinct() for one in plan.placements()]
    rows = [Row(name, _WORDS[where], reason) for name, where, reason in (*placements, *maker.patch_plan.placements())]
    return Explanation([*dict.fromkeys(_on_stores(maker)), *rows])


def _on_stores(maker: PatchMaker) -> Iterator[Row]:
    catalogue = maker.source.catalogue
    plans = {key: maker.source.plans.new(base) for key, base in catalogue.bases.items()}
    for index, subject in enumerate(catalogue.subjects):
        if stored_images(subject):
            reason = why_read_whole(subject, plans[id(catalogue.locate(index)[0].dataset)])
            yield Row("ArrayReader", "volume" if reason else "boxes", reason or "only the patches' voxels are read")
