"""Get a visit's transformed volume, through the cache if there is one."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from patchq.core.errors import ArgumentError, retried
from patchq.core.records import Volume
from patchq.core.refusals import allowing
from patchq.core.visit_log import VisitLog
from patchq.core.voxels import copied
from patchq.data.datasets.catalogue import Catalogue
from patchq.data.files.remote import versions
from patchq.data.files.remote.urls import is_url, was_a_url
from patchq.data.subjects import access
from patchq.data.subjects.convert import whole_subject
from patchq.data.subjects.reader_hook import checked_reads
from patchq.plan.visits import Visit
from patchq.transforms.kernels.deferred import PatchDemand
from patchq.transforms.placement import PatchPlan
from patchq.transforms.plan_watch import PlanWatch
from patchq.volumes import stores
from patchq.volumes.cache.folder import Cache
from patchq.volumes.cache.keys.prefix import hash_step
from patchq.volumes.cache.room import Room, limit_in_bytes
from patchq.volumes.entries import EntryStore, LoadedVolume
from patchq.volumes.foresight import Foresight
from patchq.volumes.judging import Judge
from patchq.volumes.loading import Begun, SubjectReader


class VolumeSource:
    """Loads and transforms a dataset's subjects, and fills the cache as it does so.

    Every volume comes the same way: as much as possible is taken as it is `stored`, and the reader does the rest.
    """

    def __init__(
        self,
        catalogue: Catalogue,
        cache_dir: str | os.PathLike[str] | None,
        compression: bool | None = False,
        allow: frozenset[str] = frozenset(),
        whole_because: str = "",
        cache_limit: Any = None,
    ) -> None:
        """With `whole_because`, no array stays in its store. It is the reason and the fix for one that is too large."""
        if cache_dir == "":
            raise ArgumentError(
                "cache_dir is empty, as from a variable that is not set, so patient images would be written to the "
                "working folder. Pass a folder, or None for no cache."
            )
        if cache_dir is not None and (is_url(os.fspath(cache_dir)) or was_a_url(Path(cache_dir))):
            raise ArgumentError(f"cache_dir is {cache_dir}, and the cache must be a folder. Use a node's own disk.")
        if (limit := limit_in_bytes(cache_limit)) is not None and cache_dir is None:
            raise ArgumentError("cache_limit is the size of the cache, and there is none. Pass cache_dir too.")
        self.allow = allow
        """The kinds of problem that the user intends."""
        self.catalogue, self.judge, self._whole_because = catalogue, Judge(catalogue), whole_because
        self.plans = PlanWatch(catalogue, cache_dir is not None, hash_step)
        self.reader = SubjectReader(catalogue, self.plans, allow, self.judge)
        self.cache: Cache | None = None
        if cache_dir is not None:
            folder = Path(cache_dir).expanduser().absolute()
            room = None if limit is None else Room(folder, limit, len(catalogue.subjects))
            self.cache = Cache(folder, compression, room)
        self.entries = None if self.cache is None else EntryStore(self.reader, self.cache)
        self.foresight = Foresight(catalogue, self.entries)

    def reread(self, patch_plan: PatchPlan) -> None:
        """Forget what was worked out from the transforms. The volumes will be cut into patches in this way."""
        self.plans.reread(patch_plan)
        self.reader.reread()
        if self.entries is not None:
            self.entries.reread()

    def begin(self, subjects: Callable[[], Iterable[int]]) -> None:
        """Begin a pass that may visit these subjects. The process that starts the workers calls this."""
        versions.forget()
        self.foresight.expect(())
        if self.entries is not None and (room := self.entries.cache.room) is not None:
            self.entries.claim(subjects())
            with contextlib.suppress(OSError):  # The first entry that cannot be written gives a warning.
                room.make(0)

    def reserve(self, subjects: Callable[[], Iterable[int]]) -> None:
        """Keep the entries of these subjects from being evicted before the first pass, as a validation's would be."""
        if self.entries is not None and self.entries.cache.room is not None and self.entries.cache.folder.exists():
            self.entries.claim(subjects())

    def close(self) -> None:
        """Give up what the passes have held."""
        self.foresight.expect(())
        if self.entries is not None:
            self.entries.close()

    def load(
        self,
        visit: Visit,
        log: VisitLog,
        *,
        private: bool = False,
        thorough: bool = False,
        demand: PatchDemand | None = None,
    ) -> LoadedVolume:
        """Return a visit's volume. Its voxels may be changed in place only if it is `private`.

        A `thorough` load bypasses the cache, and verifies every byte of the files. With a `demand`, the volume's images
        may be `Deferred`, or may stay in their files.
        """
        with allowing(self.allow), self.foresight.files_of(visit, log):
            return self._load(visit, log, private, thorough, demand)

    def stored(self, visit: Visit, log: VisitLog, private: bool = False, thorough: bool = False) -> LoadedVolume | None:
        """Return a volume as it lies on disk: in its own stores, or in a cache entry that is built if needed.

        Return None if it can only be read from its files.
        """
        if (volume := self._in_stores(visit, log, thorough)) is not None:
            return LoadedVolume(volume)
        return None if self.entries is None or thorough else self.entries.get(visit, log, private=private)

    @retried
    def _load(
        self, visit: Visit, log: VisitLog, private: bool, thorough: bool, demand: PatchDemand | None
    ) -> LoadedVolume:
        plan, begun = self.plans.begin(visit), None
        is_writable = private or (plan.has_cache and plan.prefix.obstacle is not None)
        if (stored := self.stored(visit, log, is_writable, thorough)) is None:
            log.visits["uncached"] += 1
            if demand is not None and (volume := self._in_raw_files(visit, log, demand)) is not None:
                return LoadedVolume(volume)
        elif stored.steps == len(self.plans.of(visit).steps):  # A miss makes the plan again, and may cache less.
            return stored
        else:
            subject = whole_subject(stored.volume)
            begun = Begun(subject if is_writable else access.deep_copy(subject, copied), [*stored.doubts], stored.steps)
        demand = demand if plan.patch_plan is not None and plan.patch_plan.lets_steps_wait else None
        return LoadedVolume(self.reader.volume(visit, log, begun, private=private, thorough=thorough, demand=demand))

    def _in_raw_files(self, visit: Visit, log: VisitLog, demand: PatchDemand) -> Volume | None:
        """Return a volume whose images stay in their uncompressed files, or None if it is better read whole."""
        source, plan = self.catalogue.subjects[visit.subject], self.plans.of(visit)
        if not (opened := stores.raw_files(source, plan, demand, self.judge.probability_map)):
            return None
        with log.timing("read"), checked_reads(log):
            volume = stores.volume_in_stores(source, opened)
            return volume if self.judge.is_sound(volume, visit.subject) else None

    def _in_stores(self, visit: Visit, log: VisitLog, thorough: bool) -> Volume | None:
        """Return a volume whose arrays stay in their stores, or None if there are none or they must be read whole."""
        if not (images := stores.stored_images(source := self.catalogue.subjects[visit.subject])):
            return None
        reason = stores.why_read_whole(source, plan := self.plans.of(visit))
        with self.reader.loading(visit, log, thorough), log.timing("read"):
            opened = {name: stores.opened(image) for name, image in images.items() if plan.base.stock}
            if not (reason or self._whole_because):
                log.visits["uncached"] += 1
                volume = stores.volume_in_stores(source, opened)
                self.judge.refuse(self.judge.of_stores(volume, visit.subject, thorough=thorough))
                return volume
        for voxels in opened.values():  # Before the cache reads all of it to make its key.
            voxels.require_room(self._whole_because or f"It is read whole, because {reason}.")
        return None
