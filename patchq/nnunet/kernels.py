"""The compiled loops of nnU-Net's recipe. tests/nnunet/plain.py holds the harder ones in NumPy and SciPy."""

from __future__ import annotations

from typing import Any

import numpy as np

from patchq.core.voxels import Array, Triple
from patchq.transforms.kernels.compiling import compiled, helper, prefetch
from patchq.transforms.kernels.pointwise import raise_to

f32, i32, u32, u64 = np.float32, np.int32, np.uint32, np.uint64

_VOTES = 256
_LANES = 1024  # Separate sums, which the compiler can add with vector instructions.


@compiled
def place(source: Array, start: Triple, flips: Any, fill: Any, out: Array) -> None:
    """Copy the source into `out` at `start`, mirrored along each axis whose flip is set, and fill the rest."""
    width, height, depth = source.shape
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            a, b, row = i - start[0], j - start[1], out[i, j]
            if not (0 <= a < width and 0 <= b < height):
                row[:] = fill
                continue
            row[: start[2]], row[start[2] + depth :] = fill, fill
            line = source[width - 1 - a if flips[0] else a, height - 1 - b if flips[1] else b]
            _copy_row(line, flips[2], row[start[2] :])


@compiled
def mirror(voxels: Array, flips: Any) -> None:
    """Mirror in place, along each axis whose flip is set."""
    width, height, depth = voxels.shape
    kept = np.empty(depth, voxels.dtype)
    for i in range(width):
        for j in range(height):
            a, b = width - 1 - i if flips[0] else i, height - 1 - j if flips[1] else j
            if (i, j) <= (a, b):
                row, other = voxels[i, j], voxels[a, b]
                _copy_row(row, flips[2], kept)
                if (i, j) != (a, b):
                    _copy_row(other, flips[2], row)
                _copy_row(kept, False, other)


@helper
def _copy_row(row: Array, is_reversed: bool, out: Array) -> None:
    if is_reversed:
        for k in range(len(row)):
            out[u64(k)] = row[u64(len(row) - 1 - k)]
    else:
        for k in range(len(row)):
            out[u64(k)] = row[u64(k)]


@compiled
def replace(values: Array, old: Any, new: Any) -> None:
    old, new = values.dtype.type(old), values.dtype.type(new)
    for v in range(len(values)):
        value = values[v]
        values[v] = new if value == old else value


@helper
def _neighbours(position: Any, last: Any, has_higher: Any) -> tuple[Any, Any, Any]:
    """Return the lower of two neighbours, from 0 to `last`, and the weights of both. They fade to 0 outside."""
    lower = min(max(np.floor(position), f32(0)), last)
    way = position - lower
    return i32(lower), max(f32(1) - abs(way), f32(0)), max(f32(1) - abs(way - f32(1)), f32(0)) * has_higher


@helper
def _trace_row(matrix: Array, i: int, j: int, shape: Triple, steps: Any, at: Array, weights: Array) -> Any:
    """Return the first and the end of the voxels in a row that may touch the source.

    For each of them, find the address of its lowest neighbour, and two weights along each axis.
    """
    origins = (
        matrix[0, 0] * i + matrix[0, 1] * j + matrix[0, 3],
        matrix[1, 0] * i + matrix[1, 1] * j + matrix[1, 3],
        matrix[2, 0] * i + matrix[2, 1] * j + matrix[2, 3],
    )
    earliest, latest = 0.0, float(len(at))
    for axis in range(3):
        inverse = 1 / (matrix[axis, 2] if matrix[axis, 2] else 1e-12)
        enters, leaves = (-1 - origins[axis]) * inverse, (shape[axis] - origins[axis]) * inverse
        earliest, latest = max(earliest, min(enters, leaves)), min(latest, max(enters, leaves) + 1)
    if latest <= earliest:
        return 0, 0
    first, end = int(earliest), int(latest)
    for axis in range(3):
        origin, slope = f32(origins[axis] + first * matrix[axis, 2]), f32(matrix[axis, 2])
        step, has_higher, kept = i32(steps[axis]), f32(steps[3 + axis] > 0), u32(0xFFFFFFFF if axis else 0)
        last = f32(shape[axis] - 1) - has_higher
        for k in range(min(len(at), (end - first + 15) & -16)):  # Whole vectors are faster than a remainder.
            lower, low, high = _neighbours(origin + slope * f32(i32(k)), last, has_higher)
            at[k], weights[2 * axis, k], weights[2 * axis + 1, k] = (at[k] & kept) + u32(lower * step), low, high
    return first, end


@helper
def _ahead(matrix: Array, steps: Any) -> Any:
    """Return the distance in memory to the voxels that a later plane will read."""
    return u64(
        int(np.rint(3 * matrix[0, 0]) * steps[0] + np.rint(3 * matrix[1, 0]) * steps[1] + 3 * matrix[2, 0] * steps[2])
    )


