"""Subjects from a CSV or TSV table, however it was saved."""

from __future__ import annotations

import codecs
import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from patchq.adapter import Image, Subject
from patchq.adapter.subjects import lazy_image, new_subject
from patchq.datasets.catalogue import NUM_SAMPLES
from patchq.errors import ArgumentError

IMAGE_FILE = re.compile(
    r"\.(nii|hdr|img|nrrd|nhdr|mha|mhd|mgz|mgh|mnc|gipl|mrc|vtk|dcm|tiff?|png|jpe?g|bmp)(\.gz)?$",
    re.IGNORECASE,
)
_LABEL_COLUMN = re.compile(r"(^|_)(labels?|masks?|segs?|segmentations?)\d*($|_)")
_INTEGER = re.compile(r"-?(0|[1-9]\d{0,14})")
_DECIMAL = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]\d+)?")
_NOTHING = ("", "na", "n/a", "nan", "null", "none", "#n/a")


class Row(NamedTuple):
    """One row's cells, and its line in the file for messages."""

    line: int
    cells: list[str]


def decoded(file: Path) -> str:
    data = file.read_bytes()
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise ArgumentError(f"{file} is a workbook or an archive, not text. Save the table as CSV.")
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encodings = ["utf-32"]
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    elif b"\0" in data[:200]:
        encodings = ["utf-16-le" if data[1:200:2].count(0) > data[:200:2].count(0) else "utf-16-be"]
    else:
        encodings = ["utf-8", "cp1252"]  # The second is what Excel calls CSV in the West.
    for encoding in encodings:
        try:
            return data.decode(encoding).lstrip("\ufeff").rstrip("\x1a")
        except UnicodeDecodeError:
            continue
    raise ArgumentError(f"{file} is in an unknown encoding. Save it as UTF-8.")


def subjects_of_table(file: Path) -> list[Subject]:
    names, rows, delimiter = _table(file)
    columns = {name: [row.cells[place] for row in rows] for place, name in enumerate(names) if name}
    values = {name: _column(file, name, cells, rows, delimiter) for name, cells in columns.items()}
    return [
        new_subject({name: column[place] for name, column in values.items() if column[place] is not None})
        for place in range(len(rows))
    ]


def _table(file: Path) -> tuple[list[str], list[Row], str]:
    """The header is the first row that has a column named image, under whichever delimiter gives it one."""
    text, found = decoded(file), []
    for delimiter in ",;\t|":
        rows, error = _rows(text, delimiter)
        start = next((i for i, row in enumerate(rows) if "image" in map(_name, row.cells)), None)
        if start is not None:
            found.append((-sum(map(bool, rows[start].cells)), rows[start].line, delimiter, rows[start:], error))
    if not found:
        raise ArgumentError(
            f"{file} has no header row with a column named image. "
            "Name the columns image and label, and separate them with commas, semicolons or tabs."
        )
    _, _, delimiter, (header, *rows), error = min(found, key=lambda candidate: candidate[:2])
    if error is not None:
        raise _fault(file, error, "a quote is misplaced or never closed. Put whole cells in quotes.")
    names = [_name(cell) for cell in header.cells]
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise _fault(file, header.line, f"two columns are named {twice}. Rename one.")
    rows = [row for row in rows if [_name(cell) for cell in row.cells] != names]  # Joined tables repeat it.
    column = names.index("image")
    rows = [row for row in rows if not Path("".join(row.cells[column : column + 1])).name.startswith("._")]
    if not rows:
        raise _fault(file, header.line, "no subjects follow the header. Add a row for each.")
    for row in rows:
        if extra := next((cell for cell in row.cells[len(names) :] if cell), None):
            raise _fault(file, row.line, f"{extra!r} lies past the last column. Quote cells that hold {delimiter!r}.")
        row.cells.extend([""] * (len(names) - len(row.cells)))
    return names, rows, delimiter


def _rows(text: str, delimiter: str) -> tuple[list[Row], int | None]:
    """The rows that are neither blank nor comments, and the line of a quote that runs away."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    rows: list[Row] = []
    line = 1
    try:
        for raw in reader:
            cells = [cell.strip().strip("\ufeff\u200b") for cell in raw]
            # A note may span lines, but one that holds paths has swallowed other rows.
            pieces = [
                piece for cell in cells if "\n" in cell for piece in cell.replace("\n", delimiter).split(delimiter)
            ]
            if any(map(IMAGE_FILE.search, pieces)):
                return rows, line
            if any(cells[1:]) or (any(cells) and not cells[0].startswith("#")):
                rows.append(Row(line, cells))
            line = reader.line_num + 1
    except csv.Error:
        return rows, line
    return rows, None


def _name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().lower())


def _column(file: Path, name: str, cells: list[str], rows: list[Row], delimiter: str) -> list[Any]:
    """A column's values. None leaves the key out of that subject."""
    if name == NUM_SAMPLES:
        return [_count(file, cell, row) for cell, row in zip(cells, rows, strict=True)]
    if name in ("image", "label") or any(map(IMAGE_FILE.search, cells)):
        return list(_images(file, name, cells, rows))
    filled = [cell for cell in cells if cell.lower() not in _NOTHING]
    if not filled or re.search(r"(^|_)id$", name):
        return cells
    if len(filled) == len(cells) and all(map(_INTEGER.fullmatch, cells)):
        return list(map(int, cells))
    # Where commas do not part the cells, they may be decimal points.
    points = [cell.replace(",", ".") if delimiter != "," else cell for cell in cells]
    if not all(_DECIMAL.fullmatch(cell) for cell in points if cell.lower() not in _NOTHING):
        return cells
    commas = [(cell, row) for cell, row in zip(cells, rows, strict=True) if "," in cell]
    if commas and all(re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell) for cell, _ in commas):
        cell, row = commas[0]
        raise _fault(file, row.line, f"the comma in {name} {cell!r} may mark decimals or thousands. Use a point.")
    return [float("nan") if cell.lower() in _NOTHING else float(cell) for cell in points]


def _count(file: Path, cell: str, row: Row) -> int | None:
    if cell.lower() in _NOTHING:
        return None
    if not (match := re.fullmatch(r"\+?(\d+)([.,]00?)?", cell)):
        fix = "Write a whole number from 0 up, or leave it empty."
        raise _fault(file, row.line, f"num_samples is {cell!r}. {fix}")
    return int(match[1])


def _images(file: Path, name: str, cells: list[str], rows: list[Row]) -> Iterator[Image]:
    is_label = bool(_LABEL_COLUMN.search(name))
    for cell, row in zip(cells, rows, strict=True):
        path = file.parent / Path(cell.replace("\\", "/")).expanduser()
        if not cell or not (IMAGE_FILE.search(cell) or "/" in cell or path.exists()):
            what = f"{name} is {cell!r}, which is not an image's path" if cell else f"{name} is empty"
            raise _fault(file, row.line, f"{what}. Give its file, or remove the row.")
        yield lazy_image(path, is_label=is_label)


def _fault(file: Path, line: int, cause: str) -> ArgumentError:
    return ArgumentError(f"{file}, row {line}: {cause}")
