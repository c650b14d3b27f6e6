"""Bring finished planes of logits back to the scan's own grid. They are interpolated before a label is chosen."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from patchq.core.errors import SubjectError
from patchq.core.voxels import Array, empty
from patchq.prediction.grids.way_back import ROUNDING, WayBack
from patchq.prediction.outputs import Labels, OutputKind
from patchq.prediction.slab import Planes

_AT_ONCE = 1 << 20  # Logits, which then stay in the processor's cache. An accelerator takes `_AT_ONCE << 5`.
_HUGE = 1e30  # This stands for infinity, which would interpolate to NaN.

Choice = Callable[[torch.Tensor], torch.Tensor]
"""A function that returns the result's channels from (classes, ...) logits."""


class Regridder:
    """Makes the result on the scan's grid, from the planes of the transformed volume as they are finished."""

    def __init__(self, way: WayBack, output: OutputKind, is_compiled: bool) -> None:
        result = output.background.view(-1, 1, 1, 1).expand(-1, *way.scan.shape)
        self._result = empty(result.shape, result.dtype).copy_(result)
        self._grid_map, self._output, self._written = None if way.changes_nothing else _GridMap(way), output, 0
        # Where nothing is interpolated, torch is as fast as memory allows.
        is_stretched = self._grid_map is not None and self._grid_map.interpolates and bool(self._grid_map.scan_axes)
        self._has_kernel = is_compiled and is_stretched and type(output) is Labels

    def add(self, planes: Planes) -> None:
        if self._grid_map is None:
            self._written += _carry_in_place(planes, self._output.of, self._result)
            return
        if self._has_kernel and (written := _carry_labels(planes, self._grid_map, self._result)) is not None:
            self._written += written
            return
        choose: Choice = self._output.of
        if self._grid_map.interpolates and not planes.logits.sum().isfinite():
            planes = planes._replace(logits=planes.logits.clamp(-_HUGE, _HUGE))
            choose = functools.partial(_with_infinities, self._output)
        carry = _carry_oblique if self._grid_map.scan_axes is None else _carry_aligned
        self._written += carry(planes, self._grid_map, choose, self._result)

    def result(self) -> torch.Tensor:
        if not self._written:
            raise SubjectError(
                "By their affines, the transformed image and the scan have no voxel in common. "
                "Make each step that moves the image set its affine to match."
            )
        return self._output.finished(self._result)


def _with_infinities(output: OutputKind, logits: torch.Tensor) -> torch.Tensor:
    """Choose from logits that hold `_HUGE` for infinity. Where each class is ruled out nearby, the nearest one wins."""
    chosen = output.of(logits)
    return chosen.where(chosen.abs() < _HUGE * 1e-10, chosen * math.inf) if chosen.is_floating_point() else chosen


class _GridMap:
    """The position of each voxel of the scan in the volume that the network saw."""

    def __init__(self, way: WayBack) -> None:
        self.steps, self.origin = way.matrix[:3, :3], way.matrix[:3, 3]
        self.scan_shape, self.cuts, self.limits = way.scan.shape, way.cuts, way.limits
        rows = np.abs(np.vstack([self.steps, self.cuts[:, :3]]))
        along, drift = rows.argmax(axis=1), rows * np.subtract(self.scan_shape, 1)
        drift[range(len(rows)), along] = 0
        is_aligned = len(set(along[:3])) == 3 and drift.max() < ROUNDING
        self.scan_axes: list[int] | None = along[:3].tolist() if is_aligned else None
        """For each axis of the volume, the scan's axis that is parallel to it. None if the grids are oblique."""
        self._cut_axes, self._slices = along[3:], way.slices
        off_voxels = np.abs(way.matrix - way.matrix.round()) @ [*self.scan_shape, 1]
        self.interpolates = not is_aligned or off_voxels.max() >= ROUNDING

    @functools.cached_property
    def samples(self) -> list[_AxisSamples]:
        """The scan's voxels along each axis of the volume. The grids must not be oblique."""
        samples = []
        for axis, scan_axis in enumerate(self.scan_axes or ()):
            step = self.steps[axis, scan_axis]
            indices = self._kept_along(scan_axis)[:: 1 if step > 0 else -1]
            samples.append(_AxisSamples(indices, self.clamped(axis, self.origin[axis] + step * indices)))
        if self._slices is not None:
            axis, planes = self._slices
            samples[axis] = samples[axis]._replace(places=planes.astype(float))
        return samples

    def _kept_along(self, scan_axis: int) -> Array:
        """Return the indices along one axis of the scan that were not cropped."""
        indices, cuts = np.arange(self.scan_shape[scan_axis]), self.cuts[self._cut_axes == scan_axis]
        return np.asarray(indices[(cuts[:, [scan_axis]] * indices + cuts[:, 3:] > -ROUNDING).all(axis=0)])

    def clamped(self, axis: int, places: Array) -> Array:
        """Limit positions to the part of the volume that holds the scan, so that a lost rim is filled from the edge.

        A position within rounding of a voxel is put on it, so that a crop changes no value.
        """
        nearest = places.round()
        return np.asarray(np.where(abs(places - nearest) < ROUNDING, nearest, places).clip(*self.limits[:, axis]))