@compiled
def warp_image(source: Array, shape: Triple, steps: Any, matrix: Array, out: Array) -> None:
    """Interpolate linearly, with zeros around the source.

    The source is flat. `steps` has each axis's stride, and then the distance to the higher neighbour along each axis.
    That is 0 where no voxel lies between two neighbours.
    """
    at, w = np.zeros(out.shape[2], u32), np.empty((6, out.shape[2]), f32)
    di, dj, dk, ahead = u64(steps[3]), u64(steps[4]), u64(steps[5]), _ahead(matrix, steps)
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            first, end = _trace_row(matrix, i, j, shape, steps, at, w)
            out[i, j, :first], out[i, j, end:] = 0, 0
            for k in range(end - first):
                a, low, high = u64(at[k]), w[4, k], w[5, k]
                prefetch(source, a + ahead)
                p = low * f32(source[a]) + high * f32(source[a + dk])
                q = low * f32(source[a + dj]) + high * f32(source[a + dj + dk])
                total = w[0, k] * (w[2, k] * p + w[3, k] * q)
                if di:
                    p = low * f32(source[a + di]) + high * f32(source[a + di + dk])
                    q = low * f32(source[a + di + dj]) + high * f32(source[a + di + dj + dk])
                    total += w[1, k] * (w[2, k] * p + w[3, k] * q)
                out[i, j, u64(first + k)] = total


@compiled
def warp_nearest(source: Array, shape: Triple, steps: Any, matrix: Array, fill: Any, out: Array) -> None:
    """Take the nearest voxel, with `fill` around the source."""
    at, slopes = np.empty(out.shape[2], i32), matrix[:, 2].astype(f32)
    ahead, origins = _ahead(matrix, steps), np.empty(3, f32)
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            for axis in range(3):
                origins[axis] = matrix[axis, 0] * i + matrix[axis, 1] * j + matrix[axis, 3] + 0.5
            for k in range(len(at)):
                address, inside = i32(0), 0
                for axis in range(3):
                    index = i32(np.floor(origins[axis] + slopes[axis] * f32(i32(k))))
                    address = i32(address + index * i32(steps[axis]))
                    inside += int(u32(index) < u32(shape[axis]))
                at[k] = address if inside == 3 else i32(-1)
            row = out[i, j]
            for k in range(len(at)):
                prefetch(source, u64(at[k]) + ahead)
                row[k] = source[u64(at[k])] if at[k] >= 0 else fill


@helper
def _is_mixed(source: Array, a: Any, di: Any, dj: Any, dk: Any) -> Any:
    """Tell whether the eight corners that begin at the address `a` have more than one label."""
    own, b, c, d = source[a], a + dj, a + di, a + di + dj
    near = (source[a + dk] != own) | (source[b] != own) | (source[b + dk] != own)
    if not di:
        return near
    return near | (source[c] != own) | (source[c + dk] != own) | (source[d] != own) | (source[d + dk] != own)


@helper
def _copy_corners(source: Array, a: Any, di: Any, dj: Any, dk: Any, corners: Array, v: Any) -> None:
    for n in range(8):
        corners[n, v] = source[a + di * u64(n >> 2) + dj * u64(n >> 1 & 1) + dk * u64(n & 1)]


@helper
def _vote(labels: Array, w: Array, count: Any, shares: Array) -> None:
    """Put the label with the most weight in `labels[9]`, for `count` voxels at once.

    `labels` has rows for the eight corners, and one for the fill, which has the weight that they lack. `w` has a low
    and a high weight for each axis. In a tie the nearest corner's label wins, or else the lowest label.
    """
    count = min(labels.shape[1], (count + 15) & -16)
    best, nearest, outside, most, total = labels[9], labels[10], shares[8], shares[9], shares[10]
    outside[:count], most[:count] = 1, -1
    for n in range(8):  # Each loop is simple, so that the compiler gives it vector instructions.
        own, share, x, y, z = labels[n], shares[n], w[n >> 2], w[2 + (n >> 1 & 1)], w[4 + (n & 1)]
        for v in range(count):
            share[v] = x[v] * y[v] * z[v]
        for v in range(count):
            label, so_far, weight, highest = own[v], nearest[v], share[v], most[v]
            nearest[v], most[v] = label if weight >= highest else so_far, max(weight, highest)
            outside[v] -= weight
    most[:count] = -1
    for turn in range(9):
        own = labels[turn]
        for v in range(count):
            label, weight = own[v], f32(0)
            for n in range(9):
                weight += shares[n, v] * f32(labels[n, v] == label)
            total[v] = weight
        for v in range(count):
            label, so_far, weight, highest, near = own[v], best[v], total[v], most[v], nearest[v]
            wins = (weight > highest) | ((weight == highest) & (so_far != near) & ((label == near) | (label < so_far)))
            best[v], most[v] = label if wins else so_far, max(weight, highest)


