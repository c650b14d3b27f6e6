"""Find a table's header and rows, in any of the forms that users save tables in."""

from __future__ import annotations

import csv
import io
import re
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from patchq.core.errors import ArgumentError, without_secrets
from patchq.data.datasets.cases import refuse_listing
from patchq.data.files.members import IMAGE_FILE
from patchq.data.files.remote.folders import exists, is_folder
from patchq.data.files.remote.urls import is_url
from patchq.data.files.stores.arrays import ARRAY_FILE

MAX_CELLS = 50_000_000
_DELIMITERS = ",;\t|"

PathOf = Callable[[str], Path]
"""Gives the path that a cell names."""


class TableRow(NamedTuple):
    """One row's cells, and its line in the file for messages."""

    line: int
    cells: list[str]

    @property
    def has_a_file(self) -> bool:
        return any(map(_is_a_file, self.cells))


class ParsedTable(NamedTuple):
    """The names of the columns, and rows that have a cell for each."""

    names: list[str]
    rows: list[TableRow]
    delimiter: str


class _Reading(NamedTuple):
    """The rows of a text when it is split at one delimiter."""

    delimiter: str
    rows: list[TableRow]
    runaway: int | None
    """The line of a quote that is never closed."""


def _is_a_file(cell: str) -> bool:
    return bool(IMAGE_FILE.search(name := without_secrets(cell)) or ARRAY_FILE.search(name))


def column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().lower())


def table_of(file: Path, text: str, known: Collection[str], path_of: PathOf) -> ParsedTable:
    """Parse a table. The header is the row with `image`, or else with one of the `known` names."""
    if sum(map(text.count, "\n\r" + _DELIMITERS)) > 2 * MAX_CELLS:
        raise _too_large(file)
    reading, start = _with_header(file, text, known)
    if reading.runaway is not None:
        cause = f"a quote is misplaced or never closed, or a cell has over {csv.field_size_limit():,} characters."
        raise _fault(file, reading.runaway, f"{cause} Put whole cells in quotes.")
    header, *rows = reading.rows[start:]
    names = list(map(column_name, header.cells))
    if twice := next((name for name, count in Counter(names).items() if name and count > 1), None):
        raise _fault(file, header.line, f"two columns are named {twice}. Rename one.")
    if len(names) * len(rows) > MAX_CELLS:
        raise _too_large(file)
    rows = [row for row in rows if list(map(column_name, row.cells)) != names]  # Joined tables repeat it.
    above = [row for row in reading.rows[:start] if row.has_a_file and not _is_a_title(row, names)]
    _refuse(file, above, "it names a file above the header, and would be left out. Move it down, or remove it.")
    rows = _without_macos_files(names, _without_comments(file, rows, path_of))
    if not rows:
        raise _fault(file, header.line, "no subjects follow the header. Add a row for each.")
    _even_out(file, names, rows, reading.delimiter, path_of)
    return ParsedTable(names, rows, reading.delimiter)


def _with_header(file: Path, text: str, known: Collection[str]) -> tuple[_Reading, int]:
    """Return the reading that gives the widest header, and the header's index among its rows."""
    readings = [_read(text, delimiter) for delimiter in _DELIMITERS if delimiter == "," or delimiter in text]
    by_name = [[(one, _first_with(one.rows, names)) for one in readings] for names in ({"image"}, {*known, "label"})]
    for candidates in (*by_name, [(one, _above_the_files(one.rows)) for one in readings]):
        if found := [(reading, start) for reading, start in candidates if start is not None]:
            headers = [reading.rows[start] for reading, start in found]
            return found[headers.index(min(headers, key=lambda row: (-sum(map(bool, row.cells)), row.line)))]
    raise ArgumentError(
        f"{file} has no header row above a row of image files. "
        "Name the columns, as in image,label, and separate them with commas, semicolons or tabs."
    )


def _first_with(rows: list[TableRow], names: set[str]) -> int | None:
    return next((place for place, row in enumerate(rows) if names.intersection(map(column_name, row.cells))), None)


def _above_the_files(rows: list[TableRow]) -> int | None:
    first = next((place for place, row in enumerate(rows) if row.has_a_file), 0)
    while first > 1 and _looks_like_data(rows[first - 1], rows[first - 2]):
        first -= 1
    return first - 1 if first else None


def _looks_like_data(row: TableRow, above: TableRow) -> bool:
    """Tell whether a row is data with its images missing. Such a row is narrower than the header above it."""
    return sum(map(bool, row.cells)) < sum(map(bool, above.cells))


