"""Find the cache entries of format version 1. Their keys are made in another way, which must never change."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from patchq.data.files.members import stamps
from patchq.data.subjects import Subject
from patchq.data.subjects.access import ImageFacts
from patchq.volumes.cache.folder import Cache
from patchq.volumes.cache.keys.fingerprint import Fingerprint
from patchq.volumes.cache.keys.prefix import CachedPrefix, versions


class FingerprintV1(Fingerprint):
    """The digest of version 1, for TorchIO's own steps and reader. It knows a file by its path and times."""

    def _file(self, path: Path, is_source: bool = False) -> Any:
        return stamps(path)

    def _add_bytes(self, raw: Any) -> None:
        self._hash.update(raw)

    def _settings_of(self, facts: ImageFacts) -> tuple[Any, ...]:
        return facts.path, *facts.settings


class EntriesV1:
    """Looks for version 1 entries in one cache, once for each subject that has none."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._without_entry: set[int] = set()
        self._known: WeakKeyDictionary[CachedPrefix, tuple[FingerprintV1, Callable[[], dict[str, Any]]]]
        self._known = WeakKeyDictionary()

    def name_of(self, index: int, subject: Subject, prefix: CachedPrefix) -> str | None:
        """Return the name of the subject's entry, if there is one."""
        if self._cache.compression or index in self._without_entry:
            return None
        if not (prefix.has_other_dtype(subject) or (steps := self._of(prefix)[0]).seen.folders):
            name = prefix.with_subject(FingerprintV1(steps.digest().encode()), subject).digest()
            if os.path.exists(self._cache.path(name)):
                return name
        self._without_entry.add(index)
        return None

    def objects(self, prefix: CachedPrefix) -> dict[str, Any]:
        """Return the functions and images that a stored history may refer to, by their digests."""
        return self._of(prefix)[1]()

    def _of(self, prefix: CachedPrefix) -> tuple[FingerprintV1, Callable[[], dict[str, Any]]]:
        if prefix not in self._known:
            things = (steps := FingerprintV1(versions(1), prefix.steps)).seen.objects.values()
            by_digest = functools.cache(lambda: {_StoredNameV1(one, strict=False).digest(): one for one in things})
            self._known[prefix] = steps, by_digest
        return self._known[prefix]


class _StoredNameV1(FingerprintV1):
    """The digest by which a version 1 entry names a function. It has the function's code, and not its globals."""

    def _add_parts(self, parts: dict[str, Any]) -> None:
        """Add nothing."""

    def _is_first_visit(self, value: Any) -> bool:
        return True