@compiled
def warp_label(source: Array, shape: Triple, steps: Any, matrix: Array, fill: Any, out: Array) -> None:
    """Give each voxel the label that its eight neighbours vote for, with `fill` around the source."""
    depth, flat, ahead = out.shape[2], out.reshape(-1), _ahead(matrix, steps)
    at, w, di, dj, dk = np.zeros(depth, u32), np.empty((6, depth), f32), u64(steps[3]), u64(steps[4]), u64(steps[5])
    room, count = _VOTES + depth, np.intp(0)  # The mixed voxels wait, until there are enough for a vote.
    labels, weights, shares = np.full((11, room), fill), np.zeros((6, room), f32), np.empty((11, room), f32)
    mixed, places = np.empty(depth + 1, u32), np.empty(room, u64)
    for row in range(out.shape[0] * out.shape[1]):
        first, end = _trace_row(matrix, row // out.shape[1], row % out.shape[1], shape, steps, at, w)
        start, found = u64(row * depth + first), u64(0)
        flat[row * depth : row * depth + first], flat[row * depth + end : (row + 1) * depth] = fill, fill
        for k in range(end - first):  # It has no branch, which the processor would often guess wrongly.
            prefetch(source, u64(at[k]) + ahead)
            flat[start + u64(k)], mixed[found] = source[at[k]], k
            found += u64(_is_mixed(source, u64(at[k]), di, dj, dk))
        for k in range(end - first):
            is_outside = (w[0, k] + w[1, k]) * (w[2, k] + w[3, k]) * (w[4, k] + w[5, k]) < f32(0.5)
            flat[start + u64(k)] = fill if is_outside else flat[start + u64(k)]
        for n in range(found):
            places[u64(count)] = start + u64(mixed[n])
            _copy_corners(source, u64(at[mixed[n]]), di, dj, dk, labels, u64(count))
            for side in range(6):
                weights[side, u64(count)] = w[side, mixed[n]]
            count += 1
        if count >= _VOTES or (row + 1) * depth == len(flat):
            _vote(labels, weights, count, shares)
            for n in range(count):
                flat[places[n]] = labels[9, n]
            count = np.intp(0)  # For a plain 0, `_vote` would be compiled once more.


@compiled
def resize_label(source: Array, lows: Any, highs: Any, ways: Any, out: Array) -> None:
    """Resample a label by the same vote. Along each axis, a voxel lies part of the way from a low to a high index."""
    flat, (_, height, depth), room = source.ravel(), source.shape, out.shape[2]
    labels, w, shares = np.zeros((11, room), out.dtype), np.zeros((6, room)), np.empty((11, room))
    low, high, way, places = lows[2], highs[2], ways[2], np.empty(room, u64)
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            first, x, y, count = (lows[0][i] * height + lows[1][j]) * depth, ways[0][i], ways[1][j], np.intp(0)
            di, dj = u64((highs[0][i] - lows[0][i]) * height * depth), u64((highs[1][j] - lows[1][j]) * depth)
            for k in range(room):
                a, dk = u64(first + low[k]), u64(high[k] - low[k])
                out[i, j, k] = flat[a]
                if _is_mixed(flat, a, di, dj, dk):
                    _copy_corners(flat, a, di, dj, dk, labels, count)
                    for axis, own in enumerate((x, y, way[k])):  # Setting a slice would compile its error message too.
                        w[2 * axis, count], w[2 * axis + 1, count] = 1 - own, own
                    places[count], labels[8, count] = k, flat[a]
                    count += 1
            _vote(labels, w, count, shares)
            for n in range(count):
                out[i, j, places[n]] = labels[9, n]


@helper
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


@helper
def _transpose(source: Array, out: Array) -> None:
    for a in range(out.shape[0]):
        for b in range(out.shape[1]):
            out[a, b] = source[b, a]


@helper
def _sum(values: Array) -> float:
    """Add up in float64. NumPy's own methods take several times as long to compile."""
    total = 0.0
    for v in range(len(values)):
        total += values[v]
    return total


@compiled
def moments(values: Array) -> tuple[float, float]:
    """Return the mean, and the sum of the squared differences from it."""
    some = values[:: 1 + len(values) // 1009]
    guess = f32(_sum(some) / len(some))  # Small differences round less.
    sums, squares, total, squared = np.empty(_LANES, f32), np.empty(_LANES, f32), 0.0, 0.0
    for block in range(0, len(values), 256 * _LANES):
        sums[:], squares[:] = 0, 0
        for start in range(block, min(block + 256 * _LANES, len(values)), _LANES):
            part = values[start : start + _LANES]
            for v in range(len(part)):
                sums[v] += part[v] - guess
                squares[v] += (part[v] - guess) * (part[v] - guess)
        total, squared = total + _sum(sums), squared + _sum(squares)
    return float(guess) + total / len(values), max(squared - total * total / len(values), 0.0)


@compiled
def raise_scaled(values: Array, zero: Any, scale: Any, exponent: Any) -> None:
    """Replace each value with `((value - zero) * scale) ** exponent`, in parts that fit the processor's cache."""
    scaled = np.empty(_LANES, f32)
    for start in range(0, len(values), _LANES):
        part = values[start : start + _LANES]
        for v in range(len(part)):
            scaled[v] = (part[v] - zero) * scale
        raise_to(scaled[: len(part)], exponent, part)