class _AxisSamples(NamedTuple):
    """Neighbouring voxels of the scan along one axis, and their positions in the volume, in rising order."""

    indices: Array
    places: Array

    def part(self, which: slice | Array) -> _AxisSamples:
        return _AxisSamples(self.indices[which], self.places[which])

    @property
    def in_scan(self) -> slice:
        return slice(int(self.indices.min()), int(self.indices.max()) + 1)

    @property
    def neighbours(self) -> tuple[Array, Array]:
        return np.floor(self.places).astype(np.int64), np.ceil(self.places).astype(np.int64)

    def read(self, logits: torch.Tensor, dim: int) -> torch.Tensor:
        below, above = self.neighbours
        if np.array_equal(self.places, below[0] + np.arange(len(below))):
            return logits.narrow(dim, int(below[0]), len(below))
        logits = logits.narrow(dim, int(below[0]), int(above[-1] - below[0]) + 1)
        low, high = (_select(logits, dim, torch.from_numpy(at - below[0]).to(logits.device)) for at in (below, above))
        shares = torch.from_numpy(self.places - below).to(logits.dtype).to(logits.device)
        return low.lerp_(high, shares.view(-1, *[1] * (3 - dim)))


def _select(logits: torch.Tensor, dim: int, indices: torch.Tensor) -> torch.Tensor:
    """Return `logits.index_select(dim, indices)`, avoiding its slow CPU path along the last axis."""
    if dim < logits.ndim - 1:
        return logits.index_select(dim, indices)
    return logits.gather(dim, indices.expand(*logits.shape[:-1], -1))


def _due(
    planes: Planes, grid_map: _GridMap, result: torch.Tensor
) -> tuple[list[_AxisSamples], torch.Tensor, list[int]]:
    """Return the samples that these planes complete, the result with the volume's axes, and its axes that run back."""
    assert grid_map.scan_axes is not None
    taps = list(grid_map.samples)
    ready = taps[planes.axis].part(_is_ready(taps[planes.axis].places, planes))
    taps[planes.axis] = ready._replace(places=ready.places - planes.first)
    backwards = [1 + axis for axis, scan_axis in enumerate(grid_map.scan_axes) if grid_map.steps[axis, scan_axis] < 0]
    return taps, result.permute(0, *(1 + axis for axis in grid_map.scan_axes)), backwards


def _carry_labels(planes: Planes, grid_map: _GridMap, result: torch.Tensor) -> int | None:
    """Do what `_carry_aligned` does for labels, in a compiled loop. Return None if a logit is not finite."""
    from patchq.prediction.kernels import choose_labels  # Numba takes a second to import.

    taps, turned, backwards = _due(planes, grid_map, result)
    if not all(len(one.places) for one in taps):
        return 0
    out = np.flip(turned[(slice(None), *(one.in_scan for one in taps))].numpy(), tuple(backwards))[0]
    neighbours = [(*one.neighbours, (one.places % 1).astype(np.float32)) for one in taps]
    return out.size if choose_labels(planes.logits, neighbours, out) else None


