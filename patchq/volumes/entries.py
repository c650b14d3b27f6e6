"""Find a visit's cache entry, or build it."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from patchq.core.context import holding
from patchq.core.errors import SubjectError, naming_subject
from patchq.core.records import Volume
from patchq.core.refusals import allowing, is_allowed, refuse
from patchq.core.visit_log import NO_ROOM, VisitLog
from patchq.core.voxels import Voxels
from patchq.data.files.stores.array_reader import StoredVoxels
from patchq.data.subjects import access
from patchq.data.subjects.convert import volume_of, with_paths_of, with_values_of
from patchq.plan.visits import Visit
from patchq.transforms.steps import name_of
from patchq.volumes.bad_values import count_not_finite
from patchq.volumes.cache import disk, stored_warnings
from patchq.volumes.cache.claims import Claims, mark_of, size_for
from patchq.volumes.cache.codec import Codec
from patchq.volumes.cache.compression import PackedVoxels
from patchq.volumes.cache.container import Container, Identity, identity_of
from patchq.volumes.cache.folder import Cache, CacheEntry
from patchq.volumes.cache.keys.fingerprint import Fingerprint, HasChanged, NotCacheable
from patchq.volumes.cache.keys.inputs import Inputs, inputs_in
from patchq.volumes.cache.keys.prefix import CachedPrefix, Key
from patchq.volumes.cache.keys.unjudged import UnjudgedEntries
from patchq.volumes.cache.room import in_use
from patchq.volumes.judging import NAN, Doubt
from patchq.volumes.loading import PrefixResult, SubjectReader


class LoadedVolume(NamedTuple):
    """A volume, and its cache entry if its voxels are mapped from one."""

    volume: Volume
    entry: CacheEntry | None = None
    steps: int = 0
    """The number of the transform's steps that have been applied, if the volume came through the cache."""
    doubts: tuple[Doubt, ...] = ()
    """The problems that the subject had as it was read."""
    problems: tuple[Doubt, ...] = ()
    """Those of them that it still has after these steps."""

    @property
    def is_on_disk(self) -> bool:
        """Whether the voxels lie in a cache entry or in a store, so that a sampler's index of them can be kept."""
        return self.entry is not None or any(isinstance(one, StoredVoxels) for one in self.volume.voxels.values())


