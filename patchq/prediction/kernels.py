"""The compiled loops that interpolate labels on the CPU. They run on as many threads as torch does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from patchq.core.voxels import Array
from patchq.transforms.kernels.compiling import compiled, helper

f32, i32 = np.float32, np.int32

Taps = tuple[Array, Array, Array]
"""For each new voxel along an axis: its lower and its higher neighbour, and its fraction of the way between them."""

_MIXED = -1


def choose_labels(logits: torch.Tensor, taps: Sequence[Taps], out: Array) -> bool:
    """Give each new voxel the first class whose interpolated logit is highest. Return False if any is not finite."""
    rows, winners = _rows(logits), np.empty(logits.shape[1:], i32)
    if not all(_on_threads(_find_winners, len(winners), *rows, len(logits), winners)):
        return False
    lows, highs, ways = zip(*taps, strict=True)
    cells = tuple(np.flatnonzero(np.diff(low + high, prepend=-1, append=-1)) for low, high, _ in taps)
    _on_threads(_choose, len(cells[0]) - 1, *rows, len(logits), winners, cells, lows, highs, ways, out)
    return True


def _rows(tensor: torch.Tensor) -> tuple[Array, tuple[int, ...]]:
    """Return the memory of a tensor with contiguous rows, and the strides of its other axes."""
    length = 1 + sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((length,), (1,)).numpy(), tensor.stride()[:3]


def _on_threads(kernel: Callable[..., Any], count: int, *arguments: Any) -> list[Any]:
    """Share `range(count)` among threads. The kernel takes the first and the end of its part, and the arguments."""
    threads = max(1, min(torch.get_num_threads(), count))
    ends = [count * part // threads for part in range(threads + 1)]
    with ThreadPoolExecutor(threads, "patchq-predict") as pool:
        others = [pool.submit(kernel, ends[part], ends[part + 1], *arguments) for part in range(1, threads)]
        return [kernel(0, ends[1], *arguments), *(one.result() for one in others)]


@compiled
def _find_winners(first: int, end: int, logits: Array, at: Any, classes: int, winners: Array) -> bool:
    """Take each class's plane in one go. Memory is read fastest in its order."""
    _, height, depth = winners.shape
    highest, zeros = np.empty((height, depth), f32), np.zeros(depth, f32)
    for i in range(first, end):
        highest[:], winners[i] = -np.inf, 0
        for number in range(classes):
            for j in range(height):
                row, best, most = logits[number * at[0] + i * at[1] + j * at[2] :], winners[i, j], highest[j]
                for k in range(depth):
                    value, so_far, top = row[k], best[k], most[k]
                    best[k], most[k] = i32(number) if value > top else so_far, value if value > top else top
                    zeros[k] += value * f32(0)  # It becomes NaN if a value is not finite.
    return bool(zeros.sum() == 0)


@compiled
def _choose(
    first: int,
    end: int,
    logits: Array,
    at: Any,
    classes: int,
    winners: Array,
    cells: Any,
    lows: Any,
    highs: Any,
    ways: Any,
    out: Array,
) -> None:
    """Go through the *cells*, whose new voxels have the same eight neighbours. `cells` has their ends on each axis.

    Where one class wins at all eight, it wins between them too, and nothing is interpolated.
    """
    agreed, line = np.empty(winners.shape[2], i32), np.empty(out.shape[2], i32)
    corners, rivals, values = np.empty(8, np.int64), np.empty(classes, i32), np.empty((classes, 8), f32)
    low, high = lows[2], highs[2]
    for a in range(first, end):
        for b in range(len(cells[1]) - 1):
            xs, ys = range(cells[0][a], cells[0][a + 1]), range(cells[1][b], cells[1][b + 1])
            x, y = (lows[0][xs.start], highs[0][xs.start]), (lows[1][ys.start], highs[1][ys.start])
            p, q, r, s = winners[x[0], y[0]], winners[x[0], y[1]], winners[x[1], y[0]], winners[x[1], y[1]]
            for k in range(len(agreed)):
                agreed[k] = p[k] if (p[k] == q[k]) & (p[k] == r[k]) & (p[k] == s[k]) else _MIXED
            for k in range(len(line)):
                below, above = agreed[np.uint64(low[k])], agreed[np.uint64(high[k])]
                line[k] = below if below == above else _MIXED
            for i in xs:
                for j in ys:
                    for k in range(len(line)):
                        out[i, j, k] = line[k]
            for c in range(len(cells[2]) - 1):
                if line[cells[2][c]] != _MIXED:
                    continue
                zs = range(cells[2][c], cells[2][c + 1])
                z = low[zs.start], high[zs.start]
                for n in range(8):
                    corners[n] = x[n >> 2] * at[1] + y[n >> 1 & 1] * at[2] + z[n & 1]
                count = _find_rivals(logits, at[0], corners, p[z[0]], rivals, values)
                for i in xs:
                    for j in ys:
                        for k in zs:
                            out[i, j, k] = rivals[_best(values, count, ways[0][i], ways[1][j], ways[2][k])]


@helper
def _find_rivals(logits: Array, stride: int, corners: Array, leader: int, rivals: Array, values: Array) -> int:
    """List the classes that can win, with their logits. The leader beats each other one at all eight corners."""
    count = 0
    for number in range(len(rivals)):
        can_win = False
        for n in range(8):
            values[count, n] = value = logits[np.uint64(number * stride + corners[n])]
            can_win |= value >= logits[np.uint64(leader * stride + corners[n])]
        rivals[count] = number
        count += can_win
    return count


@helper
def _best(values: Array, count: int, x: Any, y: Any, z: Any) -> int:
    best, highest = 0, f32(-np.inf)
    for n in range(count):
        near = _between(_between(values[n, 0], values[n, 4], x), _between(values[n, 1], values[n, 5], x), z)
        far = _between(_between(values[n, 2], values[n, 6], x), _between(values[n, 3], values[n, 7], x), z)
        value = _between(near, far, y)
        if value > highest:
            best, highest = n, value
    return best


@helper
def _between(low: Any, high: Any, way: Any) -> Any:
    return low + way * (high - low)
