"""Get a visit's transformed volume, through the cache if there is one."""

from __future__ import annotations

import errno
import os
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from patchq.core.errors import ArgumentError
from patchq.core.refusals import allowing
from patchq.core.visit_log import VisitLog
from patchq.core.voxels import copied
from patchq.data.datasets.catalogue import Catalogue
from patchq.data.subjects import access
from patchq.data.subjects.convert import whole_subject
from patchq.plan.visits import Visit
from patchq.transforms import noticing_draws
from patchq.transforms.kernels.deferred import PatchDemand
from patchq.transforms.steps import steps_of
from patchq.volumes import stores
from patchq.volumes.cache.folder import Cache
from patchq.volumes.entries import EntryStore, LoadedVolume
from patchq.volumes.loading import SubjectReader

_RETRY_AFTER = (0.1, 0.4, 1.5)


class VolumeSource:
    """Loads and transforms a dataset's subjects, and fills the cache as it does so.

    A volume's voxels may be changed in place only if the volume was requested as `private`.
    """

    def __init__(
        self,
        catalogue: Catalogue,
        cache_dir: str | os.PathLike[str] | None,
        compression: bool | None = False,
        allow: frozenset[str] = frozenset(),
    ) -> None:
        self.allow = allow
        """The kinds of problem that the user intends."""
        if cache_dir == "":
            raise ArgumentError(
                "cache_dir is empty, as from a variable that is not set, so patient images would be written to the "
                "working folder. Pass a folder, or None for no cache."
            )
        self.catalogue, self.reader = catalogue, SubjectReader(catalogue, allow)
        self.cache = None if cache_dir is None else Cache(Path(cache_dir).expanduser().absolute(), compression)
        self.entries = None if self.cache is None else EntryStore(self.reader, self.cache)

    def reread(self) -> None:
        """Forget what was worked out from the transforms."""
        self.reader.reread()
        if self.entries is not None:
            self.entries.reread()

    def load(
        self,
        visit: Visit,
        log: VisitLog,
        *,
        private: bool = False,
        thorough: bool = False,
        demand: PatchDemand | None = None,
        in_boxes: bool = True,
    ) -> LoadedVolume:
        """Return a visit's volume. A `thorough` load bypasses the cache, and verifies every byte of the files.

        With a `demand`, the volume's images may be `Deferred`. If it is read `in_boxes`, they may stay in their stores.
        """
        with allowing(self.allow):
            for pause in _RETRY_AFTER:
                try:
                    return self._load(visit, log, private, thorough, demand, in_boxes)
                except Exception as error:
                    if not any(getattr(e, "errno", None) in (errno.EIO, errno.ESTALE) for e in _causes(error)):
                        raise
                time.sleep(pause)
            return self._load(visit, log, private, thorough, demand, in_boxes)

    def in_stores(self, visit: Visit, log: VisitLog, thorough: bool, in_boxes: bool) -> LoadedVolume | None:
        """Return a volume whose arrays stay in their stores, or None if there are none or they must be read whole."""
        if not (images := stores.stored_images(source := self.catalogue.subjects[visit.subject])):
            return None
        base, _ = self.catalogue.locate(visit.subject)
        reason = stores.why_read_whole(source, base, knows_sampler=in_boxes, for_patches=visit.quota > 0)
        with self.reader.loading(visit, log, thorough), log.timing("read"):
            stored = {name: stores.opened(image) for name, image in images.items() if base.stock}
            if reason is None:
                log.visits["uncached"] += 1
                volume = stores.volume_in_stores(source, stored)
                self.reader.judge.refuse(self.reader.judge.of_stores(volume, visit.subject, thorough=thorough))
                return LoadedVolume(volume)
        for voxels in stored.values():  # Before the cache reads all of it to make its key.
            voxels.require_room(f"It is read whole, because {reason}.")
        return None

    def _load(
        self, visit: Visit, log: VisitLog, private: bool, thorough: bool, demand: PatchDemand | None, in_boxes: bool
    ) -> LoadedVolume:
        base, index = self.catalogue.locate(visit.subject)
        steps = steps_of(base.transform)
        if (loaded := self.in_stores(visit, log, thorough, in_boxes)) is not None:
            return loaded
        if self.entries is not None and not thorough:
            writable = private or len(self.entries.prefix(visit).steps) < len(steps)
            if (loaded := self.entries.get(visit, log, private=writable)) is not None:
                if loaded.steps == len(steps):  # A miss fingerprints the prefix again, and may shorten it.
                    return loaded
                subject = whole_subject(loaded.volume)
                subject = subject if writable else access.deep_copy(subject, copied)
                with self.reader.loading(visit, log, thorough=False):
                    doubts = list(loaded.doubts)
                    return LoadedVolume(self.reader.finished(subject, doubts, visit, log, demand, loaded.steps))
        log.visits["uncached"] += 1
        with self.reader.loading(visit, log, thorough):
            if base.stock:
                return LoadedVolume(self.reader.transformed(visit, log, demand, private=private))
            with log.timing("transform", base.getter_name):
                with noticing_draws.watched(base.dataset):
                    subject = access.require_subject(base.dataset[index], "The dataset")
                # The dataset may hand out a subject that it keeps.
                subject = access.deep_copy(subject, torch.clone if private else None)
                access.load(subject)
            return LoadedVolume(self.reader.judged_late(subject, visit))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
