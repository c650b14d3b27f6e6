"""The median filter and the sharpening of nnU-Net's DA5 recipe. Each changes one contiguous float32 channel."""

from __future__ import annotations

from typing import Any

import numpy as np

from patchq.core.voxels import Array, Triple
from patchq.transforms.kernels.compiling import compiled

i32 = np.int32

_AT_ONCE = 512  # Voxels whose windows stay in the processor's first cache.


def median(channel: Array, size: Triple) -> None:
    """Replace the values with those of `scipy.ndimage.median_filter`."""
    padded = np.pad(_ordered(channel.view(i32)), [(n // 2, (n - 1) // 2) for n in size], "symmetric")
    offsets = np.asarray(np.ravel_multi_index(np.indices(size).reshape(3, -1), padded.shape))
    found = np.empty_like(padded)
    _middle_values(padded.reshape(-1), offsets, found.reshape(-1)[: padded.size - offsets[-1]])
    channel.view(i32)[...] = _ordered(found[tuple(map(slice, channel.shape))])


def _ordered(bits: Array) -> Array:
    """Turn the bits of floats into integers that have the floats' order. A second call undoes it."""
    return np.asarray(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@compiled
def _middle_values(values: Array, offsets: Array, out: Array) -> None:
    """Find the median of `values[v + offsets]` for each `v`, bit by bit. Unlike a sort, this has no branches."""
    guesses, below = np.empty(_AT_ONCE, i32), np.empty(_AT_ONCE, i32)
    middle, in_fours = i32(len(offsets) // 2), len(offsets) & -4
    for start in range(0, len(out), _AT_ONCE):
        found, source = out[start : start + _AT_ONCE], values[start:]
        found[:] = -(1 << 31)
        for bit in range(31, -1, -1):
            for v in range(len(found)):
                guesses[v], below[v] = found[v] ^ i32(1 << bit), 0
            for n in range(0, in_fours, 4):
                a, b, c, d = (
                    source[offsets[n] :],
                    source[offsets[n + 1] :],
                    source[offsets[n + 2] :],
                    source[offsets[n + 3] :],
                )
                for v in range(len(found)):
                    guess = guesses[v]
                    below[v] += i32(a[v] < guess) + i32(b[v] < guess) + i32(c[v] < guess) + i32(d[v] < guess)
            for n in range(in_fours, len(offsets)):
                a = source[offsets[n] :]
                for v in range(len(found)):
                    below[v] += i32(a[v] < guesses[v])
            for v in range(len(found)):
                guess, so_far = guesses[v], found[v]
                found[v] = guess if below[v] <= middle else so_far


@compiled
def sharpen(padded: Array, strength: Any, low: Any, high: Any, out: Array) -> None:
    """Subtract the Laplacian times `strength`, and clip. `padded` has one more voxel on each side than `out`."""
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            row, result = padded[i + 1, j + 1], out[i, j]
            a, b, c, d = padded[i, j + 1], padded[i + 2, j + 1], padded[i + 1, j], padded[i + 1, j + 2]
            for k in range(len(result)):
                around = a[k + 1] + b[k + 1] + c[k + 1] + d[k + 1] + row[k] + row[k + 2]
                result[k] = min(max(row[k + 1] + strength * (np.float32(6) * row[k + 1] - around), low), high)
