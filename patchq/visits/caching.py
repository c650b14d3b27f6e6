"""Find a visit's cache entry, or build it."""

from __future__ import annotations

import functools
import logging
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from patchq.adapter import subjects
from patchq.adapter.convert import volume_of, with_paths_of, with_values_of
from patchq.adapter.reader_hook import later_checks
from patchq.adapter.steps import name_of
from patchq.cache.codec import Codec
from patchq.cache.compression import PackedVoxels
from patchq.cache.container import Container, Identity, identity_of
from patchq.cache.fingerprint import IsRandom, NotCacheable
from patchq.cache.folder import Cache, CacheEntry
from patchq.cache.prefix import CachedPrefix, Key, PrefixWatch
from patchq.errors import SubjectError, naming_subject
from patchq.legacy.cache_v1 import EntriesV1
from patchq.plan.visits import Visit
from patchq.records import Volume
from patchq.stats import Metrics
from patchq.visits import stored_warnings
from patchq.visits.loading import PrefixResult, SubjectReader
from patchq.voxels import Voxels


class LoadedVolume(NamedTuple):
    """A volume, and its cache entry if its voxels are mapped from one."""

    volume: Volume
    entry: CacheEntry | None = None
    steps: int = 0
    """The number of the transform's steps that have been applied, if the volume came through the cache."""


