"""The compiled loops of the fused resampling. tests/reference.py holds the same in plain NumPy.

They work on a block of voxels that fits the processor's cache: `lay_out`, `deform` and `move` give each
voxel's source coordinates, `resolve` turns those into addresses, and `linear` and `nearest` gather.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from patchq.core.voxels import Array, Triple
from patchq.transforms.kernels.compiling import compiled, helper, prefetch

# Added to a whole float64, this leaves the number in its low bits. AVX2 has no instruction for that conversion.
_WHOLE = 2.0**52
_WHOLE_BITS = np.float64(_WHOLE).view(np.uint64)
_AHEAD = 192  # Voxels. Memory answers in about the time that this many take.


@compiled
def lay_out(matrix: Array, start: Triple, size: Triple, first_row: int, x: Array, y: Array, z: Array) -> None:
    """Apply `matrix` to the indices of a box's voxels, starting at the row `first_row`."""
    _, height, depth = size
    for row in range(len(x) // depth):
        i, j = divmod(first_row + row, height)
        for axis, out in enumerate((x, y, z)):
            origin = matrix[axis, 0] * (start[0] + i) + matrix[axis, 1] * (start[1] + j) + matrix[axis, 3]
            step, line = matrix[axis, 2], out[row * depth : (row + 1) * depth]
            for k in range(depth):
                line[k] = origin + step * np.int32(start[2] + k)


@compiled
def move(matrix: Array, x: Array, y: Array, z: Array) -> None:
    (xx, xy, xz, x0), (yx, yy, yz, y0), (zx, zy, zz, z0) = matrix[0], matrix[1], matrix[2]
    for v in range(len(x)):
        a, b, c = x[v], y[v], z[v]
        x[v] = xx * a + xy * b + xz * c + x0
        y[v] = yx * a + yy * b + yz * c + y0
        z[v] = zx * a + zy * b + zz * c + z0


@helper
def _clamped(value: float, low: float, high: float) -> float:
    value = value if value > low else low
    return value if value < high else high


@helper
def _spline(position: float, points: int) -> tuple[int, tuple[float, float, float, float]]:
    """Return the first of four control points, and their weights. Outside the grid, the edge's values continue."""
    position = _clamped(position, 1.0, points - 2.0)
    cell = min(int(position), points - 3)
    t = position - cell
    s = 1.0 - t
    first, last = s * s * s * (1 / 6), t * t * t * (1 / 6)
    return cell - 1, (first, 2 / 3 - t * t + 3 * last, 2 / 3 - s * s + 3 * first, last)


@compiled
def deform(to_grid: Array, control: Array, x: Array, y: Array, z: Array) -> None:
    """Add a cubic B-spline's displacement. `control` is (i, j, k, 3), in voxels."""
    (ix, iy, iz, i0), (jx, jy, jz, j0), (kx, ky, kz, k0) = to_grid[0], to_grid[1], to_grid[2]
    ni, nj, nk, _ = control.shape
    flat = control.ravel()
    line = np.zeros(12)
    last_i, last_j, last_k = np.inf, np.inf, -1
    for v in range(len(x)):
        a, b, c = x[v], y[v], z[v]
        at_i, at_j = ix * a + iy * b + iz * c + i0, jx * a + jy * b + jz * c + j0
        k, (w0, w1, w2, w3) = _spline(kx * a + ky * b + kz * c + k0, nk)
        # Along a row that follows the grid's last axis, the sum over the other two holds for a whole cell.
        if k != last_k or not abs(at_i - last_i) + abs(at_j - last_j) < 1e-9:
            last_i, last_j, last_k = at_i, at_j, k
            i, along_i = _spline(at_i, ni)
            j, (u0, u1, u2, u3) = _spline(at_j, nj)
            line[:] = 0
            for di in range(4):
                first, step = np.uint64((((i + di) * nj + j) * nk + k) * 3), np.uint64(nk * 3)
                for n in range(12):
                    at = first + np.uint64(n)
                    line[n] += along_i[di] * (
                        u0 * flat[at]
                        + u1 * flat[at + step]
                        + u2 * flat[at + step + step]
                        + u3 * flat[at + step + step + step]
                    )
        x[v] = a + (w0 * line[0] + w1 * line[3]) + (w2 * line[6] + w3 * line[9])
        y[v] = b + (w0 * line[1] + w1 * line[4]) + (w2 * line[7] + w3 * line[10])
        z[v] = c + (w0 * line[2] + w1 * line[5]) + (w2 * line[8] + w3 * line[11])


@helper
def _corner(position: float, length: int) -> tuple[float, float, bool]:
    """Return the lower of two neighbours, the fraction toward the other, and whether ITK counts it as inside."""
    within = _clamped(position, 0.0, length - 1.0)
    lower = _clamped(np.floor(within), 0.0, max(length - 2.0, 0.0))
    return lower, within - lower, (position >= -0.5) & (position < length - 0.5)


@compiled
def resolve(
    x: Array, y: Array, z: Array, shape: Triple, strides: Array, corners: Array, ways: Array, inside: Array
) -> None:
    """Find the addresses of each point's lowest and nearest neighbours. They are in the array even for a NaN.

    `strides` holds each axis's step, which is negative if the axis is flipped, and then the first voxel's address.
    """
    width, height, depth = shape
    di, dj, dk, first = strides[0], strides[1], strides[2], strides[3] + _WHOLE
    lowest, closest, way_x, way_y, way_z = corners[0], corners[1], ways[0], ways[1], ways[2]
    for v in range(len(x)):
        i, a, in_x = _corner(x[v], width)
        j, b, in_y = _corner(y[v], height)
        k, c, in_z = _corner(z[v], depth)
        way_x[v], way_y[v], way_z[v] = a, b, c
        at = i * di + j * dj + k * dk + first
        lowest[v], closest[v] = at, at + np.floor(a + 0.5) * di + np.floor(b + 0.5) * dj + np.floor(c + 0.5) * dk
        inside[v] = in_x & in_y & in_z


@helper
def _between(source: Array, at: Any, step: Any, way: float) -> Any:
    low = np.float32(source[at])
    return low + way * (np.float32(source[at + step]) - low)


@compiled
def linear(source: Array, steps: Array, corners: Array, ways: Array, out: Array) -> None:
    di, dj, dk = steps[0], steps[1], steps[2]
    lowest, way_x, way_y, way_z = corners[0], ways[0], ways[1], ways[2]
    for v in range(len(out)):
        at = lowest[v] - _WHOLE_BITS
        if at >= _WHOLE_BITS:
            break  # This never happens. It keeps the compiler from using slow gather instructions.
        ahead = lowest[np.uint64(min(v + _AHEAD, len(out) - 1))] - _WHOLE_BITS
        prefetch(source, ahead + dj)
        prefetch(source, ahead + di + dj)
        a, b = _between(source, at, dk, way_z[v]), _between(source, at + dj, dk, way_z[v])
        c, d = _between(source, at + di, dk, way_z[v]), _between(source, at + di + dj, dk, way_z[v])
        near, far = a + way_y[v] * (b - a), c + way_y[v] * (d - c)
        out[v] = near + way_x[v] * (far - near)


@helper
def _mirrored(first: int, length: int, step: int) -> tuple[Any, Any, Any, Any]:
    """Return the addresses of four neighbours along an axis that is mirrored at its ends."""
    a, b, c, d, last = first, first + 1, first + 2, first + 3, length - 1
    if a < 0 or d > last:
        period = max(1, 2 * last)
        a, b = last - abs(last - a % period), last - abs(last - b % period)
        c, d = last - abs(last - c % period), last - abs(last - d % period)
    return np.uint64(a * step), np.uint64(b * step), np.uint64(c * step), np.uint64(d * step)


@compiled
def cubic(coefficients: Array, shape: Triple, x: Array, y: Array, z: Array, out: Array) -> None:
    """Evaluate a cubic B-spline. Its grid is taken to have two more points at each end, which `_mirrored` finds."""
    width, height, depth = shape
    for v in range(len(out)):
        i, along_i = _spline(x[v] + 2, width + 4)
        j, along_j = _spline(y[v] + 2, height + 4)
        k, (w0, w1, w2, w3) = _spline(z[v] + 2, depth + 4)
        planes, rows = _mirrored(i - 2, width, height * depth), _mirrored(j - 2, height, depth)
        k0, k1, k2, k3 = _mirrored(k - 2, depth, 1)
        s0 = s1 = s2 = s3 = 0.0
        for di in range(4):
            for dj in range(4):
                at, weight = planes[di] + rows[dj], along_i[di] * along_j[dj]
                s0, s1 = s0 + weight * coefficients[at + k0], s1 + weight * coefficients[at + k1]
                s2, s3 = s2 + weight * coefficients[at + k2], s3 + weight * coefficients[at + k3]
        out[v] = (w0 * s0 + w1 * s1) + (w2 * s2 + w3 * s3)


@compiled
def nearest(source: Array, steps: Array, corners: Array, ways: Array, out: Array) -> None:
    closest = corners[1]
    for v in range(len(out)):
        out[v] = source[closest[v] - _WHOLE_BITS]
