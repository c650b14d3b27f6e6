"""A dataset as columns, whether it came from a table, a list or a folder, and the subjects that are made from them."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from patchq.core.errors import ArgumentError, first_few
from patchq.core.refusals import refuse
from patchq.data.files.remote.folders import exists
from patchq.data.files.remote.urls import Places, as_path
from patchq.data.files.stores.array_reader import ArrayReader
from patchq.data.files.stores.arrays import is_array_file
from patchq.data.subjects import Image, Subject
from patchq.data.subjects.access import lazy_image, new_subject
from patchq.data.subjects.readers import Reader, Spacing

_LABEL_NAME = re.compile(
    r"((label|mask|seg|segmentation|truth|annotation|contour|delineation)s?(map)?|(^|[\W_])(gts?|lbls?|annot?|[gcp]tv))"
    r"\d*($|[\W_])"
)


def refuse_listing(source: Path | str, message: str) -> None:
    """Refuse a fault in a table, a list or a description."""
    refuse("description" if Path(source).name == "dataset.json" else "table", message, error=ArgumentError)


class Choices(NamedTuple):
    """The arguments of `load_subjects`."""

    split: str = "train"
    channels: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    zeros: bool = False
    encoding: str | None = None
    root: Path | None = None
    patterns: Mapping[str, str] | None = None
    places: Places = Places()
    """The storages that the paths have named so far. `load_subjects` gives each call its own."""

    def names_an_image(self, name: str) -> bool:
        return name in ("image", "label") or name in self.channels or name in self.labels

    def is_label(self, name: str) -> bool:
        return name in self.labels or bool(_LABEL_NAME.search(name.lower()))


@dataclass
class Cases:
    """The values that a table, a list or a folder gives for each subject."""

    source: Path | str
    places: Sequence[str]
    """The position of each case in `source`, for messages."""
    columns: dict[str, list[Any]] = field(default_factory=dict)
    """Each column's values. A None leaves the key out of that subject."""
    images: set[str] = field(default_factory=set)
    """The columns whose cells are lists of files. An empty list is an empty cell."""
    spacings: dict[Path, Spacing] = field(default_factory=dict)
    """The spacings of the files that do not store their own."""
    encoding: str = "utf-8"
    """The encoding that `source` was read in."""

    def add_images(self, name: str, cells: list[list[Path]]) -> None:
        self.columns[name] = cells
        self.images.add(name)

    def fault(self, place: int, cause: str) -> ArgumentError:
        return ArgumentError(f"{self.source}, {self.places[place]}: {cause}")

    def refuse(self, place: int, cause: str) -> None:
        refuse_listing(self.source, str(self.fault(place, cause)))

    def warn(self, place: int, oddity: str) -> None:
        warnings.warn(str(self.fault(place, oddity)), stacklevel=2)


def subjects_of(cases: Cases, choices: Choices) -> list[Subject]:
    _require_columns(cases, choices)
    if choices.encoding is None and not cases.encoding.startswith("utf"):
        _refuse_misread_path(cases, choices.root or as_path(cases.source).parent)
    return [_subject(cases, place, choices) for place in range(len(cases.places))]


def _refuse_misread_path(cases: Cases, root: Path) -> None:
    cells = (pair for name in sorted(cases.images) for pair in enumerate(cases.columns[name]))
    for place, path in ((place, path) for place, cell in cells for path in cell):
        if not (str(path).removeprefix(str(root)).isascii() or exists(path)):
            cause = f"{path} does not exist. The cause may be the text's encoding, which was read as {cases.encoding}."
            return cases.refuse(place, f"{cause} Save it as UTF-8, pass encoding=, or restore the file.")


def _require_columns(cases: Cases, choices: Choices) -> None:
    for name in (*choices.channels, *choices.labels):
        if name not in cases.images:
            shown = first_few(map(repr, cases.columns), 20)
            raise ArgumentError(f"{cases.source} has no column or key {name!r}. Choose among {shown}.")
    added = [f"has_{name}" for name in cases.images] if choices.zeros else []
    added += ["image"] if choices.channels and "image" not in choices.channels else []
    if taken := sorted(cases.columns.keys() & added):
        cause = "channels makes" if taken[0] == "image" else 'missing="zeros" adds'
        raise ArgumentError(f"{cases.source} has a column {taken[0]!r}, and {cause} one of that name. Rename it.")


def _subject(cases: Cases, place: int, choices: Choices) -> Subject:
    cells = {name: column[place] for name, column in cases.columns.items() if column[place] is not None}
    files = {name: cell for name, cell in cells.items() if name in cases.images}
    present = sorted((name for name in files if files[name]), key=choices.is_label)
    if not present or (len(present) < len(files) and not choices.zeros):
        empty = next(name for name in files if not files[name])
        fix = ', or pass missing="zeros"' if present else ""
        raise cases.fault(place, f"{empty} is empty. Give its file, or remove the row{fix}.")
    grid = files[present[0]][0]
    items: dict[str, Any] = {}
    for name, cell in cells.items():
        if name in choices.channels and "image" not in items:
            items["image"] = _image(cases, place, [files[channel] for channel in choices.channels], grid, False)
        if name not in choices.channels or name in choices.labels:
            items[name] = _image(cases, place, [cell], grid, choices.is_label(name)) if name in files else cell
    if choices.zeros:
        items |= {f"has_{name}": bool(cell) for name, cell in files.items()}
    return new_subject(items)


def _image(cases: Cases, place: int, cells: list[list[Path]], grid: Path, is_label: bool) -> Image:
    """Make one image whose channels are the cells' files. An empty cell gives zeros, on the grid of the file `grid`."""
    parts: list[Path | None] = [part for cell in cells for part in cell or [None]]  # type: ignore[list-item]
    files = [part for part in parts if part is not None]
    if None in parts and len(set(files)) < len(files):
        raise cases.fault(place, "one file is given for two channels, and another is empty. Give each its own file.")
    reader = Reader(tuple(parts) if None in parts else (), is_label, cases.spacings.get((files or [grid])[0]))
    path = files if len(files) > 1 else (files or [grid])[0]
    arrays = list(map(is_array_file, files))
    if not (reader.parts or reader.spacing) and len(set(arrays)) == 1:
        return lazy_image(path, is_label=is_label, reader=ArrayReader() if arrays[0] else None)
    return lazy_image(path, is_label=is_label, reader=reader)
