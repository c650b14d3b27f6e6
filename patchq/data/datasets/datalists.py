"""Read the cases that a JSON description, or a list of dicts, gives one by one."""

from __future__ import annotations

import functools
import json
import os
import re
import reprlib
from collections import Counter
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import numpy as np

from patchq.core.errors import ArgumentError, without_secrets
from patchq.data.datasets.cases import Cases, Choices
from patchq.data.datasets.catalogue import NUM_SAMPLES
from patchq.data.datasets.description import Description
from patchq.data.datasets.rows import MAX_CELLS
from patchq.data.files.headers import on_one_grid
from patchq.data.files.members import IMAGE_FILE
from patchq.data.files.remote.folders import exists
from patchq.data.files.remote.urls import Url
from patchq.data.subjects.access import is_reserved

_VARIABLE = re.compile(r"\$\{?(\w+)")
_PROVENANCE = re.compile(r"name|orig|source|src|(^|_)u?id$", re.IGNORECASE)


class _Short(reprlib.Repr):
    """Shortens a value for a message. A URL first loses its secrets, which could not be found in the shortened text."""

    def repr_str(self, x: str, level: int) -> str:
        return super().repr_str(without_secrets(x), level)


_SHORT = _Short()


def cases_of_list(description: Description | None, listed: list[Any], choices: Choices, first: str = "image") -> Cases:
    """Return the cases. `first` is the key that becomes `image`; nnU-Net has another name.

    A description's cases are sorted by their files. A user's own list, which has no description, keeps its order.
    """
    source = "The list" if description is None else description.file
    root = choices.root or (Path.cwd() if description is None else description.file.parent)
    files = functools.partial(_files, source, functools.partial(choices.places.at, root), variables=first != "image")
    entries = [{first: entry} if isinstance(entry, str) and choices.split == "test" else entry for entry in listed]
    required = [] if choices.zeros else [key for key in (first, "label") if _any_has(entries, key)]
    for entry in entries:
        if not isinstance(entry, dict) or not all(files(entry.get(key)) for key in required):
            needed = " and ".join(f'"{key}"' for key in required or [first])
            raise ArgumentError(
                f"{source} has a case without the paths {needed}: {_SHORT.repr(entry)}. "
                'Give them, or pass missing="zeros".'
            )
    entries = [{"image" if key == first else key: value for key, value in entry.items()} for entry in entries]
    keys = dict.fromkeys(key for key in ("image", "label") if _any_has(entries, key))
    keys |= dict.fromkeys(key for entry in entries for key in entry)
    if len(keys) * len(entries) > MAX_CELLS:
        raise ArgumentError(f"{source} has more than {MAX_CELLS:,} cases × keys. Drop keys, or split it.")
    order = [([files(entry.get(key)) or [] for key in ("image", "label")], n) for n, entry in enumerate(entries)]
    order = order if description is None else sorted(order)
    numbers = [number for (images, _), number in order if not (images and images[0].name.startswith("._"))]
    cases = Cases(source, [f"case {number + 1}" for number in numbers])
    cases.encoding = cases.encoding if description is None else description.encoding
    for key in keys if numbers else ():
        values = [entries[number].get(key) for number in numbers]
        _add_column(cases, key, values, list(map(files, values)), choices)
    if "image" in cases.images and description is not None:
        cases.columns["image"] = _with_channel_numbers(cases.columns["image"], description.channels)
    return cases


def _any_has(entries: list[Any], key: str) -> bool:
    return any(isinstance(entry, dict) and key in entry for entry in entries)


def _files(source: Path | str, path_of: Callable[[str], Path], value: Any, *, variables: bool) -> list[Path] | None:
    """Return the files that a value names, or None if it is not a path or a list of paths."""
    names = value if isinstance(value, list | tuple) else [] if value is None or str(value) == "" else [value]
    if not all(isinstance(name, str | os.PathLike) for name in names):
        return None
    paths = []
    for given in names:
        name = os.path.expandvars(given) if variables else os.fspath(given)
        paths.append(given if isinstance(given, Url) else path_of(name.strip().replace("\\", "/")))
        if variables and (unset := _VARIABLE.match(name)) and not exists(paths[-1]):
            raise ArgumentError(f"{source} has the path {name!r}. Set the environment variable {unset[1]}.")
    return paths


