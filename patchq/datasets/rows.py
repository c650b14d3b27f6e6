"""Find a table's header and rows, in any of the forms that users save tables in."""

from __future__ import annotations

import csv
import io
import re
import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from patchq.errors import ArgumentError
from patchq.files.arrays import ARRAY_FILE
from patchq.files.members import IMAGE_FILE

MAX_CELLS = 50_000_000
_DELIMITERS = ",;\t|"


class TableRow(NamedTuple):
    """One row's cells, and its line in the file for messages."""

    line: int
    cells: list[str]

    @property
    def has_a_file(self) -> bool:
        return any(IMAGE_FILE.search(cell) or ARRAY_FILE.search(cell) for cell in self.cells)


class ParsedTable(NamedTuple):
    """The names of the columns, and rows that have a cell for each."""

    names: list[str]
    rows: list[TableRow]
    delimiter: str


class _Reading(NamedTuple):
    """The rows of a text when it is split at one delimiter."""

    delimiter: str
    rows: list[TableRow]
    comments: list[TableRow]
    runaway: int | None
    """The line of a quote that is never closed."""


def column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().lower())


def table_of(file: Path, text: str, known: Collection[str]) -> ParsedTable:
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
    skipped = [row for row in (*reading.rows[:start], *reading.comments) if row.has_a_file]
    _warn(file, skipped, "it names a file, and is left out as a title or a comment. Remove it, or make it a row.")
    rows = _without_macos_files(file, names, rows)
    if not rows:
        raise _fault(file, header.line, "no subjects follow the header. Add a row for each.")
    _even_out(file, names, rows, reading.delimiter)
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
    reading, line = _Reading(delimiter, [], [], None), 1
    try:
        for raw in reader:
            cells = [cell.strip().strip("\ufeff\u200b") for cell in raw]
            # A note may span lines, but one that holds paths has swallowed other rows.
            notes = (cell.replace("\n", delimiter) for cell in cells if "\n" in cell)
            if any(IMAGE_FILE.search(piece) for note in notes for piece in note.split(delimiter)):
                return reading._replace(runaway=line)
            if any(cells):
                is_comment = cells[0].startswith("#") and not any(cells[1:])
                (reading.comments if is_comment else reading.rows).append(TableRow(line, cells))
            line = reader.line_num + 1
    except csv.Error:
        return reading._replace(runaway=line)
    return reading


def _without_macos_files(file: Path, names: list[str], rows: list[TableRow]) -> list[TableRow]:
    column = slice(names.index("image"), names.index("image") + 1) if "image" in names else slice(None)
    litter = {row.line: row for row in rows if any(Path(cell).name.startswith("._") for cell in row.cells[column])}
    _warn(file, list(litter.values()), "it is left out, since macOS's ._ files are not images. Remove it.")
    return [row for row in rows if row.line not in litter]


def _even_out(file: Path, names: list[str], rows: list[TableRow], delimiter: str) -> None:
    """Give each row as many cells as there are names, and warn about the rows that do not look like the rest."""
    if len(marked := [row for row in rows if row.cells[0].startswith("#")]) < len(rows):
        _warn(file, marked, "it starts with #, and is read as a subject anyway. Remove the row, or the #.")
    named = max(place for place, name in enumerate(names, 1) if name)
    short = [row for row in rows if len(row.cells) < named]
    _warn(file, short, "it has fewer cells than the header, so its last cells are read as empty. Add them.")
    for row in rows:
        if extra := next((cell for cell in row.cells[len(names) :] if cell), None):
            raise _fault(file, row.line, f"{extra!r} lies past the last column. Quote cells that hold {delimiter!r}.")
        row.cells.extend([""] * (len(names) - len(row.cells)))
    # The first may be the index that pandas and R write.
    unnamed = [place for place, name in enumerate(names) if not name and (place or not rows[0].cells[0].isdigit())]
    nameless = [row for row in rows if any(row.cells[place] for place in unnamed)]
    _warn(file, nameless, "a cell is left out, since its column has no name. Name the column.")


def _warn(file: Path, rows: Sequence[TableRow], guess: str) -> None:
    if rows:
        more = f" (and {len(rows) - 1} more)" if len(rows) > 1 else ""
        warnings.warn(f"{file}, row {rows[0].line}{more}: {guess}", stacklevel=2)


def _fault(file: Path, line: int, cause: str) -> ArgumentError:
    return ArgumentError(f"{file}, row {line}: {cause}")


def _too_large(file: Path) -> ArgumentError:
    return ArgumentError(f"{file} has more than the {MAX_CELLS:,} cells that are read. Drop columns, or split it.")
