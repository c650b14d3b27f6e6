"""The compiled loops of nnU-Net's recipe. tests/nnunet/plain.py holds the same in plain NumPy and SciPy."""

from __future__ import annotations

from typing import Any

import numpy as np

from patchq.transforms.compiling import compiled
from patchq.voxels import Array, Triple

f32, i32, u32, u64 = np.float32, np.int32, np.uint32, np.uint64

_LANES = 1024  # Separate sums, which the compiler can add with vector instructions.


@compiled
def _neighbours(position: Any, length: int) -> tuple[Any, Any, Any]:
    """Return the lower of two neighbours in an array, and the weights of both. They fade to 0 outside it."""
    lower = min(max(np.floor(position), f32(0)), f32(max(length - 2, 0)))
    way = position - lower
    return i32(lower), max(f32(1) - abs(way), f32(0)), max(f32(1) - abs(way - f32(1)), f32(0)) * f32(length > 1)


@compiled
def _trace_row(matrix: Array, i: int, j: int, shape: Triple, steps: Triple, at: Array, weights: Array) -> None:
    """For each voxel of a row, find the address of its lowest neighbour, and two weights along each axis."""
    at[:] = 0
    for axis in range(3):
        origin, slope = f32(matrix[axis, 0] * i + matrix[axis, 1] * j + matrix[axis, 3]), f32(matrix[axis, 2])
        length, step, low, high = shape[axis], i32(steps[axis]), weights[2 * axis], weights[2 * axis + 1]
        for k in range(len(at)):
            lower, low[k], high[k] = _neighbours(origin + slope * f32(i32(k)), length)
            at[k] += u32(lower * step)


@compiled
def warp_image(source: Array, shape: Triple, steps: Triple, matrix: Array, out: Array) -> None:
    """Interpolate linearly, with zeros around the source. It is flat, and `steps` has each axis's stride."""
    at, weights = np.empty(out.shape[2], u32), np.empty((6, out.shape[2]), f32)
    x0, x1, y0, y1, z0, z1 = weights[0], weights[1], weights[2], weights[3], weights[4], weights[5]
    di, dj, dk = u64(steps[0]), u64(steps[1]), u64(steps[2])
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            _trace_row(matrix, i, j, shape, steps, at, weights)
            row = out[i, j]
            for k in range(len(row)):
                a, low, high = u64(at[k]), z0[k], z1[k]
                p = low * f32(source[a]) + high * f32(source[a + dk])
                q = low * f32(source[a + dj]) + high * f32(source[a + dj + dk])
                r = low * f32(source[a + di]) + high * f32(source[a + di + dk])
                s = low * f32(source[a + di + dj]) + high * f32(source[a + di + dj + dk])
                row[k] = x0[k] * (y0[k] * p + y1[k] * q) + x1[k] * (y0[k] * r + y1[k] * s)


@compiled
def _corners(source: Array, a: Any, di: Any, dj: Any, dk: Any) -> Any:
    b, c, d = a + dj, a + di, a + di + dj
    return source[a], source[a + dk], source[b], source[b + dk], source[c], source[c + dk], source[d], source[d + dk]


@compiled
def _agree(labels: Any) -> Any:
    a, b, c, d, e, f, g, h = labels
    return (a == b) & (a == c) & (a == d) & (a == e) & (a == f) & (a == g) & (a == h)


@compiled
def _vote(labels: Any, x0: Any, x1: Any, y0: Any, y1: Any, z0: Any, z1: Any, fill: Any) -> Any:
    """Return the label with the most weight among eight corners. The weight that they lack is that of `fill`.

    In a tie the nearest corner's label wins, or else the lowest label.
    """
    p, q, r, s = x0 * y0, x0 * y1, x1 * y0, x1 * y1
    weights = (p * z0, p * z1, q * z0, q * z1, r * z0, r * z1, s * z0, s * z1)
    outside = f32(1) - (x0 + x1) * (y0 + y1) * (z0 + z1)
    nearest = labels[4 * (x1 >= x0) + 2 * (y1 >= y0) + (z1 >= z0)]
    best, most = fill, outside
    for turn in range(9):
        label, total = labels[turn - 1] if turn else nearest, f32(0)
        for n in range(8):
            total += weights[n] if labels[n] == label else f32(0)
        total += outside if label == fill else f32(0)
        if total > f32(0.5001):
            return label
        if total > most or (total == most and best != nearest and (label == nearest or label < best)):
            best, most = label, total
    return best


