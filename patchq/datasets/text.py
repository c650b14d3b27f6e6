"""Read the text of a table or a description."""

from __future__ import annotations

import warnings
from pathlib import Path

from charset_normalizer import from_bytes

from patchq.errors import ArgumentError
from patchq.machine import pretty_size

MAX_BYTES = 256 << 20
_CODE_PAGE = "cp1252"  # What Excel calls CSV in the West.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", _CODE_PAGE]


def text_of(file: Path, encoding: str | None) -> str:
    with open(file, "rb") as stream:
        data = stream.read(MAX_BYTES + 1) if file.stat().st_size <= MAX_BYTES else None
    if data is None or len(data) > MAX_BYTES:
        raise ArgumentError(f"{file} is larger than the {pretty_size(MAX_BYTES)} that are read. Split it.")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise ArgumentError(f"{file} is a workbook or an archive, not text. Save the table as CSV.")
    text = _detected(file, data) if encoding is None else _decoded(file, data, encoding)
    return text.lstrip("\ufeff").rstrip("\x1a")


def _detected(file: Path, data: bytes) -> str:
    # Paths and codes look like garbled text to the detector, so its threshold for that is turned off.
    if (best := from_bytes(data, cp_isolation=_ENCODINGS, threshold=1.0).best()) is None:
        raise ArgumentError(f"{file} is in an unknown encoding. Save it as UTF-8, or pass encoding=.")
    if best.encoding == _CODE_PAGE:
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
