"""Report one cause once, however many subjects it touches."""

from __future__ import annotations

import functools
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from patchq.core.refusals import Finding
from patchq.data.files.members import IMAGE_FILE
from patchq.data.files.remote.urls import is_url

MISSING = "missing"

Group = tuple[Finding, list[int]]
"""A finding, and the subjects that have it."""


def missing_file(path: Path, fix: str) -> Finding:
    return Finding(MISSING, f"{path} does not exist. {fix}", str(path))


def grouped(findings: Mapping[int, list[Finding]], files: Callable[[int], list[str]]) -> Iterator[Group]:
    """Yield the findings grouped by cause, in the subjects' order. `findings` must have every subject that was read."""
    why_missing = _MissingFiles(findings, files)
    groups: dict[tuple[str, object], list[tuple[int, Finding]]] = defaultdict(list)
    for index in sorted(findings):
        for number, finding in enumerate(findings[index]):
            cause = why_missing.cause(index, str(finding.cause)) if finding.kind == MISSING else finding.cause
            groups[finding.kind, cause or (index, number)].append((index, finding))
    for (kind, shared), group in groups.items():
        first, subjects = group[0][1], list(dict.fromkeys(index for index, _ in group))
        if kind == MISSING and len(group) > 1:
            first = Finding(kind, f"{len(group)} files do not exist, such as {first.cause}. {shared}")
        yield first, subjects


class _MissingFiles:
    """Finds what missing files have in common."""

    def __init__(self, findings: Mapping[int, list[Finding]], files: Callable[[int], list[str]]) -> None:
        self._files, self._endings = files, functools.cache(_endings_in)
        lost = {index: [str(one.cause) for one in own if one.kind == MISSING] for index, own in findings.items()}
        self._absent = Counter(_absent_folder(Path(file)) for own in lost.values() for file in own)
        places = [set(map(files(index).index, own)) for index, own in lost.items()]
        self._lacked_by_all = set.intersection(*places) if places else set()

    def cause(self, index: int, file: str) -> str | None:
        if is_url(file):
            return "Restore them, or correct how they are listed."
        if (folder := _absent_folder(path := Path(file))) is not None and self._absent[folder] > 1:
            unlabelled = ' If there are no labels, pass missing="zeros".' * folder.name.startswith("labels")
            return f"There is no folder {folder}. Correct the paths, or restore it.{unlabelled}"
        if other := self._endings(path.parent).get(IMAGE_FILE.sub("", path.name)):
            return f"Files of those names are there with the ending {other}. Correct the paths, or file_ending."
        if (place := self._files(index).index(str(path))) in self._lacked_by_all:
            return f"Every subject lacks its file number {place + 1}. Restore them, or correct how they are listed."
        return None


def _absent_folder(path: Path) -> Path | None:
    """Return the highest folder of a path that does not exist, or None."""
    return next((folder for folder in reversed(path.parents) if not os.path.isdir(folder)), None)


def _endings_in(folder: Path) -> dict[str, str]:
    """Return the ending of each image file in a folder, by the file's name without its ending."""
    found = filter(None, map(IMAGE_FILE.search, sorted(os.listdir(folder)) if os.path.isdir(folder) else ()))
    return {match.string[: match.start()]: match[0] for match in found}