def _read(text: str, delimiter: str) -> _Reading:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    reading, line = _Reading(delimiter, [], None), 1
    try:
        for raw in reader:
            cells = [cell.strip().strip("\ufeff\u200b") for cell in raw]
            # A note may span lines, but one that holds paths has swallowed other rows.
            notes = (cell.replace("\n", delimiter) for cell in cells if "\n" in cell)
            if any(IMAGE_FILE.search(piece) for note in notes for piece in note.split(delimiter)):
                return reading._replace(runaway=line)
            is_comment = not any(cells[1:]) and "".join(cells).startswith("#")
            if any(cells) and not is_comment:
                reading.rows.append(TableRow(line, cells))
            line = reader.line_num + 1
    except csv.Error:
        return reading._replace(runaway=line)
    return reading


def _is_a_title(row: TableRow, names: list[str]) -> bool:
    return row.cells[0].startswith("#") or sum(map(bool, row.cells)) == 1 < sum(map(bool, names))


def _without_comments(file: Path, rows: list[TableRow], path_of: PathOf) -> list[TableRow]:
    """Leave out the rows that are commented out. A # may also begin an identifier, such as #12."""
    marked = [row for row in rows if row.cells[0].startswith("#") and row.cells[0].lower() != "#n/a"]
    marked = [row for row in marked if not exists(path_of(row.cells[0]))]
    has_files = any(row.has_a_file for row in rows)
    remarks = [row for row in marked if has_files and not row.has_a_file and "/" not in "".join(row.cells)]
    spaced = [row for row in marked if re.match(r"#([#\s]|$)", row.cells[0])]
    comments = {row.line for row in (*remarks, *(row for row in marked if _is_a_file(row.cells[0])))}
    comments |= {row.line for row in spaced if len(spaced) < len(rows)}
    kept, unsure = ([row for row in some if row.line not in comments] for some in (rows, marked))
    if len(unsure) < len(kept) or len(spaced) == len(rows):  # Otherwise they are all identifiers.
        fix = 'Remove the row or the #, or begin a comment with "# ".'
        _refuse(file, unsure, f"it starts with #, so it may be a comment, and would be read as a subject. {fix}")
    return kept


def _without_macos_files(names: list[str], rows: list[TableRow]) -> list[TableRow]:
    column = slice(names.index("image"), names.index("image") + 1) if "image" in names else slice(None)
    return [row for row in rows if not any(Path(cell).name.startswith("._") for cell in row.cells[column])]


def _may_be_shifted(names: list[str], rows: list[TableRow]) -> list[TableRow]:
    """Return the short rows whose last cell looks like those of a later column. A cell before it may be lost."""

    def form(cell: str) -> str:
        return (
            "file" if _is_a_file(cell) else "number" if re.fullmatch(r"[-+]?[\d.,]+([eE][-+]?\d+)?", cell) else "text"
        )

    named = max(place for place, name in enumerate(names, 1) if name)
    if not (short := [row for row in rows if len(row.cells) < named and names[len(row.cells) - 1] != "image"]):
        return []
    last: dict[str, int] = {}
    for place, cell in (pair for row in rows for pair in enumerate(row.cells) if pair[1]):
        last[form(cell)] = max(place, last.get(form(cell), 0))
    return [row for row in short if last.get(form(row.cells[-1]), 0) >= len(row.cells)]


def _even_out(file: Path, names: list[str], rows: list[TableRow], delimiter: str, path_of: PathOf) -> None:
    """Give each row as many cells as there are names."""
    cause = "it has fewer cells than the header, so they may lie in the wrong columns. Add the empty cells."
    _refuse(file, _may_be_shifted(names, rows), cause)
    for row in rows:
        if extra := next((cell for cell in row.cells[len(names) :] if cell), None):
            raise _fault(file, row.line, f"{extra!r} lies past the last column. Quote cells that hold {delimiter!r}.")
        row.cells.extend([""] * (len(names) - len(row.cells)))

    def is_a_path(cell: str) -> bool:
        return _is_a_file(cell) or ("/" in cell and not is_url(cell) and is_folder(path_of(cell)))

    # The first may be the index that pandas and R write.
    unnamed = [place for place, name in enumerate(names) if not name and (place or not rows[0].cells[0].isdigit())]
    lost = [row for row in rows if any(is_a_path(row.cells[place]) for place in unnamed)]
    _refuse(file, lost, "a column of files has no name, and would be left out. Name the column.")
    for row in [row for row in rows if not lost and any(row.cells[place] for place in unnamed)][:1]:
        warnings.warn(f"{file}, row {row.line}: a cell gives no item, since its column has no name.", stacklevel=2)


def _refuse(file: Path, rows: Sequence[TableRow], cause: str) -> None:
    if rows:
        more = f" (and {len(rows) - 1} more)" if len(rows) > 1 else ""
        refuse_listing(file, f"{file}, row {rows[0].line}{more}: {cause}")


def _fault(file: Path, line: int, cause: str) -> ArgumentError:
    return ArgumentError(f"{file}, row {line}: {cause}")


def _too_large(file: Path) -> ArgumentError:
    return ArgumentError(f"{file} has more than the {MAX_CELLS:,} cells that are read. Drop columns, or split it.")
