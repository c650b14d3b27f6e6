"""Read the cases whose files match a path pattern for each column, and suggest patterns for a folder."""

from __future__ import annotations

import os
import re
import string
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from patchq.core.errors import ArgumentError
from patchq.data.datasets.cases import Cases, Choices
from patchq.data.datasets.rows import column_name
from patchq.data.files.members import IMAGE_FILE
from patchq.data.files.remote.folders import exists, is_folder, names_in
from patchq.data.files.stores.arrays import ARRAY_FILE
from patchq.data.subjects.access import is_reserved

Fields = dict[str, str]

_EXAMPLE = '{"image": "{case}/ct.nii.gz", "label": "{case}/seg.nii.gz"}'
_START = re.compile(r"\w\w+://[^/{*]*/|([A-Za-z]:)?[/\\]")
_MOST_SHOWN, _DEEPEST = 6, 5  # The patterns in a suggestion, and the levels of folders that it looks at.


class _Piece(NamedTuple):
    """Plain text, a field, or a `*`, which is a field with no name."""

    text: str = ""
    field: str | None = None
    rule: str = ""
    """A regular expression that the field must match."""


class Pattern:
    """One column's pattern, as the pieces of each name along its path."""

    def __init__(self, column: str, text: str) -> None:
        self.column, self.text, self._names = column, text, list[list[_Piece]]([[]])
        match = _START.match(whole := os.path.expanduser(text))
        self.start = match[0] if match else ""
        """The storage or the root that the pattern begins with, if it does not start at the dataset's folder."""
        try:
            for plain, field, rule, conversion in string.Formatter().parse(whole.removeprefix(self.start)):
                for part in filter(None, re.split(r"([/\\*])", plain)):
                    if part in "/\\":
                        self._names.append([])
                    else:
                        self._names[-1].append(_Piece(field="") if part == "*" else _Piece(part))
                if field is not None:
                    if conversion or not column_name(field).isidentifier():
                        raise ValueError(f"{{{field}}} is not a field's name")
                    self._names[-1].append(_Piece(field=column_name(field), rule=re.compile(rule or "").pattern))
        except (ValueError, re.error) as error:
            raise ArgumentError(f"The pattern {text!r} is wrong: {error}. Write patterns as {_EXAMPLE}.") from None
        self._names = list(filter(None, self._names))
        self.fields = list(dict.fromkeys(piece.field for name in self._names for piece in name if piece.field))

    def matches(self, folder: Path, known: Fields, level: int = 0) -> Iterator[tuple[Path, Fields]]:
        """Yield each path below a folder that matches, with its fields. Hidden files match only plain text."""
        if level == len(self._names):
            yield from [(folder, known)] if exists(folder, as_link=True) else []
        elif all(piece.field is None or piece.field in known for piece in self._names[level]):
            yield from self.matches(folder / _filled(self._names[level], known), known, level + 1)
        else:
            for name in names_in(folder):
                if (one := self._fields_in(name, level, known, lazy="")) is None:
                    continue
                other = self._fields_in(name, level, known, lazy="?")  # Each field takes as little as it can.
                for path, fields in self.matches(folder / name, one, level + 1):
                    if one != other:
                        raise ArgumentError(
                            f"{path} matches {self.text!r} twice: as {one} and as {other}. "
                            "Say what a field may hold, as in {case:[^_]+}."
                        )
                    yield path, fields

    def path_for(self, fields: Fields) -> str:
        return self.start + "/".join(_filled(name, fields) for name in self._names)

    def _fields_in(self, name: str, level: int, known: Fields, lazy: str) -> Fields | None:
        pieces = [_Piece(known[piece.field]) if piece.field in known else piece for piece in self._names[level]]
        if not all(piece.text in name for piece in pieces):  # This saves compiling an expression for most names.
            return None
        match = re.fullmatch(_expression(pieces, lazy), name, re.DOTALL)
        return None if match is None else known | {p.field: match[p.field] for p in pieces if p.field}


def _expression(pieces: list[_Piece], lazy: str) -> str:
    parts, seen = [], set()
    for text, field, rule in pieces:
        if not field:
            parts.append(re.escape(text) if field is None else f".*{lazy}")
        else:
            parts.append(f"(?P={field})" if field in seen else f"(?P<{field}>{rule or '.+' + lazy})")
            seen.add(field)
    return "".join(parts)


def _filled(pieces: list[_Piece], fields: Fields) -> str:
    return "".join(piece.text if piece.field is None else fields.get(piece.field, "*") for piece in pieces)


