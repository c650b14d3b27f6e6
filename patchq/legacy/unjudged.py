"""Use the cache entries of earlier releases, which did not judge their subjects."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from patchq.adapter import Subject
from patchq.adapter.constants import constants_of
from patchq.adapter.steps import leaf_steps
from patchq.adapter.subjects import images_of, is_loaded, own_reader, paths_of
from patchq.cache import notes
from patchq.files.headers import itk_header
from patchq.files.members import extension

_READ_AS_BEFORE = (".nii", ".hdr", ".img", ".nrrd", ".nhdr", ".mha", ".mhd", ".mgz", ".mgh")
_SOUND = b"sound"


def is_made_as_before(subject: Subject, steps: Iterable[Any]) -> bool:
    """Tell whether the earlier releases made the same voxels from a subject's files, if the files are sound."""
    if not all(0 <= number < 128 for step in steps for part in leaf_steps(step) for number in constants_of(part)):
        return False  # Such a number may have overflowed.
    lazy = [image for image in images_of(subject).values() if not is_loaded(image)]
    return all(own_reader(one) is None and extension(path) in _READ_AS_BEFORE for one in lazy for path in paths_of(one))


def _has_channels_on_one_grid(subject: Subject) -> bool:
    """Tell whether the files of each image have one grid. The earlier releases never turned a file to match."""
    for image in images_of(subject).values():
        if not is_loaded(image) and len(paths := paths_of(image)) > 1:
            headers = list(map(itk_header, paths))
            if None in headers or len({tuple(map(round, one.GetDirection())) for one in headers if one}) > 1:
                return False
    return True


class UnjudgedEntries:
    """Judges the subject of such an entry once, and leaves a note in the cache if it is sound."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._verdicts: dict[str, bool] = {}

    def can_use(self, name: str, subject: Subject, is_sound: Callable[[], bool]) -> bool:
        if name not in self._verdicts:
            was_noted = notes.read(note := self._folder / f"{name}.patchq.source") == _SOUND
            self._verdicts[name] = was_noted or (is_sound() and _has_channels_on_one_grid(subject))
            if self._verdicts[name] and not was_noted:
                notes.write(note, _SOUND)
        return self._verdicts[name]
