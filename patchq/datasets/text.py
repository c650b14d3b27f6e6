"""Read the text of a table or a description."""

from __future__ import annotations

import re
import warnings
from pathlib import Path

from charset_normalizer import from_bytes

from patchq.errors import ArgumentError
from patchq.files.arrays import ARRAY_FILE
from patchq.files.members import IMAGE_FILE
from patchq.machine import pretty_size

MAX_BYTES = 256 << 20
_CODE_PAGE = "cp1252"  # What Excel calls CSV in the West.
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19]")
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", _CODE_PAGE]


def text_of(file: Path, encoding: str | None) -> str:
    if IMAGE_FILE.search(file.name) or ARRAY_FILE.search(file.name):
        raise ArgumentError(f"{file} is an image, not a table. Pass its dataset's folder, or [{{'image': path}}].")
    with open(file, "rb") as stream:
        data = stream.read(MAX_BYTES + 1) if file.stat().st_size <= MAX_BYTES else None
    if data is None or len(data) > MAX_BYTES:
        raise ArgumentError(f"{file} is larger than the {pretty_size(MAX_BYTES)} that are read. Split it.")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise ArgumentError(f"{file} is a workbook or an archive, not text. Save the table as CSV.")
    text = _detected(file, data) if encoding is None else _decoded(file, data, encoding)
    start = text[:4096].rstrip("\0")  # Almost any bytes can be read as UTF-16, but then they have no lines.
    if len(_CONTROL.findall(start)) > max(4, len(start) // 50) or (0 in data and not re.search(r"[\n\r{]", text)):
        raise _binary(file)
    return text.lstrip("\ufeff").rstrip("\x1a")


def _binary(file: Path) -> ArgumentError:
    return ArgumentError(f"{file} is a binary file, not a table or a JSON file. Save the table as CSV.")


def _detected(file: Path, data: bytes) -> str:
    # Paths and codes look like garbled text to the detector, so its threshold for that is turned off.
    matches = from_bytes(data, cp_isolation=_ENCODINGS, threshold=1.0)
    # It may rank a code page above UTF-8. Without zeros, which mark UTF-16, valid UTF-8 is never anything else.
    best = next((one for one in matches if "utf_8" in one.could_be_from_charset and 0 not in data), matches.best())
    if best is None:
        if 0 in data[:4096] and not data.startswith((b"\xff\xfe", b"\xfe\xff")):
            raise _binary(file)
        raise ArgumentError(f"{file} is in an unknown encoding. Save it as UTF-8, or pass encoding=.")
    if best.encoding == _CODE_PAGE and not _CONTROL.search(str(best)[:4096]):
        for row, line in [pair for pair in enumerate(str(best).splitlines(), 1) if not pair[1].isascii()][:1]:
            warnings.warn(
                f"{file}, row {row}: its code page is guessed to be Windows-1252, which gives {line[:200]!r}. "
                'Pass encoding="cp1252" if that is right, or else the right encoding.',
                stacklevel=2,
            )
    return str(best)


def _decoded(file: Path, data: bytes, encoding: str) -> str:
    try:
        return data.decode(encoding)
    except (LookupError, TypeError):
        raise ArgumentError(f'encoding is {encoding!r}. Give a text encoding\'s name, such as "cp1251".') from None
    except UnicodeError as error:
        raise ArgumentError(f"{file} is not in {encoding} ({error}). Pass the encoding that it is in.") from None
