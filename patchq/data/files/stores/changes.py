"""Notice that a store changes while it is open. Its library would give zeros, or a mixture of old and new voxels."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable
from pathlib import Path

from patchq.core.errors import SubjectError


def changed_while_read(path: Path | str) -> SubjectError:
    return SubjectError(
        f"{path} was changed, moved or deleted while it was being read. "
        "Change a store only between epochs, and write results to another file."
    )


class Watch:
    """Some files as they were when a store was opened. A folder counts as changed only if it is replaced."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._stamps = {name: _stamp(name) for name in map(os.path.abspath, paths)}

    def require_unchanged(self) -> None:
        for name, stamp in self._stamps.items():
            if _stamp(name) != stamp:
                raise changed_while_read(name)


def _stamp(name: str) -> tuple[int, ...] | None:
    try:
        status = os.stat(name)
    except (OSError, ValueError):  # A subclass of the reader may take a path that is no file.
        return None
    return (status.st_ino,) if stat.S_ISDIR(status.st_mode) else (status.st_ino, status.st_size, status.st_mtime_ns)