def _carry_in_place(planes: Planes, choose: Choice, result: torch.Tensor) -> int:
    """Do what `_carry_aligned` does, for a volume that is on the scan's own grid."""
    logits = planes.logits.narrow(1 + planes.axis, planes.new.start - planes.first, len(planes.new))
    out = result.narrow(1 + planes.axis, planes.new.start, len(planes.new))
    rows = max(1, _at_once(planes) // math.prod(out.shape[2:]))
    for row in range(0, out.shape[1], rows):
        out[:, row : row + rows] = choose(logits[:, row : row + rows]).cpu()
    return out.numel()


def _carry_aligned(planes: Planes, grid_map: _GridMap, choose: Choice, result: torch.Tensor) -> int:
    """Interpolate along one axis after another. Return the number of voxels written."""
    taps, turned, backwards = _due(planes, grid_map, result)
    if not (voxels := math.prod(len(one.places) for one in taps)):
        return 0
    rows = max(1, _at_once(planes) * len(taps[0].places) // voxels)
    for row in range(0, len(taps[0].places), rows):
        parts, logits = [taps[0].part(slice(row, row + rows)), *taps[1:]], planes.logits
        for axis in (0, 2, 1):  # The last axis is the slowest to read along, so it comes before the voxels multiply.
            logits = parts[axis].read(logits, 1 + axis)
        chosen = choose(logits).flip(backwards) if backwards else choose(logits)
        turned[(slice(None), *(part.in_scan for part in parts))] = chosen.cpu()
    return voxels


def _carry_oblique(planes: Planes, grid_map: _GridMap, choose: Choice, result: torch.Tensor) -> int:
    """Interpolate each voxel of the scan that lies between these planes. Return the number of voxels written."""
    written, logits = 0, planes.logits[None]
    last = np.maximum(np.subtract(logits.shape[2:], 1), 1)
    for indices in _near(planes, grid_map):
        places = [sum(map(np.multiply, grid_map.steps[axis], indices), grid_map.origin[axis]) for axis in range(3)]
        is_due = (grid_map.cuts[:, :3] @ indices + grid_map.cuts[:, 3:] > -ROUNDING).all(axis=0)
        places = [grid_map.clamped(axis, places[axis]) for axis in range(3)]
        if not (is_due := is_due & _is_ready(places[planes.axis], planes)).any():
            continue
        places[planes.axis] = places[planes.axis] - planes.first
        grid = torch.from_numpy(np.stack([2 * places[a][is_due] / last[a] - 1 for a in (2, 1, 0)], axis=-1)).float()
        read = torch.nn.functional.grid_sample(
            logits, grid.to(logits.device)[None, None, None], padding_mode="border", align_corners=True
        )
        result[(slice(None), *torch.from_numpy(indices[:, is_due]))] = choose(read[0, :, 0, 0]).cpu()
        written += len(grid)
    return written


def _near(planes: Planes, grid_map: _GridMap) -> Iterator[Array]:
    """Yield the (3, n) indices of the scan's voxels in a band around these planes, a few columns at a time."""
    steps = grid_map.steps[planes.axis]
    across = int(np.abs(steps).argmax())
    others = [axis for axis in range(3) if axis != across]
    columns = np.indices([grid_map.scan_shape[axis] for axis in others]).reshape(2, -1)
    # Every voxel beyond a limit is read from the plane at that limit.
    is_at_limit = _is_ready(grid_map.limits[:, planes.axis], planes)
    band = np.where(is_at_limit, [-np.inf, np.inf], [planes.first - ROUNDING, planes.new.stop - 1 + ROUNDING])
    ends = (band[:, None] - grid_map.origin[planes.axis] - steps[others] @ columns) / steps[across]
    firsts = np.floor(ends.min(axis=0)).clip(0, grid_map.scan_shape[across]).astype(np.int64)
    counts = (np.ceil(ends.max(axis=0)) + 1).clip(0, grid_map.scan_shape[across]).astype(np.int64) - firsts
    at_once = max(1, _at_once(planes) // max(1, int(counts.max())))
    for start in range(0, len(counts), at_once):
        own = counts[start : start + at_once]
        column = start + np.repeat(np.arange(len(own)), own)
        depth = firsts[column] + np.arange(len(column)) - np.repeat(np.cumsum(own) - own, own)
        yield np.insert(columns[:, column], across, depth, axis=0)


def _is_ready(places: Array, planes: Planes) -> Array:
    """Tell, for each position, whether the later of its two neighbouring planes is one of the new planes."""
    return np.asarray((places > planes.new.start - 1) & (places <= planes.new.stop - 1))


def _at_once(planes: Planes) -> int:
    """Return the number of voxels to interpolate at a time."""
    return (_AT_ONCE if planes.logits.is_cpu else _AT_ONCE << 5) // max(4, len(planes.logits))