def _add_column(cases: Cases, key: str, values: list[Any], files: list[list[Path] | None], choices: Choices) -> None:
    cells = [cell or [] for cell in files]
    if choices.names_an_image(key):
        if None in files:
            place = files.index(None)
            raise cases.fault(place, f"{key} is {_SHORT.repr(values[place])}, which is not an image's path.")
        cases.add_images(key, cells)
        return
    names_files = None not in files and any(IMAGE_FILE.search(path.name) for cell in cells for path in cell)
    if is_reserved(key):
        tell = cases.refuse if names_files else cases.warn
        tell(0, f"{key!r} cannot be an item, since TorchIO's subjects use that name. Rename it.")
    elif names_files:
        _add_further_images(cases, key, cells, choices)
    else:
        cases.columns[key] = values if key == NUM_SAMPLES else _of_one_kind(cases, key, values)


def _add_further_images(cases: Cases, key: str, cells: list[list[Path]], choices: Choices) -> None:
    """Add images that the user did not ask for. If they could stop a run, each subject gets only the path."""
    firsts = cases.columns.get("image", [[]] * len(cells))
    is_a_record = _PROVENANCE.search(key) and not any(exists(path) for cell in cells for path in cell)
    for place, (cell, first) in enumerate(zip(cells, firsts, strict=True)):
        if not all(map(exists, cell)) or not (cell or choices.zeros):
            fault = 'has no file. Give one, or leave it empty and pass missing="zeros"'
        elif cell and first and not on_one_grid(first[0], cell[0]):
            fault = "is on another grid than image. Resample it, or make the subjects yourself and add tio.Resample"
        else:
            continue
        if not is_a_record:  # Such as the name that a file had on another machine.
            cases.refuse(place, f"{key} {fault}. Otherwise it would be a path, as text, in every subject.")
        cases.columns[key] = [os.pathsep.join(map(str, cell)) for cell in cells]
        return
    cases.add_images(key, cells)


def _of_one_kind(cases: Cases, key: str, values: list[Any]) -> list[Any]:
    """Return the values in a form that can share a batch. A missing number is NaN, and a missing text is ""."""
    values = [value.item() if isinstance(value, np.generic) else value for value in values]
    forms = list(map(_form, values))
    if set(forms) <= {str, None}:
        return [value or "" for value in values]
    if set(forms) <= {float, None}:
        is_whole = all(isinstance(value, int) for value in values)
        return values if is_whole else [float("nan" if value is None else value) for value in values]
    ((usual, count),) = Counter(forms).most_common(1)
    if count == len(values):
        return values
    odd = next(place for place, form in enumerate(forms) if form != usual)
    cases.warn(odd, f"{key} is {_SHORT.repr(values[odd])}, so it is JSON text in every case. Make them alike.")
    return [value if isinstance(value, str) else json.dumps(value, default=str) for value in values]


def _form(value: Any) -> Hashable:
    """Return a key that is equal for values that can be collated together. A value with a null equals no other."""
    if isinstance(value, dict | list | tuple):
        parts = value.items() if isinstance(value, dict) else enumerate(value)
        return frozenset((key, object() if part is None else _form(part)) for key, part in parts)
    if isinstance(value, int) and abs(value) >= 1 << 63:
        return object()
    if not isinstance(value, str | int | float | None):
        return f"{type(value)} {getattr(value, 'shape', None)}"
    return None if value is None else str if isinstance(value, str) else float


def _with_channel_numbers(cells: list[list[Path]], channels: int | None) -> list[list[Path]]:
    """Add channel numbers to paths. nnU-Net's first version lists `a.nii.gz` for `a_0000.nii.gz` and so on."""

    def numbered(path: Path, number: int) -> Path:
        return path.parent / IMAGE_FILE.sub(rf"_{number:04}\g<0>", path.name)

    if any(len(cell) > 1 for cell in cells):
        return cells
    paths = [path for cell in cells for path in cell]
    if any(map(exists, paths)) or not any(exists(numbered(path, 0)) for path in paths):
        return cells
    return [[numbered(path, number) for path in cell for number in range(channels or 1)] for cell in cells]
