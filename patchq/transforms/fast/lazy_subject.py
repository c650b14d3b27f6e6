"""A subject whose latest steps have been drawn and recorded, and not yet computed."""

from __future__ import annotations

from collections.abc import Collection

import torchio as tio

from patchq.data.subjects.access import history_entry, voxels
from patchq.transforms.kernels.deferred import Deferred, PatchDemand, Timer, computed


class LazySubject:
    """A subject whose images have their final affines and shapes. The images in `deferred` still hold older voxels."""

    def __init__(self, subject: tio.Subject, timed: Timer, demand: PatchDemand | None) -> None:
        self.subject, self.timed, self.demand = subject, timed, demand
        self.deferred: dict[str, Deferred] = {}

    def __getitem__(self, name: str) -> Deferred:
        """Return an image's voxels after all the steps so far."""
        return self.deferred.get(name) or Deferred.of(voxels(self.subject[name]))

    def __setitem__(self, name: str, image: Deferred) -> None:
        self.deferred[name] = image

    def record(self, step: tio.Transform) -> None:
        self.subject.applied_transforms.append(history_entry(step))

    def compute(self, needed: Collection[str] | None = None) -> tio.Subject:
        """Compute the `needed` images, or all of them. Other images are computed too if that saves time later."""
        names = list(self.deferred)
        if needed is not None and not any(name in needed for name in names):
            names = []
        elif needed is not None and self.demand is not None:
            names = self.demand.whole_images(self.deferred, needed)
        for name, data in computed({name: self.deferred.pop(name) for name in names}, None, self.timed).items():
            self.subject[name]["data"] = data
        self.subject.update_attributes()  # A step may have replaced an item.
        return self.subject
