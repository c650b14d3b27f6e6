"""Find where a TIFF file keeps its pixels."""

from __future__ import annotations

import struct
from io import BufferedIOBase
from typing import NamedTuple

_TYPES = {3: "H", 4: "I", 16: "Q"}
_COMPRESSION, _DEFLATE = 259, (8, 32946)
_PIECES = ((273, 279), (324, 325))  # The tags for the offsets and the sizes of strips, and of tiles.


class TiffLayout(NamedTuple):
    """The parts of a TIFF file that its pages point to."""

    end: int
    """The offset of the end of the last part."""
    deflated: list[int]
    """The offset of each zlib stream."""


def tiff_layout(file: BufferedIOBase) -> TiffLayout:
    head = file.read(16)
    order, big = "<" if head[:2] == b"II" else ">", b"+" in head[2:4]
    word, count = (order + "Q", order + "Q") if big else (order + "I", order + "H")
    width, end, seen = struct.calcsize(word), 0, set()
    deflated: list[int] = []

    def read(position: int, layout: str) -> tuple[int, ...]:
        nonlocal end
        end = max(end, position + struct.calcsize(layout))
        file.seek(position)
        return struct.unpack(layout, file.read(struct.calcsize(layout)))

    try:
        (page,) = read(width, word)
        while page and page not in seen:
            seen.add(page)
            first, step = page + struct.calcsize(count), 4 + 2 * width
            stop = first + read(page, count)[0] * step
            tags = {}
            for entry in range(first, stop, step):
                tag, kind, length, pointer = read(entry, order + "HH" + 2 * word[1])
                if tag in (_COMPRESSION, *_PIECES[0], *_PIECES[1]):
                    layout = f"{order}{length}{_TYPES.get(kind, 'I')}"
                    tags[tag] = read(entry + 4 + width if struct.calcsize(layout) <= width else pointer, layout)
            for starts, sizes in _PIECES:
                pieces = list(zip(tags.get(starts, ()), tags.get(sizes, ()), strict=False))
                end = max([end, *map(sum, pieces)])
                if any(method in _DEFLATE for method in tags.get(_COMPRESSION, ())):
                    deflated += [start for start, size in pieces if size]
            (page,) = read(stop, word)
    except struct.error:
        pass  # `end` is already past the end of the file.
    return TiffLayout(end, deflated)
