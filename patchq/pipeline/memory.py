"""How much memory the patches take, and whether they fit."""

from __future__ import annotations

import torchio as tio

from patchq.adapter.steps import is_optional
from patchq.datasets.catalogue import Catalogue
from patchq.errors import ArgumentError, error_like
from patchq.machine import memory_limit, pretty_size
from patchq.pipeline.setup import Setup
from patchq.pipeline.worker_feed import LARGEST_JOB
from patchq.plan.schedule import Schedule, Visit
from patchq.plan.world import ranks_on_node
from patchq.sampling.crop import size_in_bytes
from patchq.stats import Metrics
from patchq.visits.maker import Maker
from patchq.visits.source import Source


def patches_held(setup: Setup, schedule: Schedule, max_length: int) -> int:
    """The buffer, each worker's jobs beyond it, and the patch that each worker is making."""
    longest = max([int(setup.catalogue.counts.max()), *(len(visit.numbers) for visit in schedule.visits)])
    return max_length + setup.workers * (setup.prefetch * min(longest, max_length, LARGEST_JOB) + 1)


def patch_size_of(maker: Maker, patch: tio.Subject) -> int:
    """A step that runs only sometimes may turn this patch's integers into float32 in the next."""
    transforms = [maker.patch_transform, *(o.transform for o in maker.source.catalogue.origins.values())]
    return size_in_bytes(patch, 4 if any(map(is_optional, transforms)) else 1)


def max_memory(setup: Setup, schedule: Schedule, subject: tio.Subject | None) -> int:
    maker = setup.maker
    if subject is None:
        index = next((v.subject for v in schedule.visits if v.numbers), int(setup.catalogue.counts.argmax()))
    elif (own := next((i for i, s in enumerate(setup.catalogue.subjects) if s is subject), None)) is not None:
        index = own
    else:
        index = 0
        maker = Maker(Source(Catalogue([subject], 1), None), maker.sampler, maker.patch_transform, maker.rank)
    metrics = Metrics()
    (patch,) = maker.open(Visit(index, [0], 1, 0, (0,)), metrics).patches([0], metrics, lasting=False)
    return patch_size_of(setup.maker, patch) * patches_held(setup, schedule, setup.max_length)


def require_room(setup: Setup, schedule: Schedule, patch: tio.Subject) -> None:
    """Refuse a buffer of patches like this one that cannot fit."""
    ranks, size = ranks_on_node(), max(1, size_in_bytes(patch))
    room = memory_limit() // ranks // size
    # A buffer never holds more than this epoch and, with workers, the next.
    length = min(setup.max_length, schedule.length * (2 if setup.workers else 1))
    if (held := patches_held(setup, schedule, length)) <= room:
        return
    fitting, too_long = 0, length
    while too_long - fitting > 1:
        middle = (fitting + too_long) // 2
        fitting, too_long = (middle, too_long) if patches_held(setup, schedule, middle) <= room else (fitting, middle)
    fix = f"At most max_length={fitting} fits; leave room for the model too." if fitting else "Use smaller patches."
    raise error_like(
        ArgumentError,
        MemoryError,
        f"max_length={setup.max_length} needs {pretty_size(held * size)} for patches of {pretty_size(size)}, on "
        f"each of this node's {ranks} rank(s), and the node allows {pretty_size(memory_limit())} in all. {fix}",
    )
