"""Store an image as compressed blocks, and unpack only the blocks that a box needs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from isal.isal_zlib import crc32

from patchq.core.voxels import Array, Triple, Voxels, bits_dtype, bits_of, from_bits, values_of
from patchq.volumes.cache.container import Bytes

ROW = np.dtype([("start", "<u8"), ("size", "<u4"), ("crc32", "<u4"), ("base", "<u2")])

_BLOCK = 32**3  # Voxels.
_MOST_CODES = 1 << 16
_KEPT = 1024  # Unpacked blocks of one image, for the other patches of a visit.


class Packed(NamedTuple):
    """One image's blocks, in C order of channel and position. Each has the shape `block`, or less at the far edges."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    block: Triple
    values: Array
    """The image's distinct values, if the blocks hold indices into them. Otherwise it is empty."""
    rows: Array
    """A `ROW` for each block. The row's `base` is added to the block's indices."""
    data: Bytes

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.rows.nbytes + self.data.nbytes

    @property
    def counts(self) -> list[int]:
        """The number of blocks along each axis."""
        return [-(-n // edge) for n, edge in zip(self.shape[1:], self.block, strict=True)]

    @property
    def stored_dtype(self) -> np.dtype:
        return np.dtype(np.uint16) if len(self.values) else bits_dtype(self.dtype)

    def blocks_in(self, start: Triple, size: Sequence[int]) -> Iterator[tuple[int, tuple[int, ...], Any, Any]]:
        """Yield each block that a box overlaps: its number, its shape, and the overlap in the block and in the box."""
        axes: list[list[Any]] = []
        for first, length, whole, edge in zip(start, size, self.shape[1:], self.block, strict=True):
            axes.append([])
            for corner in range(first // edge * edge, first + length, edge):
                low, high = max(first, corner), min(first + length, corner + edge)
                spans = slice(low - corner, high - corner), slice(low - first, high - first)
                axes[-1].append((corner // edge, min(edge, whole - corner), *spans))
        ni, nj, nk = self.counts
        for channel, (i, di, from_i, to_i), (j, dj, from_j, to_j), (k, dk, from_k, to_k) in itertools.product(
            range(self.shape[0]), *axes
        ):
            number = ((channel * ni + i) * nj + j) * nk + k
            yield number, (di, dj, dk), (from_i, from_j, from_k), (channel, to_i, to_j, to_k)


def pack(image: torch.Tensor) -> Packed:
    import blosc2  # It is slow to import, and most queues never need it.

    array = bits_of(image)
    values, code = _coding_of(array, image.dtype)
    packed = Packed(tuple(image.shape), image.dtype, _block_for(array), values, np.empty(0, ROW), np.empty(0, np.uint8))
    shuffle = blosc2.Filter.BITSHUFFLE if len(values) else blosc2.Filter.SHUFFLE
    codec = blosc2.Codec.LZ4HC if len(values) or array.itemsize == 1 else blosc2.Codec.ZSTD
    options = {"codec": codec, "clevel": 5, "filters": [shuffle], "filters_meta": [0], "nthreads": 1}
    rows, data = [], bytearray()
    for *_, place in packed.blocks_in((0, 0, 0), image.shape[1:]):
        block, base = np.ascontiguousarray(array[place]), 0
        if len(values):
            block = code(block)
            block -= (base := block.min())
        raw = blosc2.compress2(block.data, typesize=block.itemsize, blocksize=block.nbytes, **options)
        rows.append((len(data), len(raw), crc32(raw), base))
        data += raw
    return packed._replace(rows=np.array(rows, ROW), data=np.frombuffer(data, np.uint8))


def _block_for(array: Array) -> Triple:
    """Choose the block shape. Long rows copy fastest, a sampler reads one label plane, and thin images need more."""
    block, shape = [16, 64 if array.itemsize == 1 else 32, 64], array.shape[1:]
    while math.prod(map(min, block, shape)) < min(_BLOCK // 2, math.prod(shape)):
        block = [2 * edge for edge in block]
    return block[0], block[1], block[2]


def _coding_of(array: Array, dtype: torch.dtype) -> tuple[Array, Callable[[Array], Array]]:
    """Return an image's few distinct values, and a function that gives each voxel's rank among them.

    A scan keeps its few distinct values when it is normalised. The ranks compress far better than the values do.
    """
    bits = np.empty(0, np.uint8)
    if array.itemsize in (2, 4, 8):
        flat = array.view(f"u{array.itemsize}").ravel()
        for part in (flat[:: max(1, len(flat) // (4 * _MOST_CODES))], flat):  # A sample rules out most images.
            if len(bits := np.unique(part)) > _MOST_CODES:
                bits = bits[:0]
                break
    values = bits.view(array.dtype) if len(bits) else np.empty(0, array.dtype)
    order = np.argsort(values_of(from_bits(values, dtype)), kind="stable")
    ranks = np.argsort(order).astype(np.uint16)
    return values[order], lambda block: ranks[bits.searchsorted(block.view(bits.dtype))]


class PackedVoxels:
    """The `Voxels` of a compressed image. After it meets a damaged block, it reads the voxels that `repair` returns."""

    def __init__(self, packed: Packed, repair: Callable[[], Voxels] | None = None) -> None:
        self.packed, self.shape, self.dtype, self._repair = packed, packed.shape, packed.dtype, repair
        self._unpacked: dict[int, Array] = {}
        self._repaired: Voxels | None = None

    def read(self, start: Triple, out: Array) -> None:
        if self._repaired is not None:
            return self._repaired.read(start, out)
        values = self.packed.values
        stored = np.empty(out.shape, np.uint16) if len(values) else out
        for number, shape, in_block, in_box in self.packed.blocks_in(start, out.shape[1:]):
            if (block := self._unpacked.get(number)) is None and (block := self._unpack(number, shape)) is None:
                assert self._repair is not None
                self._repaired = self._repair()
                return self._repaired.read(start, out)
            stored[in_box] = block[in_block]
        if len(values):
            planes = max(1, _BLOCK // math.prod(out.shape[2:]))  # NumPy widens the codes, best within the cache.
            for channel, first in itertools.product(range(len(out)), range(0, out.shape[1], planes)):
                part = channel, slice(first, first + planes)
                values.take(stored[part], out=out[part], mode="wrap")
        return None

    def _unpack(self, number: int, shape: tuple[int, ...]) -> Array | None:
        import blosc2

        start, size, crc, base = self.packed.rows[number].item()
        if crc32(raw := self.packed.data[start : start + size].data) != crc:
            return None
        blosc2.decompress2(raw, block := np.empty(shape, self.packed.stored_dtype), nthreads=1)
        if base:
            block += np.uint16(base)
        if len(self._unpacked) >= _KEPT:
            self._unpacked.pop(next(iter(self._unpacked)), None)
        self._unpacked[number] = block
        return block
