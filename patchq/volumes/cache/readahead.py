"""Ask the system for the parts of an entry that are about to be cut, if they are not in memory."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from patchq.core import system
from patchq.core.voxels import ArrayVoxels, Triple
from patchq.volumes.cache.compression import PackedVoxels
from patchq.volumes.cache.folder import CacheEntry

_GAP = 1 << 16  # Reading across a gap this small costs less than another request.
_REQUEST = 1 << 17  # Linux cuts a request down to the device's read-ahead size, which is at least this.


def read_ahead(entry: CacheEntry, starts: Sequence[Triple], size: Triple) -> None:
    """Ask the disk for the patches' voxels. Page faults would fetch them one by one, with much else around them."""
    if not system.CAN_PREFETCH_FILES:
        return
    with contextlib.suppress(OSError), open(entry.path, "rb", buffering=0) as file:
        probed = _runs(entry, starts[:1] if entry.was_in_memory else starts, size)
        middles = (firsts[len(firsts) // 2] + length // 2 for firsts, length in probed)
        entry.was_in_memory = all(system.is_in_memory(file.fileno(), middle) for middle in middles)
        if entry.was_in_memory:
            return
        runs, spans = _runs(entry, starts, size), list[list[int]]()
        for first, end in sorted((first, first + length) for firsts, length in runs for first in firsts):
            if spans and first - spans[-1][1] <= _GAP:
                spans[-1][1] = max(spans[-1][1], end)
            else:
                spans.append([first, end])
        for first, end in spans:
            for offset in range(first, end, _REQUEST):
                system.prefetch_file(file.fileno(), offset, min(_REQUEST, end - offset))


def _runs(entry: CacheEntry, starts: Sequence[Triple], size: Triple) -> Iterator[tuple[range, int]]:
    """For each box and channel, yield where its rows start in each plane, and how many bytes they span."""
    for voxels in entry.volume.voxels.values():
        if isinstance(voxels, PackedVoxels):
            yield from _blocks(voxels, entry.file.address, starts, size)
            continue
        assert isinstance(voxels, ArrayVoxels)
        channels, width, height, depth = voxels.shape
        row = depth * voxels.dtype.itemsize
        plane, base = height * row, voxels.array.ctypes.data - entry.file.address
        for i, j, _ in starts:
            i, j = max(i, 0), max(j, 0)
            for channel in range(channels):
                first = base + (channel * width + i) * plane + j * row
                yield range(first, first + min(size[0], width) * plane, plane), min(size[1], height) * row


def _blocks(voxels: PackedVoxels, address: int, starts: Sequence[Triple], size: Triple) -> Iterator[tuple[range, int]]:
    """Yield the same ranges for compressed blocks.

    Neighbours along the last axis lie next to each other in the file.
    """
    packed, base = voxels.packed, voxels.packed.data.ctypes.data - address
    needed = np.zeros((packed.shape[0], *packed.counts), bool)
    for start in starts:
        axes = zip(start, size, packed.block, strict=True)
        spans = (slice(max(first, 0) // edge, -(-(first + n) // edge)) for first, n, edge in axes)
        needed[(slice(None), *spans)] = True
    for first, end in np.flatnonzero(np.diff(needed.ravel(), prepend=False, append=False)).reshape(-1, 2):
        (low, *_), (high, length, *_) = packed.rows[first].item(), packed.rows[end - 1].item()
        yield range(base + low, base + low + 1), high + length - low