class EntryStore:
    """Finds and builds the cache entries of one dataset."""

    def __init__(self, reader: SubjectReader, cache: Cache) -> None:
        self._reader, self._catalogue, self.cache = reader, reader.catalogue, cache
        self._watches: dict[int, PrefixWatch] = defaultdict(PrefixWatch)
        self._version_1 = EntriesV1(cache)

    def __reduce__(self) -> tuple[Any, ...]:
        return EntryStore, (self._reader, self.cache)

    def prefix(self, visit: Visit, *, again: bool = False) -> CachedPrefix:
        """Return the steps that are cached.

        They are fingerprinted once an epoch, and `again` before anything is stored.
        """
        base, _ = self._catalogue.locate(visit.subject)
        return self._watches[id(base)].prefix(base.transform, visit.epoch, again=again)

    def get(self, visit: Visit, metrics: Metrics, *, private: bool = False) -> LoadedVolume | None:
        """Return the visit's entry, and build it if needed. Return None if the subject cannot be cached."""
        if (source := self._reader.stock_subject(visit)) is None:
            return None
        try:
            if not self.prefix(visit).steps and all(map(subjects.is_loaded, subjects.images_of(source).values())):
                return None
            with metrics.timing("read"):
                loaded = self._find(visit, metrics, private)
            if loaded is None:
                key = self._present_key(visit, metrics)
                with self.cache.locked(key, metrics):
                    found = identity_of(self.cache.path(key))
                    if (loaded := self.open(visit, key, private=private)) is None:
                        return self._build(visit, key, found, metrics, private)
        except NotCacheable as reason:
            metrics.warnings.append(_not_cached(reason))
            return None
        finally:
            metrics.warnings += [warning for watch in self._watches.values() for warning in watch.warnings]
        assert loaded.entry is not None
        stored_warnings.repeat(loaded.entry.file.value, lambda: self._catalogue.files(visit.subject), metrics)
        if "checked" not in loaded.entry.file.value:  # An earlier release has built it.
            metrics.warnings += later_checks(source)
        metrics.visits["hit"] += 1
        return loaded

    def open(self, visit: Visit, key: str, *, private: bool = False) -> LoadedVolume | None:
        """Return the entry with `key` as the volume of `visit`, or None if there is no such entry."""
        source, prefix = self._catalogue.subjects[visit.subject], self.prefix(visit)

        def decode(file: Container) -> Volume:
            objects = (lambda: self._version_1.objects(prefix)) if file.version == 1 else lambda: prefix.objects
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
        return LoadedVolume(volume, entry, len(prefix.steps))

    def _find(self, visit: Visit, metrics: Metrics, private: bool) -> LoadedVolume | None:
        for key in self._keys(visit, metrics):
            loaded = self.open(visit, key.name, private=private)
            if loaded is not None and loaded.entry is not None and loaded.entry.file.written > key.not_before:
                return loaded
        return None

    def _keys(self, visit: Visit, metrics: Metrics) -> Iterator[Key]:
        """Yield each key that the entry may have. A key is worked out only if the one before it has missed."""
        source, prefix = self._catalogue.subjects[visit.subject], self.prefix(visit)
        yield from self._version_1.keys(visit.subject, source, prefix, metrics.warnings)
        for key in prefix.keys(source, self.cache.folder, metrics.warnings):
            yield from (key._replace(name=name) for name in self.cache.keys(key.name))

    def _present_key(self, visit: Visit, metrics: Metrics) -> str:
        source, prefix = self._catalogue.subjects[visit.subject], self.prefix(visit, again=True)
        return self.cache.keys(prefix.keys(source, self.cache.folder, metrics.warnings)[0].name)[0]

    def _build(
        self, visit: Visit, key: str, found: Identity | None, metrics: Metrics, private: bool
    ) -> LoadedVolume | None:
        """Preprocess the subject, and store it in place of the file that was `found`.

        Return None if a step was random.
        """
        prefix, kind = self.prefix(visit), "miss" if self.cache.writable else "uncached"
        metrics.visits[kind] += 1
        subject, _ = made = self._reader.run_prefix(visit, prefix, metrics, thorough=self.cache.writable)
        with metrics.timing("read"):
            try:
                if self._present_key(visit, metrics) != key:
                    if self.prefix(visit).warning != prefix.warning:  # Later steps may draw from the same generator.
                        metrics.visits[kind] -= 1
                        return None
                    raise NotCacheable("its files or its transform changed while it was being preprocessed")
                self._store(visit, key, found, made, metrics, compress=bool(self.cache.compression))
            except NotCacheable as reason:
                metrics.warnings.append(_not_cached(reason))
                return LoadedVolume(volume_of(subject), None, len(prefix.steps))
            return self.open(visit, key, private=private) or LoadedVolume(volume_of(subject), None, len(prefix.steps))

    def _store(
        self, visit: Visit, key: str, found: Identity | None, made: PrefixResult, metrics: Metrics, compress: bool
    ) -> None:
        if not self.cache.writable:
            return
        source, prefix, (subject, stored) = self._catalogue.subjects[visit.subject], self.prefix(visit), made
        codec = Codec(source, lambda: prefix.objects, [])
        kept = subject if prefix.sees_attributes else subjects.only_images(subject, source)
        steps = ", ".join(map(name_of, prefix.steps)) or "No transform"
        value = {
            "transform": f"{steps} ({prefix.digest[:8]}{', compressed' if compress else ''})",
            "sources": self._catalogue.files(visit.subject),
            "paths": {name: image["path"] for name, image in subjects.images_of(source).items()},
            "warnings": stored if any(stored.values()) else None,
            "checked": True,
            **codec.encode_volume(kept, compress=compress),
        }
        self.cache.store(key, value, codec.blobs, metrics, found, codec.checked_in_use)

    def _repairable(self, visit: Visit, entry: CacheEntry) -> dict[str, Voxels]:
        """Return a compressed entry's voxels for one visit. They build the entry again if they meet a damaged block."""

        @functools.cache
        def rebuilt() -> Volume:
            logging.getLogger("patchq").warning("%s has a damaged block, and is being built again.", entry.path)
            with naming_subject(lambda: self._catalogue.name(visit.subject)):
                made = self._reader.run_prefix(visit, self.prefix(visit), metrics := Metrics(), thorough=True)
                if entry.key not in (key.name for key in self._keys(visit, metrics)):
                    raise SubjectError("Its files changed during a visit, and its cache entry is damaged. Run again.")
                self._store(visit, entry.key, entry.file.identity, made, metrics, compress=True)
            return volume_of(made[0])

        return {
            name: PackedVoxels(voxels.packed, functools.partial(lambda own: rebuilt().voxels[own], name))
            for name, voxels in entry.volume.voxels.items()
            if isinstance(voxels, PackedVoxels)
        }


def _not_cached(reason: NotCacheable) -> str:
    if isinstance(reason, IsRandom):
        return f"A subject is not cached, because {reason}. Move the random part out of cacheable()."
    return f"A subject is not cached, because {reason}. If that code is deterministic, wrap it in patchq.cacheable()."
