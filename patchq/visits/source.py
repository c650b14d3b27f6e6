"""From a visit to its transformed volume, through the cache if there is one."""

from __future__ import annotations

import contextlib
import copy
import errno
import functools
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from patchq.adapter import Image, Subject, subjects
from patchq.adapter.augment.run import Run
from patchq.adapter.convert import volume_of, whole_subject, with_values_of
from patchq.adapter.datasets import Origin
from patchq.adapter.reader_hook import checked_reads
from patchq.adapter.steps import Vouched, is_fixed, steps_of
from patchq.cache.codec import Codec
from patchq.cache.container import Container
from patchq.cache.fingerprint import Uncertain
from patchq.cache.folder import Cache, CacheEntry
from patchq.cache.head import Head
from patchq.datasets.catalogue import Catalogue
from patchq.isolation.generators import GeneratorFinder
from patchq.isolation.scope import isolated, reseed
from patchq.plan.schedule import Visit
from patchq.plan.seeds import Use, sequence
from patchq.records import Volume
from patchq.stats import Metrics
from patchq.transforms.deferred import Demand
from patchq.voxels import copied

_RETRY_AFTER = (0.1, 0.4, 1.5)


class Loaded(NamedTuple):
    """A volume, and the cache entry whose mapped voxels it has, if it has."""

    volume: Volume
    entry: CacheEntry | None = None


