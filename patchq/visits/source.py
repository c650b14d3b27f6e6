"""From a visit to its transformed volume, through the cache if there is one."""

from __future__ import annotations

import copy
import errno
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torchio as tio

from patchq.adapter import subjects
from patchq.adapter.reader_hook import checked_reads
from patchq.adapter.steps import Vouched, is_fixed, name_of, steps_of
from patchq.adapter.subjects import HISTORY, assemble, extras_of, images_of, require_subject
from patchq.cache.codec import Codec
from patchq.cache.container import Container
from patchq.cache.fingerprint import Uncertain
from patchq.cache.folder import Cache, CacheEntry
from patchq.cache.head import Head
from patchq.datasets.catalogue import Catalogue, Origin
from patchq.plan.schedule import Visit
from patchq.plan.seeds import Use, isolated, reseed, sequence
from patchq.stats import Metrics

_RETRY_AFTER = (0.1, 0.4, 1.5)


class Volume(NamedTuple):
    subject: tio.Subject
    entry: CacheEntry | None = None
    """Set if the subject's voxels are this entry's mapped ones."""


class Source:
    def __init__(self, catalogue: Catalogue, cache_dir: Path | None) -> None:
        self.catalogue = catalogue
        self.cache = None if cache_dir is None else Cache(cache_dir)
        self._heads: dict[int, tuple[int, Head]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_heads": {}}

    def open(self, visit: Visit, metrics: Metrics, private: bool = False, thorough: bool = False) -> Volume:
        """Read and transform. Only a `private` volume may be changed in place."""
        for pause in _RETRY_AFTER:
            try:
                return self._open(visit, metrics, private, thorough)
            except Exception as error:
                if not any(getattr(e, "errno", None) in (errno.EIO, errno.ESTALE) for e in _causes(error)):
                    raise
            time.sleep(pause)
        return self._open(visit, metrics, private, thorough)

    def stored(self, visit: Visit, key: str, private: bool = False) -> Volume | None:
        """The entry with `key`, as the subject of `visit`."""
        assert self.cache is not None
        source, head = self.catalogue.subjects[visit.subject], self.head(visit)

        def decode(file: Container) -> tio.Subject:
            return Codec(source, head.objects, file.blobs).decode(file.value["subject"])

        try:
            entry = self.cache.open(key, decode, private)
        except KeyError:  # It names a function that this process's head has since lost.
            return None
        if entry is None:
            return None
        subject = entry.subject if head.sees_attributes else _with_attributes(entry.subject, source)
        return Volume(subjects.detached(subject, lambda data: data) if private else subject, entry)

    def at_hand(self, visit: Visit) -> Volume | None:
        """The finished volume, if getting it takes no more than finding its entry."""
        if self.cache is None or (source := self._stock_subject(visit)) is None:
            return None
        head = self.head(visit)
        if head.ending or any(map(subjects.is_loaded, images_of(source).values())):
            return None
        return self.stored(visit, head.key(source))

    def head(self, visit: Visit, again: bool = False) -> Head:
        """Fingerprinted once an epoch, and before anything is stored."""
        origin, _ = self.catalogue.locate(visit.subject)
        epoch, head = self._heads.get(id(origin), (None, None))
        if head is None or again or epoch != visit.key[0]:
            head = Head.of(steps_of(origin.transform))
            self._heads[id(origin)] = visit.key[0], head
        return head

    def fill(self, visit: Visit, metrics: Metrics, private: bool = False) -> Volume | None:
        """The subject after the head, from its entry, which is built if need be. None if it is not cached."""
        if self.cache is None or (source := self._stock_subject(visit)) is None:
            return None
        head = self.head(visit)
        if not head.steps and all(map(subjects.is_loaded, images_of(source).values())):
            return None
        try:
            with metrics.timing("read"):
                volume = self.stored(visit, head.key(source), private)
            if volume is None:
                key = self.head(visit, again=True).key(source)
                with self.cache.locked(key, metrics):
                    if (volume := self.stored(visit, key, private)) is None:
                        return self._build(visit, key, metrics, private)
        except Uncertain as reason:
            metrics.warnings.append(_not_cached(reason))
            return None
        metrics.visits["hit"] += 1
        return volume

    def _stock_subject(self, visit: Visit) -> tio.Subject | None:
        """The unloaded subject, if the queue may load and transform it in its dataset's place."""
        origin, _ = self.catalogue.locate(visit.subject)
        return self.catalogue.subjects[visit.subject] if origin.stock else None

    def _open(self, visit: Visit, metrics: Metrics, private: bool, thorough: bool) -> Volume:
        origin, index = self.catalogue.locate(visit.subject)
        steps = steps_of(origin.transform)
        if self.cache is not None and not thorough:
            rest = len(self.head(visit).steps) < len(steps)
            if (volume := self.fill(visit, metrics, private or rest)) is not None:
                if (done := len(self.head(visit).steps)) == len(steps):
                    return volume
                subject = volume.subject if private or rest else copy.deepcopy(volume.subject)
                with isolated(sequence(visit, Use.LOAD)), checked_reads(metrics):
                    return Volume(_transformed(subject, steps, range(done, len(steps)), visit, metrics))
        metrics.visits["uncached"] += 1
        with isolated(sequence(visit, Use.LOAD)), checked_reads(metrics, thorough):
            if (source := self._stock_subject(visit)) is not None:
                subject = _loaded(source, origin, private or bool(steps), metrics)
                return Volume(_transformed(subject, steps, range(len(steps)), visit, metrics))
            with metrics.timing("transform"):
                subject = require_subject(origin.dataset[index], "The dataset")
                # The dataset may hand out a subject that it keeps.
                subject = subjects.detached(subject, lambda data: data.clone() if private else data)
                subjects.load(subject)
            return Volume(subject)

    def _build(self, visit: Visit, key: str, metrics: Metrics, private: bool) -> Volume:
        assert self.cache is not None
        origin, _ = self.catalogue.locate(visit.subject)
        source, head = self.catalogue.subjects[visit.subject], self.head(visit)
        metrics.visits["miss" if self.cache.writable else "uncached"] += 1
        # A stock transform may load an image that it holds, which would change its own fingerprint.
        steps = [
            step if isinstance(step, Vouched) or head.sees_attributes else copy.deepcopy(step) for step in head.steps
        ]
        with isolated(sequence(visit, Use.LOAD)), checked_reads(metrics, thorough=self.cache.writable):
            subject = _transformed(_loaded(source, origin, True, metrics), steps, range(len(steps)), visit, metrics)
        subjects.make_contiguous(subject)
        with metrics.timing("read"):
            try:
                if Head.of(steps_of(origin.transform)).key(source) != key:
                    raise Uncertain("its files or its transform changed while it was being preprocessed")
                codec = Codec(source, head.objects, [])
                value = codec.encode(subject if head.sees_attributes else _without_attributes(subject, source))
            except Uncertain as reason:
                metrics.warnings.append(_not_cached(reason))
                return Volume(subject)
            sources = self.catalogue.files(visit.subject)
            self.cache.store(key, {"sources": sources, "subject": value}, codec.blobs, metrics)
            return self.stored(visit, key, private) or Volume(subject)


def _loaded(source: tio.Subject, origin: Origin, private: bool, metrics: Metrics) -> tio.Subject:
    with metrics.timing("read"):
        subject = copy.deepcopy(source) if private else subjects.with_voxels(source)
        if origin.preloads:
            subjects.load(subject)
    return subject


def _transformed(subject: tio.Subject, steps: list[Any], which: range, visit: Visit, metrics: Metrics) -> tio.Subject:
    """Each step has its own seed and sees the same memory order, whichever steps the cache has spared."""
    with metrics.timing("transform"):
        for number in which:
            if all(map(is_fixed, steps[:number])):
                subjects.make_contiguous(subject)
            subject.update_attributes()
            reseed(sequence(visit, Use.TRANSFORM, number))
            subject = require_subject(steps[number](subject), f"The transform {name_of(steps[number])}")
        subject.update_attributes()
        subjects.load(subject)
    return subject


def _without_attributes(subject: tio.Subject, source: tio.Subject) -> tio.Subject:
    history = subject.applied_transforms[len(source.applied_transforms) :]
    return assemble(tio.Subject, images_of(subject), {HISTORY: history})


def _with_attributes(stored: tio.Subject, source: tio.Subject) -> tio.Subject:
    history = source.applied_transforms + stored.applied_transforms
    items = dict(source.items()) | dict(stored.items())
    return assemble(type(source), items, {**extras_of(source), HISTORY: history})


def _not_cached(reason: Uncertain) -> str:
    return f"A subject is not cached, because {reason}. patchq.cacheable() can vouch for a reader or a transform."


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
