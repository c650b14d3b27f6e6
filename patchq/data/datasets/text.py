"""Read the text of a table or a description."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from patchq.core.errors import ArgumentError
from patchq.core.machine import pretty_size
from patchq.data.files.members import IMAGE_FILE
from patchq.data.files.remote.downloads import on_disk
from patchq.data.files.remote.folders import size_of
from patchq.data.files.stores.arrays import ARRAY_FILE

MAX_BYTES = 256 << 20


class Decoded(NamedTuple):
    """A file's text, and the encoding that it was read in."""

    text: str
    encoding: str


def text_of(file: Path, encoding: str | None) -> Decoded:
    if IMAGE_FILE.search(file.name) or ARRAY_FILE.search(file.name):
        raise ArgumentError(f"{file} is an image, not a table. Pass its dataset's folder, or [{{'image': path}}].")
    data = None
    if size_of(file) <= MAX_BYTES:
        with on_disk(file) as copy, open(copy, "rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    if data is None or len(data) > MAX_BYTES:
        raise ArgumentError(f"{file} is larger than the {pretty_size(MAX_BYTES)} that are read. Split it.")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise ArgumentError(f"{file} is a workbook or an archive, not text. Save the table as CSV.")
    text, encoding = _decoded(file, data, encoding)
    if "\0" in (text := text.lstrip("\ufeff").rstrip("\0\x1a")):
        raise ArgumentError(
            f"{file} is a binary file, or UTF-16 without a byte order mark. Save it as UTF-8 text, or pass encoding=."
        )
    return Decoded(text, encoding)


def _decoded(file: Path, data: bytes, encoding: str | None) -> Decoded:
    if encoding is None:
        from bs4 import UnicodeDammit  # It takes long to import.

        found = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"])
        return Decoded(found.unicode_markup or "", found.original_encoding or "utf-8")
    try:
        return Decoded(data.decode(encoding), encoding)
    except (LookupError, TypeError):
        raise ArgumentError(f'encoding is {encoding!r}. Give a text encoding\'s name, such as "cp1251".') from None
    except UnicodeError as error:
        raise ArgumentError(f"{file} is not in {encoding} ({error}). Pass the encoding that it is in.") from None