class VolumeSource:
    """Loads and transforms a dataset's subjects, and fills the cache on the way.

    Only the voxels of a volume that was asked for as `private` may be changed in place.
    """

    def __init__(self, catalogue: Catalogue, cache_dir: str | os.PathLike[str] | None) -> None:
        self.catalogue = catalogue
        self.cache = None if cache_dir is None else Cache(Path(cache_dir).expanduser().absolute())
        self._heads: dict[int, tuple[int, Head]] = {}
        self._finders: dict[int, GeneratorFinder] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_heads": {}, "_finders": {}}

    def load(
        self,
        visit: Visit,
        metrics: Metrics,
        *,
        private: bool = False,
        thorough: bool = False,
        demand: Demand | None = None,
    ) -> Loaded:
        """The visit's volume. A `thorough` load bypasses the cache and verifies every byte of the files.

        With a `demand`, its images may be `Deferred`.
        """
        for pause in _RETRY_AFTER:
            try:
                return self._load(visit, metrics, private, thorough, demand)
            except Exception as error:
                if not any(getattr(e, "errno", None) in (errno.EIO, errno.ESTALE) for e in _causes(error)):
                    raise
            time.sleep(pause)
        return self._load(visit, metrics, private, thorough, demand)

    def through_cache(self, visit: Visit, metrics: Metrics, *, private: bool = False) -> Loaded | None:
        """The volume after the head, from its entry, which is built if need be. None if it cannot be cached."""
        if self.cache is None or (source := self._stock_subject(visit)) is None:
            return None
        head = self.head(visit)
        if not head.steps and all(map(subjects.is_loaded, subjects.images_of(source).values())):
            return None
        try:
            with metrics.timing("read"):
                loaded = self.cached_volume(visit, head.key(source), private=private)
            if loaded is None:
                key = self.head(visit, again=True).key(source)
                with self.cache.locked(key, metrics):
                    if (loaded := self.cached_volume(visit, key, private=private)) is None:
                        return self._build_entry(visit, key, metrics, private)
        except Uncertain as reason:
            metrics.warnings.append(_not_cached(reason))
            return None
        metrics.visits["hit"] += 1
        return loaded

    def cached_volume(self, visit: Visit, key: str, *, private: bool = False) -> Loaded | None:
        """The entry with `key` as the volume of `visit`, or None if there is no such entry."""
        assert self.cache is not None
        source, head = self.catalogue.subjects[visit.subject], self.head(visit)

        def decode(file: Container) -> Volume:
            return volume_of(Codec(source, head.objects, file.blobs).decode(file.value["subject"]))

        try:
            entry = self.cache.open(key, decode, private)
        except KeyError:  # It names a function that this process's head has since lost.
            return None
        if entry is None:
            return None
        return Loaded(entry.volume if head.sees_attributes else with_values_of(source, entry.volume), entry)

    def head(self, visit: Visit, *, again: bool = False) -> Head:
        """The steps that are cached. They are fingerprinted once an epoch, and `again` before anything is stored."""
        origin, _ = self.catalogue.locate(visit.subject)
        epoch, head = self._heads.get(id(origin), (None, None))
        if head is None or again or epoch != visit.epoch:
            head = Head.of(steps_of(origin.transform))
            self._heads[id(origin)] = visit.epoch, head
        return head

    def _stock_subject(self, visit: Visit) -> Subject | None:
        """The unloaded subject, if the queue may load and transform it in its dataset's place."""
        origin, _ = self.catalogue.locate(visit.subject)
        return self.catalogue.subjects[visit.subject] if origin.stock else None

    @contextlib.contextmanager
    def _loading(self, visit: Visit, metrics: Metrics, thorough: bool) -> Iterator[None]:
        """The block that a dataset and its transform run in."""
        origin, _ = self.catalogue.locate(visit.subject)
        if id(origin) not in self._finders:
            root = ("transform", origin.transform) if origin.stock else ("dataset", origin.dataset)
            self._finders[id(origin)] = GeneratorFinder(*root, opaque=(Subject, Image))
        generators = self._finders[id(origin)].find(metrics.warnings)
        with isolated(sequence(visit, Use.LOAD), generators), checked_reads(metrics, thorough):
            yield

    def _load(self, visit: Visit, metrics: Metrics, private: bool, thorough: bool, demand: Demand | None) -> Loaded:
        origin, index = self.catalogue.locate(visit.subject)
        steps = steps_of(origin.transform)
        if self.cache is not None and not thorough:
            writable = private or len(self.head(visit).steps) < len(steps)
            if (loaded := self.through_cache(visit, metrics, private=writable)) is not None:
                done = len(self.head(visit).steps)  # A miss fingerprints the head again, and may shorten it.
                if done == len(steps):
                    return loaded
                subject = whole_subject(loaded.volume)
                subject = subject if writable else subjects.deep_copy(subject, copied)
                with self._loading(visit, metrics, thorough=False):
                    return Loaded(_run(subject, steps, visit, metrics, demand, first=done).volume())
        metrics.visits["uncached"] += 1
        with self._loading(visit, metrics, thorough):
            if (source := self._stock_subject(visit)) is not None:
                subject = _read(source, origin, metrics, private=private or bool(steps))
                return Loaded(_run(subject, steps, visit, metrics, demand).volume())
            with metrics.timing("transform", origin.getter_name):
                subject = subjects.require_subject(origin.dataset[index], "The dataset")
                # The dataset may hand out a subject that it keeps.
                subject = subjects.deep_copy(subject, torch.clone if private else None)
                subjects.load(subject)
            return Loaded(volume_of(subject))

    def _build_entry(self, visit: Visit, key: str, metrics: Metrics, private: bool) -> Loaded:
        assert self.cache is not None
        origin, _ = self.catalogue.locate(visit.subject)
        source, head = self.catalogue.subjects[visit.subject], self.head(visit)
        metrics.visits["miss" if self.cache.writable else "uncached"] += 1
        # A stock transform may load an image that it holds, which would change its own fingerprint.
        steps = [
            step if isinstance(step, Vouched) or head.sees_attributes else copy.deepcopy(step) for step in head.steps
        ]
        with self._loading(visit, metrics, thorough=self.cache.writable):
            subject = _run(_read(source, origin, metrics, private=True), steps, visit, metrics).subject()
            subjects.load(subject)
        subjects.make_contiguous(subject)
        with metrics.timing("read"):
            try:
                if Head.of(steps_of(origin.transform)).key(source) != key:
                    raise Uncertain("its files or its transform changed while it was being preprocessed")
                codec = Codec(source, head.objects, [])
                value = codec.encode(subject if head.sees_attributes else subjects.only_images(subject, source))
            except Uncertain as reason:
                metrics.warnings.append(_not_cached(reason))
                return Loaded(volume_of(subject))
            sources = self.catalogue.files(visit.subject)
            self.cache.store(key, {"sources": sources, "subject": value}, codec.blobs, metrics)
            return self.cached_volume(visit, key, private=private) or Loaded(volume_of(subject))


def _read(source: Subject, origin: Origin, metrics: Metrics, *, private: bool) -> Subject:
    with metrics.timing("read"):
        subject = copy.deepcopy(source) if private else subjects.shallow_copy(source)
        if origin.preloads:
            subjects.load(subject)
    return subject


def _run(
    subject: Subject, steps: list[Any], visit: Visit, metrics: Metrics, demand: Demand | None = None, first: int = 0
) -> Run:
    """Run the steps from `first` on. Each has its own seed and sees the same memory order, whatever was cached."""
    run = Run(subject, functools.partial(metrics.timing, "transform"), demand)
    with metrics.timing("transform"):
        for number in range(first, len(steps)):
            if all(map(is_fixed, steps[:number])):
                subjects.make_contiguous(run.subject())
            reseed(sequence(visit, Use.TRANSFORM, number))
            run.apply(steps[number])
    return run


def _not_cached(reason: Uncertain) -> str:
    return f"A subject is not cached, because {reason}. patchq.cacheable() can vouch for a reader or a transform."


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
