"""A subject whose latest steps have been drawn and recorded, and not yet computed."""

from __future__ import annotations

from collections.abc import Collection

import torchio as tio

from patchq.adapter.subjects import history_entry, mirror_items, voxels
from patchq.transforms.deferred import Deferred, PatchDemand, Timer, computed


class LazySubject:
    """Its images have their final affines and spatial shapes. Those in `deferred` still hold earlier voxels."""

    def __init__(self, subject: tio.Subject, timed: Timer, demand: PatchDemand | None) -> None:
        self.subject, self.timed, self.demand = subject, timed, demand
        self.deferred: dict[str, Deferred] = {}

    def __getitem__(self, name: str) -> Deferred:
        """An image's present voxels."""
        return self.deferred.get(name) or Deferred.of(voxels(self.subject[name]))

    def __setitem__(self, name: str, image: Deferred) -> None:
        self.deferred[name] = image

    def record(self, step: tio.Transform) -> None:
        self.subject.applied_transforms.append(history_entry(step))

    def compute(self, needed: Collection[str] | None = None) -> tio.Subject:
        """Compute these images, or all. Others are computed with them if that is cheaper in the end."""
        names = list(self.deferred)
        if needed is not None and not any(name in needed for name in names):
            names = []
        elif needed is not None and self.demand is not None:
            names = self.demand.whole_images(self.deferred, needed)
        for name, data in computed({name: self.deferred.pop(name) for name in names}, None, self.timed).items():
            self.subject[name]["data"] = data
        mirror_items(self.subject)
        return self.subject
