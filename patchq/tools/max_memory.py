"""Work out an upper bound on a queue's memory from one patch."""

from __future__ import annotations

from patchq.core.visit_log import VisitLog
from patchq.data.datasets.catalogue import Catalogue
from patchq.data.subjects import Subject
from patchq.patches.maker import PatchMaker
from patchq.patches.modes import open_visit
from patchq.plan.schedule import Schedule
from patchq.plan.visits import Visit
from patchq.serving.budget import widest_footprint
from patchq.serving.setup import Setup
from patchq.volumes.source import VolumeSource


def max_memory(setup: Setup, schedule: Schedule, batch_size: int, subject: Subject | None) -> int:
    """Return the bound for subjects like this one, or like the first.

    One from outside the dataset is not transformed.
    """
    maker, catalogue = setup.maker, setup.catalogue
    if subject is None:
        index = next((visit.subject for visit in schedule.visits if visit.numbers), int(catalogue.counts.argmax()))
    elif (own := next((i for i, known in enumerate(catalogue.subjects) if known is subject), None)) is not None:
        index = own
    else:
        index, source = 0, VolumeSource(Catalogue([subject], 1), None)
        maker = PatchMaker(source, maker.sampler, maker.patch_transform, maker.rank)
    log = VisitLog()
    setup.begin()
    (patch,) = open_visit(maker, Visit(index, [0], quota=1, seed=0, key=(0,)), log).patches([0], log)
    return setup.budget().bound(schedule, batch_size, widest_footprint(setup.maker, patch))