@compiled
def warp_label(source: Array, shape: Triple, steps: Triple, matrix: Array, fill: Any, out: Array) -> None:
    """Give each voxel the label that its eight neighbours vote for, with `fill` around the source."""
    at, weights = np.empty(out.shape[2], u32), np.empty((6, out.shape[2]), f32)
    x0, x1, y0, y1, z0, z1 = weights[0], weights[1], weights[2], weights[3], weights[4], weights[5]
    di, dj, dk, inside = u64(steps[0]), u64(steps[1]), u64(steps[2]), np.empty(out.shape[2], f32)
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            _trace_row(matrix, i, j, shape, steps, at, weights)
            row = out[i, j]
            for k in range(len(row)):
                inside[k] = (x0[k] + x1[k]) * (y0[k] + y1[k]) * (z0[k] + z1[k])
            for k in range(len(row)):
                if inside[k] < f32(0.5):
                    row[k] = fill
                    continue
                labels = _corners(source, u64(at[k]), di, dj, dk)
                if _agree(labels):
                    row[k] = labels[0]
                else:
                    row[k] = _vote(labels, x0[k], x1[k], y0[k], y1[k], z0[k], z1[k], fill)


@compiled
def resize_label(source: Array, lows: Any, highs: Any, ways: Any, out: Array) -> None:
    """Resample a label by the same vote. Along each axis, a voxel lies part of the way from a low to a high index."""
    flat, (_, height, depth) = source.ravel(), source.shape
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            first, x, y = (lows[0][i] * height + lows[1][j]) * depth, ways[0][i], ways[1][j]
            di, dj = u64((highs[0][i] - lows[0][i]) * height * depth), u64((highs[1][j] - lows[1][j]) * depth)
            row, low, high, way = out[i, j], lows[2], highs[2], ways[2]
            for k in range(len(row)):
                labels = _corners(flat, u64(first + low[k]), di, dj, u64(high[k] - low[k]))
                if _agree(labels):
                    row[k] = labels[0]
                else:
                    row[k] = _vote(labels, f32(1) - x, x, f32(1) - y, y, f32(1) - way[k], way[k], labels[0])


@compiled
def _mix(rows: Array, which: Array, weights: Array, out: Array) -> None:
    """Fill `out` with a weighted sum of some rows."""
    first, weight = rows[which[0]], weights[0]
    for v in range(len(out)):
        out[v] = weight * first[v]
    for tap in range(1, len(which)):
        row, weight = rows[which[tap]], weights[tap]
        for v in range(len(out)):
            out[v] += weight * row[v]


@compiled
def filter_axes(source: Array, indices: Any, weights: Any, out: Array) -> None:
    """Filter along each axis in turn, plane by plane. For each axis, a voxel has a row of indices and of weights."""
    width, height, depth = source.shape
    plane, planes = np.empty((height, depth), f32), source.reshape(width, height * depth)
    rows, turned = np.empty((height, depth), f32), np.empty((depth, height), f32)
    columns = rows.reshape(depth, height)
    for i in range(width):
        _mix(planes, indices[0][i], weights[0][i], plane.reshape(height * depth))
        for j in range(height):
            _mix(plane, indices[1][j], weights[1][j], rows[j])
        _transpose(rows, turned)
        for k in range(depth):
            _mix(turned, indices[2][k], weights[2][k], columns[k])
        _transpose(columns, out[i])


@compiled
def _transpose(source: Array, out: Array) -> None:
    for a in range(out.shape[0]):
        for b in range(out.shape[1]):
            out[a, b] = source[b, a]


@compiled
def moments(values: Array) -> tuple[float, float]:
    """Return the mean, and the sum of the squared differences from it."""
    guess = f32(values[:: 1 + len(values) // 1009].astype(np.float64).mean())  # Small differences round less.
    sums, squares, total, squared = np.zeros(_LANES, f32), np.zeros(_LANES, f32), 0.0, 0.0
    for block in range(0, len(values), 256 * _LANES):
        sums[:], squares[:] = 0, 0
        for start in range(block, min(block + 256 * _LANES, len(values)), _LANES):
            part = values[start : start + _LANES]
            for v in range(len(part)):
                sums[v] += part[v] - guess
                squares[v] += (part[v] - guess) * (part[v] - guess)
        total, squared = total + sums.astype(np.float64).sum(), squared + squares.astype(np.float64).sum()
    return float(guess) + total / len(values), max(squared - total * total / len(values), 0.0)
