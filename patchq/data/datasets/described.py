"""Find the description of the dataset that a subject's files belong to."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from patchq.core.errors import ArgumentError
from patchq.data.datasets.description import SPLITS, Description

_FOLDERS = frozenset(f"images{suffix}" for split in SPLITS.values() for suffix in split.suffixes)

listed: dict[str, Description] = {}
"""The descriptions that `load_subjects` has read, by the first file of each subject that they list."""


def remember(description: Description, subjects: Iterable[Sequence[str]]) -> None:
    """Note that a description lists these subjects. Each is given by its files."""
    listed.update(dict.fromkeys((files[0] for files in subjects if files), description))


def description_of(files: Sequence[str]) -> Description | None:
    """Return the description that lists a subject with these files, or that lies beside their `imagesTr` folder."""
    if not files:
        return None
    if (known := listed.get(files[0])) is not None:
        return known
    if (folder := Path(files[0]).absolute().parent).name not in _FOLDERS:
        return None
    try:
        status = os.stat(file := folder.parent / "dataset.json")
        return _read(file, status.st_size, status.st_mtime_ns)
    except (OSError, ArgumentError):
        return None


@functools.lru_cache(maxsize=64)
def _read(file: Path, *_: int) -> Description:
    return Description.read(file, None)
