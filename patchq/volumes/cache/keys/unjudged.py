"""Use the cache entries of earlier releases, which did not judge their subjects."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from patchq.data.files.headers import itk_header
from patchq.data.files.members import extension
from patchq.data.files.remote.urls import Url
from patchq.data.subjects import Subject
from patchq.data.subjects.access import images_of, is_loaded, own_reader, paths_of
from patchq.transforms.constants import constants_of
from patchq.transforms.own_steps import FixedStep
from patchq.transforms.steps import leaf_steps, may_blur_labels
from patchq.volumes.cache import notes
from patchq.volumes.cache.folder import Cache
from patchq.volumes.cache.keys.fingerprint import Fingerprint
from patchq.volumes.cache.keys.prefix import CachedPrefix, Key
from patchq.volumes.cache.keys.version_1 import EntriesV1

_READ_AS_BEFORE = (".nii", ".hdr", ".img", ".nrrd", ".nhdr", ".mha", ".mhd", ".mgz", ".mgh")
_SOUND = b"sound"


class UnjudgedEntries:
    """Finds the entry that an earlier release has made of a subject, if it holds what would be made today."""

    def __init__(self, cache: Cache) -> None:
        self._cache, self.version_1 = cache, EntriesV1(cache)
        self._verdicts: dict[str, bool] = {}
        self._prefixes: dict[str, CachedPrefix] = {}

    def names(
        self, index: int, source: Subject, prefix: CachedPrefix, key: Key, if_sound: Callable[[], Subject | None]
    ) -> Iterator[str]:
        """Yield the names of such entries. `if_sound` reads the subject. Its verdict is kept in a note."""
        if key.unjudged is None or not _is_made_as_before(source, prefix.steps):
            return
        released = self._as_released(prefix)
        old_key = key.unjudged if released is prefix else released.key(source, self._cache.folder).unjudged
        names = (*self._cache.keys(old_key or key.unjudged), self.version_1.name_of(index, source, prefix))
        for name in (name for name in names if name and self._cache.path(name).exists()):
            if key.name not in self._verdicts:
                was_noted = notes.read(note := self._cache.folder / f"{key.name}.patchq.source") == _SOUND
                self._verdicts[key.name] = was_noted or _gives_the_same(source, if_sound(), prefix.steps)
                if self._verdicts[key.name] and not was_noted:
                    notes.write(note, _SOUND)
            if self._verdicts[key.name]:
                yield name

    def _as_released(self, prefix: CachedPrefix) -> CachedPrefix:
        if not any(isinstance(step, FixedStep) for step in prefix.steps):
            return prefix
        if prefix.digest not in self._prefixes:
            steps = [step.as_released() if isinstance(step, FixedStep) else step for step in prefix.steps]
            self._prefixes[prefix.digest] = CachedPrefix(steps, list(map(Fingerprint, steps)))
        return self._prefixes[prefix.digest]


def _is_made_as_before(source: Subject, steps: Sequence[Any]) -> bool:
    """Tell whether the earlier releases may have made the same voxels, as far as is known without reading them."""
    if any(may_blur_labels(step) or any(map(constants_of, leaf_steps(step))) for step in steps):
        return False  # Its labels may be mixed, or a number may have overflowed.
    lazy = [image for image in images_of(source).values() if not is_loaded(image)]
    paths = [path for one in lazy for path in paths_of(one)]
    are_as_before = all(extension(path) in _READ_AS_BEFORE and not isinstance(path, Url) for path in paths)
    return are_as_before and all(own_reader(one) is None for one in lazy)


def _gives_the_same(source: Subject, loaded: Subject | None, steps: Sequence[Any]) -> bool:
    own = [number for number, step in enumerate(steps) if isinstance(step, FixedStep)]
    if loaded is None or (own and not (own == [0] and steps[0].is_as_released(loaded))):
        return False
    for image in images_of(source).values():  # The earlier releases never turned a channel's file to match.
        if not is_loaded(image) and len(paths := paths_of(image)) > 1:
            headers = list(map(itk_header, paths))
            if None in headers or len({tuple(map(round, one.GetDirection())) for one in headers if one}) > 1:
                return False
    return True
