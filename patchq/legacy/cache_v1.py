"""Find the cache entries of format version 1. Their keys are made in another way, which must never change."""

from __future__ import annotations

import functools
import os
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from patchq.adapter import Subject
from patchq.adapter.reader_hook import warnings_from_headers
from patchq.adapter.subjects import ImageFacts, images_of
from patchq.cache.code import class_members
from patchq.cache.fingerprint import Fingerprint
from patchq.cache.folder import Cache
from patchq.cache.prefix import CachedPrefix, Key, last_change, versions
from patchq.files.members import stamps


class FingerprintV1(Fingerprint):
    """The digest of version 1. It knows a file by its path and times, and sees less of users' code.

    Where it leaves out something that today's digest holds, it sets `seen.blind`, and the old entry is not trusted.
    """

    def _add_parts(self, parts: dict[str, Any]) -> None:
        self.seen.blind |= any(id(part) not in self.seen.objects for part in parts.values())

    def _file(self, path: Path, is_source: bool = False) -> Any:
        return stamps(path)

    def _add_bytes(self, raw: Any) -> None:
        self._hash.update(raw)

    def _settings_of(self, facts: ImageFacts) -> tuple[Any, ...]:
        return facts.path, *facts.settings

    def _digest_in(self, parameters: Any) -> Any:
        self.seen.blind |= parameters.legacy_digest is None
        return parameters.legacy_digest

    def _note_repeat(self, number: int) -> None:
        """Do nothing, since version 1 left no mark for an object that it met again."""

    def _note_class(self, name: str) -> None:
        self._note(name)

    def _add_state(self, kind: Any, state: dict[str, Any], attributes: dict[str, Any] | None) -> None:
        self.add([getattr(kind, method) for method in ("__call__", "apply_transform") if method in dir(kind)])
        self.add(attributes)
        self._add_parts({key: part for key, part in class_members(kind).items() if key not in (attributes or ())})
        self.seen.blind |= any(key not in (attributes or ()) for key in state)

    def _enters(self, function: types.FunctionType) -> bool:
        return True


class EntriesV1:
    """Looks for version 1 entries in one cache, once for each subject that has none."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._without_entry: set[int] = set()
        self._warnings: dict[str, list[str | None]] = {}
        """By key, the warnings that an entry does not store. A None means that the entry may hold a wrong read."""
        self._known: WeakKeyDictionary[CachedPrefix, tuple[FingerprintV1, Callable[[], dict[str, Any]]]]
        self._known = WeakKeyDictionary()

    def keys(self, index: int, subject: Subject, prefix: CachedPrefix, warnings: list[str]) -> Iterator[Key]:
        """Yield the subject's key if its entry exists and can be trusted. Ask for no more if that entry opens."""
        if self._cache.compression or index in self._without_entry:
            return
        steps, _ = self._of(prefix)
        whole = prefix.with_subject(FingerprintV1(steps.digest().encode()), subject)
        is_blind = steps.seen.blind or whole.seen.blind or prefix.has_other_dtype(subject)
        if not is_blind and os.path.exists(self._cache.path(name := whole.digest())):
            if name not in self._warnings:
                found = map(warnings_from_headers, images_of(subject).values())
                self._warnings[name] = [text for texts in found for text in ([None] if texts is None else texts)]
            if None not in self._warnings[name]:
                warnings += filter(None, self._warnings[name])
                yield Key(name, last_change(prefix.trees(subject, whole, self._cache.folder, [])))
        self._without_entry.add(index)

    def objects(self, prefix: CachedPrefix) -> dict[str, Any]:
        """Return the functions and images that a stored history may refer to, by their digests."""
        return self._of(prefix)[1]()

    def _of(self, prefix: CachedPrefix) -> tuple[FingerprintV1, Callable[[], dict[str, Any]]]:
        if prefix not in self._known:
            things = (steps := FingerprintV1(versions(1), prefix.steps)).seen.objects.values()
            by_digest = functools.cache(lambda: {FingerprintV1(one, strict=False).digest(): one for one in things})
            self._known[prefix] = steps, by_digest
        return self._known[prefix]