class EntryStore:
    """Finds and builds the cache entries of one dataset."""

    def __init__(self, reader: SubjectReader, cache: Cache, claims: Claims | None = None) -> None:
        self._reader, self._catalogue, self._plans, self.cache = reader, reader.catalogue, reader.plans, cache
        self._unjudged, self._inputs = UnjudgedEntries(cache), Inputs(cache.folder)
        self._claims = claims or Claims(cache.folder)
        self._claimed: object = None

    def __reduce__(self) -> tuple[Any, ...]:
        return EntryStore, (self._reader, self.cache, self._claims)

    def claim(self, subjects: Iterable[int]) -> None:
        """Keep every job from evicting these subjects' entries."""
        catalogue, room, indices = self._catalogue, self.cache.room, list(subjects)
        if room is None or room.usable < size_for(len(catalogue.subjects)):
            return
        digests = {id(plan.base.transform): CachedPrefix.of(plan).digest for plan in self._plans.distinct()}
        if not (self._claims.are_held and self._claimed == (digests, indices)):
            self._claimed, marks = (digests, indices), [0] * len(catalogue.subjects)
            for index in indices:
                digest = digests.get(id(catalogue.locate(index)[0].transform), "")
                marks[index] = mark_of(digest, catalogue.files(index))
            with contextlib.suppress(OSError):  # The first entry that cannot be written gives a warning.
                disk.prepare(self.cache.folder)
                self._claims.hold(marks)

    def close(self) -> None:
        self._claims.release()
        self.cache.close()

    def has(self, visit: Visit) -> bool:
        """Tell whether a visit's entry seems to be there, without opening it."""
        visit = visit._replace(epoch=self._plans.epoch_of(visit))  # Looking ahead must not begin the next epoch.
        with holding(in_use, self.cache.room), contextlib.suppress(NotCacheable):
            names = self._names(visit, self._key(visit)) if self._plans.of(visit).base.stock else ()
            return any(self.cache.path(name).exists() for name in names)
        return False

    def reread(self) -> None:
        self._inputs = Inputs(self.cache.folder)

    def get(self, visit: Visit, log: VisitLog, *, private: bool = False) -> LoadedVolume | None:
        """Return the visit's entry, and build it if needed. Return None if the subject cannot be cached."""
        with holding(in_use, self.cache.room):
            return self._get(visit, log, private)

    def _get(self, visit: Visit, log: VisitLog, private: bool) -> LoadedVolume | None:
        plan, source = self._plans.of(visit), self._catalogue.subjects[visit.subject]
        if source is None or not plan.base.stock:
            return None
        try:
            if not plan.prefix.steps and all(map(access.is_loaded, access.images_of(source).values())):
                return None
            with log.timing("read"):
                loaded = self._first_of(self._all_names(visit), visit, private)
            if loaded is None:
                self._note(visit, (key := self._key(visit, again=True)).name)  # Any older entry may now go.
                with self.cache.locked(self.cache.keys(key.name)[0], log):
                    found = {name: identity_of(self.cache.path(name)) for name in self._names(visit, key)}
                    if (loaded := self._first_of(found, visit, private)) is None:
                        built = self._build(visit, key, found, log, private)
                        return built and self._judged(visit, built)
        except NotCacheable as reason:
            log.warnings.append(_not_cached(reason))
            return None
        finally:
            log.warnings += self._plans.warnings
        assert loaded.entry is not None
        self._note(visit, loaded.entry.key)
        stored_warnings.repeat(loaded.entry.file.value, lambda: self._catalogue.files(visit.subject), log)
        for kind, message, cause in loaded.entry.file.value.get("refusals", ()):
            refuse(kind, message, cause=cause)
        log.visits["hit"] += 1
        return self._judged(visit, loaded)

    def open(self, visit: Visit, key: str, *, private: bool = False) -> LoadedVolume | None:
        """Return the entry with `key` as the volume of `visit`, or None if there is no such entry."""
        source, prefix = self._catalogue.subjects[visit.subject], self._prefix(visit)

        def decode(file: Container) -> Volume:
            version_1 = self._unjudged.version_1
            objects = (lambda: version_1.objects(prefix)) if file.version == 1 else lambda: prefix.objects
            return Codec(source, objects, file.blobs).decode_volume(file.value)

        try:
            entry = self.cache.open(key, decode, private)
        except KeyError:  # It names a function that this process's prefix has since lost.
            return None
        if entry is None:
            return None
        volume = with_paths_of(source, entry.volume, entry.file.value.get("paths", {}))
        if entry.is_compressed:
            volume = volume._replace(voxels=self._repairable(visit, entry))
        volume = volume if prefix.sees_attributes else with_values_of(source, volume)
        doubts, problems = (
            tuple(Doubt(*one) for one in entry.file.value.get(kind, ())) for kind in ("doubts", "problems")
        )
        return LoadedVolume(volume, entry, len(prefix.steps), doubts, problems)

    def _note(self, visit: Visit, key: str) -> None:
        if self.cache.room is not None:
            self._claims.note(visit.subject, key)

    def _judged(self, visit: Visit, loaded: LoadedVolume) -> LoadedVolume:
        """Refuse the problems that were left after the cached steps, unless more steps follow that may mend them."""
        if loaded.problems and loaded.steps == len(self._plans.of(visit).steps):
            judge = self._reader.judge
            problems = [problem for problem in judge.unexplained(loaded.problems) if not is_allowed(problem.kind)]
            judge.refuse(judge.still_there(loaded.volume, problems, visit.subject))  # The description may be mended.
        return loaded

    def _first_of(self, names: Iterable[str], visit: Visit, private: bool) -> LoadedVolume | None:
        return next(filter(None, (self.open(visit, name, private=private) for name in names)), None)

    def _prefix(self, visit: Visit, *, again: bool = False) -> CachedPrefix:
        return CachedPrefix.of(self._plans.of(visit, again=again))

    def _key(self, visit: Visit, *, again: bool = False) -> Key:
        return self._prefix(visit, again=again).key(self._catalogue.subjects[visit.subject], self.cache.folder)

    def _all_names(self, visit: Visit) -> Iterator[str]:
        """Yield each name that the entry may have. A name is worked out only if the one before it has missed."""
        yield from self._names(visit, key := self._key(visit))
        source, if_sound = self._catalogue.subjects[visit.subject], functools.partial(self._reader.if_sound, visit)
        yield from self._unjudged.names(visit.subject, source, self._prefix(visit), key, if_sound)

    def _names(self, visit: Visit, key: Key) -> Iterator[str]:
        for name in self._plain_names(key):
            yield from self.cache.keys(name)
            yield from self.cache.keys(self._with_nans(visit, name))

    def _plain_names(self, key: Key) -> Iterator[str]:
        yield key.name
        if key.in_place is not None and (inputs := self._inputs.noted(key.in_place)):
            yield self._inputs.name(key.in_place, inputs)

    def _with_nans(self, visit: Visit, name: str) -> str:
        """Return the name for a subject with NaNs. Its voxels depend on whether and where they are replaced."""
        replaced_after = min((plan := self._plans.of(visit)).steps_that_see_nans, len(plan.prefix.steps) + 1)
        return Fingerprint(name.encode(), None if is_allowed(NAN) else replaced_after).digest()

    def _name_for(self, visit: Visit, key: Key, made: PrefixResult) -> str:
        """Return the name for a new entry. If it has inputs that its key lacks, leave the note that leads to it."""
        name = key.name
        if key.in_place is not None and made.trace is not None:
            keyed = self._prefix(visit).keyed_code(self._catalogue.subjects[visit.subject])
            if inputs := inputs_in(made.trace, keyed):
                name = self._inputs.name(key.in_place, inputs)
                inputs_in(made.trace, keyed)  # This raises if a file has changed while it was being hashed.
                self._inputs.note(key.in_place, inputs)
        images = map(access.voxels, access.images_of(made.subject).values())
        has_nans = any(doubt.kind == NAN for doubt in made.doubts) or any(map(count_not_finite, images))
        return self.cache.keys(self._with_nans(visit, name) if has_nans else name)[0]

    def _build(
        self, visit: Visit, key: Key, found: dict[str, Identity | None], log: VisitLog, private: bool
    ) -> LoadedVolume | None:
        """Preprocess the subject, and store it in place of any file that was `found`.

        Return None if a step was random.
        """
        prefix, is_stored = self._plans.of(visit).prefix, self.cache.writable
        log.visits[kind := "miss" if is_stored else NO_ROOM if self.cache.is_at_limit else "uncached"] += 1
        is_traced = is_stored and key.in_place is not None
        made, loaded = self._reader.cached_part(visit, log, thorough=is_stored, traced=is_traced), None
        with log.timing("read"):
            try:
                if self._key(visit, again=True) != key:
                    # If a step has turned out to be random, later steps may draw from the same generator.
                    if self._plans.of(visit).prefix.warning != prefix.warning:
                        log.visits[kind] -= 1
                        return None
                    raise HasChanged("its files or its transform changed while it was being preprocessed")
                if is_stored:
                    self._note(visit, name := self._name_for(visit, key, made))
                    self._store(visit, name, found.get(name), made, log, compress=bool(self.cache.compression))
                    if (loaded := self.open(visit, name, private=private)) is None and self.cache.is_at_limit:
                        log.visits.update({kind: -1, NO_ROOM: 1})
            except NotCacheable as reason:
                log.warnings.append(_not_cached(reason))
            return loaded or LoadedVolume(
                volume_of(made.subject), None, len(prefix.steps), tuple(made.doubts), tuple(made.problems)
            )

    def _store(
        self, visit: Visit, key: str, found: Identity | None, made: PrefixResult, log: VisitLog, compress: bool
    ) -> None:
        if not self.cache.writable:
            return
        source, prefix, (subject, stored, *_) = self._catalogue.subjects[visit.subject], self._prefix(visit), made
        codec = Codec(source, lambda: prefix.objects, [])
        kept = subject if prefix.sees_attributes else access.only_images(subject, source)
        steps = ", ".join(map(name_of, prefix.steps)) or "No transform"
        value = {
            "transform": f"{steps} ({prefix.digest[:8]}{', compressed' if compress else ''})",
            "sources": self._catalogue.files(visit.subject),
            "paths": {name: image["path"] for name, image in access.images_of(source).items()},
            "warnings": stored if any(stored.values()) else None,
            **{name: getattr(made, name) for name in ("doubts", "problems", "refusals") if getattr(made, name)},
            **codec.encode_volume(kept, compress=compress),
        }
        self.cache.store(key, value, codec.blobs, log, found, codec.checked_in_use)

    def _repairable(self, visit: Visit, entry: CacheEntry) -> dict[str, Voxels]:
        """Return a compressed entry's voxels for one visit. They build the entry again if they meet a damaged block."""

        @functools.cache
        def rebuilt() -> Volume:
            logging.getLogger("patchq").warning("%s has a damaged block, and is being built again.", entry.path)
            with naming_subject(lambda: self._catalogue.name(visit.subject)), allowing(self._reader.allow):
                log = VisitLog()
                made = self._reader.cached_part(visit, log, thorough=True, traced=False)
                if entry.key not in self._all_names(visit):
                    raise SubjectError("Its files changed during a visit, and its cache entry is damaged. Run again.")
                self._store(visit, entry.key, entry.file.identity, made, log, compress=True)
            return volume_of(made.subject)

        return {
            name: PackedVoxels(voxels.packed, functools.partial(lambda own: rebuilt().voxels[own], name))
            for name, voxels in entry.volume.voxels.items()
            if isinstance(voxels, PackedVoxels)
        }


def _not_cached(reason: NotCacheable) -> str:
    return f"A subject is not cached, because {reason}. {reason.fix}"