def cases_of_patterns(folder: Path, choices: Choices) -> Cases:
    """Join the columns' files on their fields. A pattern with fewer fields gives its file to several cases."""
    patterns = _parsed(choices.patterns)
    fields = list(dict.fromkeys(field for pattern in patterns for field in pattern.fields))
    if taken := next((field for field in fields if is_reserved(field) or field in (p.column for p in patterns)), None):
        raise ArgumentError(f"The field {{{taken}}} has the name of a column, or one that TorchIO uses. Rename it.")
    if not (whole := [pattern for pattern in patterns if len(pattern.fields) == len(fields)]):
        raise ArgumentError(f"No pattern has all the fields {fields}, so their files cannot be paired. Give one all.")
    owners: dict[Path, Pattern] = {}
    found = {
        pattern: _files_by_key(choices.places.at(folder, pattern.start), pattern, fields, owners)
        for pattern in patterns
    }
    if empty := [
        pattern for pattern in patterns if not found[pattern] and not (choices.zeros and any(map(found.get, whole)))
    ]:
        raise ArgumentError(f"No file in {folder} matches {empty[0].text!r}. {suggestion_for(folder)}")
    keys = {key for pattern in whole for key in found[pattern]}
    for pattern in patterns:  # A file that belongs to no case is a case that lacks its other files.
        keys |= found[pattern].keys() - {_narrowed(key, pattern, fields) for key in keys}
    rows = sorted(keys)
    cases = Cases(folder, [", ".join(f"{f} {v!r}" for f, v in zip(fields, key, strict=True) if v) for key in rows])
    for pattern in patterns:
        paths = [found[pattern].get(_narrowed(key, pattern, fields)) for key in rows]
        if None in paths and not choices.zeros:
            place, count = paths.index(None), paths.count(None)
            wanted = pattern.path_for({f: v for f, v in zip(fields, rows[place], strict=True) if v})
            more = f" {count} of the {len(rows)} cases lack it." * (count > 1)
            fix = 'Add the file, correct the pattern, or pass missing="zeros".'
            raise cases.fault(place, f"{pattern.column} is missing, since there is no {wanted}.{more} {fix}")
        cases.add_images(pattern.column, [[] if path is None else [path] for path in paths])
    cases.columns |= {field: [key[place] for key in rows] for place, field in enumerate(fields)}
    return cases


def _parsed(given: Any) -> list[Pattern]:
    pairs = list(given.items()) if isinstance(given, Mapping) else []
    if not pairs or not all(isinstance(name, str) and isinstance(text, str | os.PathLike) for name, text in pairs):
        raise ArgumentError(f"patterns must map each column to a pattern, as {_EXAMPLE} does, not {given!r}.")
    patterns = [Pattern(column_name(name), os.fspath(text)) for name, text in pairs]
    columns = [pattern.column for pattern in patterns]
    for name in columns:
        if not name or is_reserved(name) or columns.count(name) > 1:
            raise ArgumentError(f"patterns has the column {name!r} twice, or TorchIO uses that name. Rename it.")
    return patterns


def _files_by_key(
    folder: Path, pattern: Pattern, fields: list[str], owners: dict[Path, Pattern]
) -> dict[tuple[str, ...], Path]:
    """Return a pattern's files by their fields' values. A field that the pattern lacks has the value ""."""
    found: dict[tuple[str, ...], Path] = {}
    for path, values in pattern.matches(folder, {}):
        if (other := owners.setdefault(path, pattern)) is not pattern:
            raise ArgumentError(
                f"{path} matches twice: as {other.column} by {other.text!r}, and as {pattern.column} by "
                f"{pattern.text!r}. Make the patterns differ, or say what a field may hold, as in {{case:[^_]+}}."
            )
        if (first := found.setdefault(tuple(values.get(field, "") for field in fields), path)) != path:
            raise ArgumentError(
                f"{first} and {path} both match {pattern.text!r} for one case. Put a field in place of the *."
            )
    return found


def _narrowed(key: tuple[str, ...], pattern: Pattern, fields: list[str]) -> tuple[str, ...]:
    return tuple(value if field in pattern.fields else "" for field, value in zip(fields, key, strict=True))


def suggestion_for(folder: Path) -> str:
    """Return sentences that show a few of a folder's files, and the patterns that would read them."""
    if not (files := list(_sampled(folder, "", _DEEPEST))):
        return f"No image files were seen there. For a folder of DICOM folders, pass patterns, such as {_EXAMPLE}."

    def patterns_with(case: str) -> list[str]:
        whole = re.compile(rf"(?<!\d){re.escape(case)}(?!\d)")
        return [whole.sub("{case}", file) for file in files if whole.search(file)][:_MOST_SHOWN]

    def merit(case: str) -> int:
        matching = re.compile("|".join(re.escape(one).replace(r"\{case\}", "[^/]+") for one in patterns_with(case)))
        count = len(patterns_with(case))  # A name that pairs files is better than one that fits every file alone.
        return sum(bool(matching.fullmatch(file)) for file in files) * min(count, 2) - count

    # The name of the first file's case is one of its folders, its own name, or a number in it.
    stem = ARRAY_FILE.sub("", IMAGE_FILE.sub("", files[0]))
    best = patterns_with(max([*filter(None, stem.split("/")), *re.findall(r"\d+", stem)] or files[:1], key=merit))
    columns: dict[str, str] = {}
    for pattern in best:
        kind = "label" if re.search("label|seg|mask", pattern, re.IGNORECASE) else "image"
        columns[f"{kind}{len(columns) + 1}" if kind in columns else kind] = pattern
    return f"It holds files such as {', '.join(files[:2] + files[2:][-1:])}. To read them, pass patterns={columns}."


def _sampled(folder: Path, inside: str, levels: int) -> Iterator[str]:
    """Yield the image files and the DICOM folders in the first few folders of each level."""
    try:
        names = names_in(folder / inside)
    except OSError:
        return
    files = [name for name in names if IMAGE_FILE.search(name) or ARRAY_FILE.search(name)]
    if inside and sum(name.lower().endswith(".dcm") for name in files) > 1:
        yield inside.rstrip("/")
        return
    yield from (inside + name for name in files[:50_000])
    inner = [name for name in names[:1000] if levels and name not in files and is_folder(folder / inside / name)]
    for name in inner[: 2 + levels]:
        yield from _sampled(folder, f"{inside}{name}/", levels - 1)
