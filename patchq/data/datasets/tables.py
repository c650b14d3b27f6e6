"""Decide whether a CSV or TSV table's cells are files, numbers or text."""

from __future__ import annotations

import functools
import os
import re
from pathlib import Path
from typing import Any

from patchq.core.errors import without_secrets
from patchq.data.datasets.cases import Cases, Choices
from patchq.data.datasets.catalogue import NUM_SAMPLES
from patchq.data.datasets.rows import PathOf, table_of
from patchq.data.datasets.text import text_of
from patchq.data.files.members import IMAGE_FILE
from patchq.data.files.remote.folders import exists, is_folder
from patchq.data.files.remote.urls import Places
from patchq.data.files.stores.arrays import ARRAY_FILE

_INTEGER = re.compile(r"-?(0|[1-9]\d{0,14})")
_DECIMAL = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]\d+)?")
_MAY_BE_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = re.compile(r"-?[1-9]\d{0,2}(?P<mark>[.,'\u2019\s])\d{3}(?P<more>((?P=mark)\d{3})*((?!(?P=mark))[.,]\d+)?)")
_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF0B, 0xFF1A)} | {0x2212: ord("-")}
"""The full-width digits and signs that East Asian keyboards type, and the typeset minus."""
_NOTHING = ("", "na", "n/a", "nan", "null", "none", "#n/a")


def cases_of_table(file: Path, choices: Choices) -> Cases:
    """Read a table's cases. The names in `choices` must be in the form that `column_name` returns."""
    (text, encoding), root = text_of(file, choices.encoding), choices.root or file.parent
    path_of = functools.partial(_path, choices.places, root)
    names, rows, delimiter = table_of(file, text, (*choices.channels, *choices.labels), path_of)
    cases = Cases(file, [f"row {row.line}" for row in rows], encoding=encoding)
    columns = {name: [row.cells[place] for row in rows] for place, name in enumerate(names) if name}
    images = _image_columns(path_of, columns, choices)
    if not images:
        raise cases.fault(0, "no cell is an image's path. Name a column image, or give its name in channels.")
    for name, cells in columns.items():
        if name == NUM_SAMPLES:
            cases.columns[name] = [_count(cases, place, cell) for place, cell in enumerate(cells)]
        elif name in images:
            cases.add_images(
                name, [_files(cases, path_of(cell), place, name, cell) for place, cell in enumerate(cells)]
            )
        else:
            cases.columns[name] = _values(cases, name, cells, decimal_comma=delimiter != ",")
    return cases


def _image_columns(path_of: PathOf, columns: dict[str, list[str]], choices: Choices) -> set[str]:
    given = {name: [cell for cell in cells if cell.lower() not in _NOTHING] for name, cells in columns.items()}
    filled = {name: list(map(without_secrets, cells)) for name, cells in given.items()}
    images = {
        name
        for name, cells in filled.items()
        if choices.names_an_image(name)
        or any(map(IMAGE_FILE.search, cells))
        or (choices.zeros and not cells and choices.is_label(name))
    }
    # Beside ordinary scans, an array may be anything, such as a vector of features.
    if not any(IMAGE_FILE.search(cell) for name in images if not choices.is_label(name) for cell in filled[name]):
        images.update(name for name, cells in filled.items() if any(map(ARRAY_FILE.search, cells)))
    if all(map(choices.is_label, images)):  # Then the scans can only be folders of DICOM slices.
        folders = (name for name, cells in given.items() if all(is_folder(path_of(cell)) for cell in cells))
        images.update(name for name in folders if filled[name])
    return images


def _path(places: Places, root: Path, cell: str) -> Path:
    return places.at(root, os.path.expanduser(cell.replace("\\", "/")))


def _files(cases: Cases, path: Path, place: int, name: str, cell: str) -> list[Path]:
    if cell.lower() in _NOTHING and not (cell and exists(path)):
        return []
    if not (IMAGE_FILE.search(cell) or ARRAY_FILE.search(cell) or "/" in cell or exists(path)):
        raise cases.fault(place, f"{name} is {cell!r}, which is not an image's path. Give its file, or remove the row.")
    return [path]


def _count(cases: Cases, place: int, cell: str) -> int | None:
    if cell.lower() in _NOTHING:
        return None
    if not (match := re.fullmatch(r"\+?(\d{1,99})([.,]00?)?", cell)):
        raise cases.fault(place, f"num_samples is {cell!r}. Write a whole number from 0 up, or leave it empty.")
    return int(match[1])


def _without_thousands_marks(cells: dict[int, str]) -> dict[int, str]:
    """Remove the marks between thousands, if a number such as 1,250.5 or 1.250.000 shows which mark it is."""
    grouped = {place: match for place, cell in cells.items() if (match := _GROUPED.fullmatch(cell))}
    marks = {match["mark"] for match in grouped.values() if match["more"]}
    return cells | {place: one[0].replace(one["mark"], "") for place, one in grouped.items() if one["mark"] in marks}


def _values(cases: Cases, name: str, cells: list[str], *, decimal_comma: bool) -> list[Any]:
    """Return a column as numbers if every cell is a number or is empty, and otherwise as text."""
    filled = {place: cell.translate(_TO_ASCII) for place, cell in enumerate(cells) if cell.lower() not in _NOTHING}
    if not filled or re.search(r"(^|_)id$", name):
        return cells
    filled = _without_thousands_marks(filled)
    if len(filled) == len(cells) and all(map(_INTEGER.fullmatch, filled.values())):
        return list(map(int, filled.values()))
    points = {place: cell.replace(",", ".") if decimal_comma else cell for place, cell in filled.items()}
    if odd := [place for place, cell in points.items() if not _DECIMAL.fullmatch(cell)]:
        # Leading zeros mark a column of codes.
        if 2 * len(odd) <= len(filled) and not all(cells[place].isdigit() for place in odd):
            cause = f"{name} is {cells[odd[0]]!r}, so the numbers in that column are read as text."
            cases.warn(odd[0], f"{cause} If they are numbers, fix the cell or leave it empty.")
        return cells
    commas = [place for place, cell in filled.items() if "," in cell]
    unsure = [place for place, cell in filled.items() if commas and _MAY_BE_THOUSANDS.fullmatch(cell)]
    if commas and set(commas) <= set(unsure):
        doubt = f"the comma in {name} {cells[commas[0]]!r} may mark decimals or thousands."
        raise cases.fault(commas[0], f"{doubt} Use a point.")
    for place in sorted(set(unsure) - set(commas))[:1]:
        doubt = f"the point in {name} {cells[place]!r} may mark thousands, since other rows have a decimal comma."
        cases.refuse(place, f"{doubt} Write all its numbers alike.")
    return [float(points.get(place, "nan")) for place in range(len(cells))]
