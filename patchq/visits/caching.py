"""Find a visit's cache entry, or build it."""

from __future__ import annotations

import functools
import logging
import os
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from patchq.adapter import Subject, subjects
from patchq.adapter.convert import volume_of, with_paths_of, with_values_of
from patchq.adapter.reader_hook import doubts_from_headers
from patchq.adapter.steps import name_of
from patchq.cache.blocks import PackedVoxels
from patchq.cache.codec import Codec
from patchq.cache.container import Container, Identity, identity_of
from patchq.cache.fingerprint import IsRandom, Uncertain
from patchq.cache.folder import Cache, CacheEntry
from patchq.cache.head import Head, HeadWatch, Key
from patchq.errors import SubjectError, blaming
from patchq.plan.visits import Visit
from patchq.records import Volume
from patchq.stats import Metrics
from patchq.visits import warned
from patchq.visits.loading import Loader
from patchq.voxels import Voxels


class Loaded(NamedTuple):
    """A volume, and the cache entry whose mapped voxels it has, if it has."""

    volume: Volume
    entry: CacheEntry | None = None
    steps: int = 0
    """How many of the transform's steps are in a volume that comes through the cache."""


class Entries:
    """The volumes after the head, for one dataset in one cache."""

    def __init__(self, loader: Loader, cache: Cache) -> None:
        self._loader, self._catalogue, self.cache = loader, loader.catalogue, cache
        self._watches: dict[int, HeadWatch] = defaultdict(HeadWatch)
        self._not_legacy: set[int] = set()
        """The subjects that have no entry of format version 1."""
        self._legacy_doubts: dict[str, list[str] | None] = {}
        """By key, the warnings that such an entry does not hold. None if it may hold a wrong read."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Entries, (self._loader, self.cache)

    def head(self, visit: Visit, *, again: bool = False) -> Head:
        """The steps that are cached. They are fingerprinted once an epoch, and `again` before anything is stored."""
        origin, _ = self._catalogue.locate(visit.subject)
        return self._watches[id(origin)].head(origin.transform, visit.epoch, again=again)

    def get(self, visit: Visit, metrics: Metrics, *, private: bool = False) -> Loaded | None:
        """The visit's entry, which is built if need be. None if the subject cannot be cached."""
        if (source := self._loader.stock_subject(visit)) is None:
            return None
        try:
            if not self.head(visit).steps and all(map(subjects.is_loaded, subjects.images_of(source).values())):
                return None
            with metrics.timing("read"):
                loaded = self._find(visit, metrics, private)
            if loaded is None:
                key = self._present_key(visit, metrics)
                with self.cache.locked(key, metrics):
                    found = identity_of(self.cache.path(key))
                    if (loaded := self.open(visit, key, private=private)) is None:
                        return self._build(visit, key, found, metrics, private)
        except Uncertain as reason:
            metrics.warnings.append(_not_cached(reason))
            return None
        finally:
            metrics.warnings += [warning for watch in self._watches.values() for warning in watch.warnings]
        assert loaded.entry is not None
        warned.repeat(loaded.entry.file.value, lambda: self._catalogue.files(visit.subject), metrics)
        metrics.visits["hit"] += 1
        return loaded

    def open(self, visit: Visit, key: str, *, private: bool = False) -> Loaded | None:
        """The entry with `key` as the volume of `visit`, or None if there is no such entry."""
        source, head = self._catalogue.subjects[visit.subject], self.head(visit)

        def decode(file: Container) -> Volume:
            objects = functools.partial(head.objects, legacy=file.version == 1)
            return Codec(source, objects, file.blobs).decode_volume(file.value)

        try:
            entry = self.cache.open(key, decode, private)
        except KeyError:  # It names a function that this process's head has since lost.
            return None
        if entry is None:
            return None
        volume = with_paths_of(source, entry.volume, entry.file.value.get("paths", {}))
        if entry.is_compressed:
            volume = volume._replace(voxels=self._repairable(visit, entry))
        return Loaded(volume if head.sees_attributes else with_values_of(source, volume), entry, len(head.steps))

    def _find(self, visit: Visit, metrics: Metrics, private: bool) -> Loaded | None:
        for key in self._keys(visit, metrics):
            loaded = self.open(visit, key.name, private=private)
            if loaded is not None and loaded.entry is not None and loaded.entry.file.written > key.not_before:
                return loaded
        return None

    def _keys(self, visit: Visit, metrics: Metrics) -> Iterator[Key]:
        """Each that the entry may have. The next is made only when the one before has missed."""
        source, head = self._catalogue.subjects[visit.subject], self.head(visit)
        if not self.cache.compression and visit.subject not in self._not_legacy:
            key = head.legacy_key(source, self.cache.folder)
            if key is not None and (doubts := self._doubts(source, key.name)) is not None:
                metrics.warnings += doubts
                yield key
            self._not_legacy.add(visit.subject)
        for key in head.keys(source, self.cache.folder, metrics.warnings):
            yield from (key._replace(name=name) for name in self.cache.keys(key.name))

    def _doubts(self, source: Subject, legacy_key: str) -> list[str] | None:
        if legacy_key not in self._legacy_doubts:
            if not os.path.exists(self.cache.path(legacy_key)):
                return None
            each = list(map(doubts_from_headers, subjects.images_of(source).values()))
            self._legacy_doubts[legacy_key] = None if None in each else [doubt for one in each for doubt in one or ()]
        return self._legacy_doubts[legacy_key]

    def _present_key(self, visit: Visit, metrics: Metrics) -> str:
        source, head = self._catalogue.subjects[visit.subject], self.head(visit, again=True)
        return self.cache.keys(head.keys(source, self.cache.folder, metrics.warnings)[0].name)[0]

    def _build(self, visit: Visit, key: str, found: Identity | None, metrics: Metrics, private: bool) -> Loaded | None:
        """Preprocess the subject, and store it in place of the file that was `found`. None if a step was random."""
        head, kind = self.head(visit), "miss" if self.cache.writable else "uncached"
        metrics.visits[kind] += 1
        subject, said = self._loader.after_head(visit, head, metrics, thorough=self.cache.writable)
        with metrics.timing("read"):
            try:
                if self._present_key(visit, metrics) != key:
                    if self.head(visit).warning != head.warning:  # Later steps may draw from the same generator.
                        metrics.visits[kind] -= 1
                        return None
                    raise Uncertain("its files or its transform changed while it was being preprocessed")
                self._store(visit, key, found, subject, said, metrics, compress=bool(self.cache.compression))
            except Uncertain as reason:
                metrics.warnings.append(_not_cached(reason))
                return Loaded(volume_of(subject), None, len(head.steps))
            return self.open(visit, key, private=private) or Loaded(volume_of(subject), None, len(head.steps))

    def _store(
        self,
        visit: Visit,
        key: str,
        found: Identity | None,
        subject: Subject,
        said: warned.Said,
        metrics: Metrics,
        *,
        compress: bool,
    ) -> None:
        if not self.cache.writable:
            return
        source, head = self._catalogue.subjects[visit.subject], self.head(visit)
        codec = Codec(source, functools.partial(head.objects, legacy=False), [])
        kept = subject if head.sees_attributes else subjects.only_images(subject, source)
        steps = ", ".join(map(name_of, head.steps)) or "No transform"
        value = {
            "transform": f"{steps} ({head.digest[:8]}{', compressed' if compress else ''})",
            "sources": self._catalogue.files(visit.subject),
            "paths": {name: image["path"] for name, image in subjects.images_of(source).items()},
            "warnings": said if any(said.values()) else None,
            **codec.encode_volume(kept, compress=compress),
        }
        self.cache.store(key, value, codec.blobs, metrics, found, codec.checked_in_use)

    def _repairable(self, visit: Visit, entry: CacheEntry) -> dict[str, Voxels]:
        """A compressed entry's voxels for one visit, which build it again if they meet a damaged block."""

        @functools.cache
        def rebuilt() -> Volume:
            logging.getLogger("patchq").warning("%s has a damaged block, and is being built again.", entry.path)
            with blaming(lambda: self._catalogue.name(visit.subject)):
                subject, said = self._loader.after_head(visit, self.head(visit), metrics := Metrics(), thorough=True)
                if entry.key not in (key.name for key in self._keys(visit, metrics)):
                    raise SubjectError("Its files changed during a visit, and its cache entry is damaged. Run again.")
                self._store(visit, entry.key, entry.file.identity, subject, said, metrics, compress=True)
            return volume_of(subject)

        return {
            name: PackedVoxels(voxels.packed, functools.partial(lambda own: rebuilt().voxels[own], name))
            for name, voxels in entry.volume.voxels.items()
            if isinstance(voxels, PackedVoxels)
        }


def _not_cached(reason: Uncertain) -> str:
    if isinstance(reason, IsRandom):
        return f"A subject is not cached, because {reason}. Move the random part out of cacheable()."
    return f"A subject is not cached, because {reason}. patchq.cacheable() can vouch for a reader or a transform."
