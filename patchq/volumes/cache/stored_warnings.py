"""Store a subject's warnings with its cache entry, and give them again when the entry is used."""

from __future__ import annotations

import contextlib
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from patchq.core.visit_log import VisitLog

StoredWarnings = dict[str, list[str]]
"""patchq's warnings about the files, and the `RuntimeWarning`s that TorchIO and NumPy gave about the voxels."""


@contextlib.contextmanager
def noting(log: VisitLog) -> Iterator[StoredWarnings]:
    """Collect the warnings that are given in the block. They are still shown, under the user's filters."""
    stored: StoredWarnings = {"files": [], "voxels": []}
    show, before = warnings.showwarning, len(log.warnings)

    def note(message: Warning | str, category: type[Warning], *rest: Any, **named: Any) -> None:
        if issubclass(category, RuntimeWarning):
            stored["voxels"].append(str(message))
        show(message, category, *rest, **named)

    warnings.showwarning = note
    try:
        yield stored
    finally:
        warnings.showwarning = show
    stored["files"] = log.warnings[before:]


def repeat(entry: Mapping[str, Any], present_files: Callable[[], list[str]], log: VisitLog) -> None:
    """Give an entry's warnings, with the paths that its files have now."""
    if (stored := entry.get("warnings")) is None:
        return
    now = dict(zip(entry["sources"], present_files(), strict=False))
    old_paths = re.compile("|".join(map(re.escape, sorted(now, key=len, reverse=True))) or "(?!)")
    ours, theirs = (
        [old_paths.sub(lambda old: now[old[0]], text) for text in stored[key]] for key in ("files", "voxels")
    )
    log.warnings += ours
    for text in theirs:
        warnings.warn(text, RuntimeWarning, stacklevel=1)
