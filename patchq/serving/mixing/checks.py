"""Refuse sources that cannot be mixed, before any voxel is read."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from patchq.core.errors import ArgumentError
from patchq.data.subjects.access import images_of
from patchq.serving.engine import engine_of
from patchq.serving.mixing.source import Source
from patchq.transforms.steps import may_add_images

SOURCE = "source"


def require_even_ranks(sources: Sequence[Source]) -> None:
    """Raise an error unless all ranks are at the same place in each source at every step."""
    setups = {source.name: engine_of(source.queue).setup() for source in sources}
    split = {name: setup.planner.world for name, setup in setups.items() if setup.planner.shares_subjects}
    first = next(iter(split), None)
    for source in sources:
        name, planner, given = source.name, setups[source.name].planner, setups[source.name].arguments
        if not source.length:
            raise ArgumentError(f"{name!r} has no patches on this rank. Give it subjects, or leave it out.")
        if first is not None and name not in split and given.shard is not False:
            raise ArgumentError(
                f"{first!r} is sharded and {name!r} is not, so every rank would serve all of {name!r}. Pass shard=True "
                "to both. If that is intended, or each rank has its own subjects already, pass shard=False to it."
            )
        if first is not None and split.get(name, split[first]) != split[first]:
            raise ArgumentError(f"{first!r} is for {split[first]}, and {name!r} for {split[name]}. Give both the same.")
        lengths = planner.rank_lengths(0)
        may_differ = len(set(lengths)) > 1 or (len(lengths) > 1 and np.ptp(planner.counts) > 0)
        if may_differ or (planner.evaluation and planner.shard and planner.length % planner.world.size):
            raise ArgumentError(
                f"The ranks have epochs of unequal lengths in {name!r}, so they would drift apart. Use shard=True "
                'without evaluation, or pass uneven="pad" or uneven="drop" with a DistributedSampler.'
            )


def require_alike(sources: Sequence[Source]) -> None:
    """Raise an error if the sources are known to differ in their images. The first batch shows any other difference."""
    known: dict[str, tuple[str, object]] = {}
    for source in sources:
        setup = engine_of(source.queue).setup()
        subject, (base, _) = setup.catalogue.subjects[0], setup.catalogue.locate(0)
        if subject is not None and SOURCE in subject:
            raise ArgumentError(f'The subjects of {source.name!r} have an item "source", which merge adds. Rename it.')
        facts: dict[str, object] = {}
        if base.stock and not (may_add_images(base.transform) or may_add_images(source.queue.patch_transform)):
            facts["images"] = sorted(images_of(subject))
        if setup.maker.rule is not None and source.queue.patch_transform is None:
            facts["patch sizes"] = setup.maker.rule.size
        for what, own in facts.items():
            other, theirs = known.setdefault(what, (source.name, own))
            if theirs != own:
                raise ArgumentError(
                    f"{other!r} and {source.name!r} cannot be merged: they have the {what} {theirs} and {own}. Make "
                    'them alike, or leave out merge=True. load_subjects adds absent labels with missing="zeros".'
                )
