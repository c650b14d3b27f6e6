"""A picture of what the network is fed."""

from __future__ import annotations

import bisect
import itertools
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from patchq.adapter.convert import location_of, stem_of
from patchq.errors import ArgumentError, PatchqError, error_like
from patchq.pipeline.setup import Setup
from patchq.plan.schedule import Schedule
from patchq.records import Metadata, Patch, Volume
from patchq.stats import Metrics
from patchq.voxels import Array, tensor_of, values_of

try:
    from matplotlib import colormaps, pyplot
    from matplotlib.patches import Rectangle
except ImportError as error:
    raise error_like(PatchqError, ImportError, "queue.plot() needs matplotlib. Install patchq's plot extra.") from error

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLUMNS = 6


def plot(setup: Setup, schedule: Schedule, count: int) -> Figure:
    """Each patch above its place in its volume. They are the epoch's first, made again apart from the stream."""
    visits, _, departures = schedule.after(0)
    if not (places := list(itertools.islice(departures, count))):
        raise ArgumentError("This rank has no patches to plot in this epoch.")
    ends = list(itertools.accumulate(len(visit.numbers) for visit in visits))
    columns = min(len(places), _COLUMNS)
    rows = 2 * -(-len(places) // columns)
    figure, grid = pyplot.subplots(
        rows, columns, figsize=(2.1 * columns, 2.25 * rows), squeeze=False, layout="constrained"
    )
    for axes in grid.flat:
        axes.set_axis_off()
    opened, metrics = None, Metrics()
    for place, turn in sorted(zip(places, itertools.count())):  # So that each volume is opened once.
        visit = visits[which := bisect.bisect_right(ends, place)]
        if opened is None or opened.visit is not visit:
            opened = setup.maker.open(visit, metrics)
        (patch,) = opened.patches([visit.numbers[place - ends[which]]], metrics)
        row, column = divmod(turn, columns)
        _draw(grid[2 * row, column], grid[2 * row + 1, column], patch, opened.volume)
    return figure


def _draw(above: Any, below: Any, patch: Patch, volume: Volume) -> None:
    shape = next(iter(patch.metadata.images.values())).shape[1:]
    # Look along the last axis, or along the one that a 2D patch lacks.
    axis = next((axis for axis in (2, 1, 0) if shape[axis] == 1), 2)
    _show(above, patch.metadata, patch.tensors(), axis, shape[axis] // 2)
    stem = stem_of(patch.metadata)
    above.set_title(f"{patch.subject}: {stem}" if stem else f"subject {patch.subject}", fontsize=9, parse_math=False)
    if (location := location_of(patch)) is not None:
        start, stop = np.reshape(location, (2, 3))
        whole = {name: tensor_of(voxels) for name, voxels in volume.voxels.items()}
        _show(below, volume.metadata, whole, axis, (start[axis] + stop[axis]) // 2)
        corner, size = np.delete(start, axis) - 0.5, np.delete(stop - start, axis)
        below.add_patch(Rectangle(tuple(corner), size[0], size[1], fill=False, color="gold", linewidth=1.5))
        below.set_title(f"at {tuple(start.tolist())}", fontsize=8)


def _show(axes: Any, metadata: Metadata, data: dict[str, torch.Tensor], axis: int, position: int) -> None:
    def plane(name: str) -> Array:
        return np.asarray(np.take(values_of(data[name]), position, axis=1 + axis, mode="clip"), float).swapaxes(1, 2)

    spacing = np.linalg.norm(next(iter(metadata.images.values())).affine[:3, :3], axis=0)
    across, up = np.delete(spacing, axis)
    style = {"origin": "lower", "aspect": up / across, "interpolation": "nearest"}
    for name in [name for name, image in metadata.images.items() if not image.is_label][:1]:
        low, high = np.percentile(values := np.nan_to_num(plane(name)[0]), (0.5, 99.5))
        axes.imshow(values, cmap="gray", vmin=low, vmax=high, **style)
    for name in [name for name, image in metadata.images.items() if image.is_label][:1]:
        values = np.nan_to_num(plane(name))
        classes = np.rint(values[0]).astype(int) if len(values) == 1 else values.argmax(axis=0)
        colours = colormaps["tab10"]((classes - 1) % 10)
        colours[..., 3] = 0.35 * (classes > 0)
        axes.imshow(colours, **style)
