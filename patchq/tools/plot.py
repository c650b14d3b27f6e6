"""A picture of what the network is fed."""

from __future__ import annotations

import bisect
import itertools
from typing import TYPE_CHECKING, Any

import numpy as np
import torchio as tio

from patchq.adapter.subjects import images_of, voxels
from patchq.errors import ArgumentError, PatchqError, error_like
from patchq.pipeline.setup import Setup
from patchq.plan.schedule import Schedule
from patchq.sampling.centres import Array, as_array
from patchq.stats import Metrics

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
    cutter, metrics = None, Metrics()
    for place, turn in sorted(zip(places, itertools.count())):  # So that each volume is opened once.
        visit = visits[which := bisect.bisect_right(ends, place)]
        if cutter is None or cutter.visit is not visit:
            cutter = setup.maker.open(visit, metrics)
        (patch,) = cutter.patches([visit.numbers[place - ends[which]]], metrics, lasting=False)
        row, column = divmod(turn, columns)
        _draw(grid[2 * row, column], grid[2 * row + 1, column], patch, cutter.subject, visit.subject)
    return figure


def _draw(above: Any, below: Any, patch: tio.Subject, volume: tio.Subject, index: int) -> None:
    image = patch.get_first_image()
    # Look along the last axis, or along the one that a 2D patch lacks.
    axis = 2 - int(np.argmax(np.array(image.spatial_shape[::-1]) == 1))
    _show(above, patch, axis, image.spatial_shape[axis] // 2)
    stem = image["stem"][0] if isinstance(image["stem"], list) else image["stem"]
    above.set_title(f"{index}: {stem}" if stem else f"subject {index}", fontsize=9, parse_math=False)
    if tio.LOCATION in patch:
        start, stop = np.reshape(patch[tio.LOCATION].tolist(), (2, 3))
        _show(below, volume, axis, (start[axis] + stop[axis]) // 2)
        corner, size = np.delete(start, axis) - 0.5, np.delete(stop - start, axis)
        below.add_patch(Rectangle(tuple(corner), size[0], size[1], fill=False, color="gold", linewidth=1.5))
        below.set_title(f"at {tuple(start.tolist())}", fontsize=8)


def _show(axes: Any, subject: tio.Subject, axis: int, position: int) -> None:
    def plane(image: tio.Image) -> Array:
        data = as_array(voxels(image))
        return np.asarray(np.take(data, position, axis=1 + axis, mode="clip"), float).swapaxes(1, 2)

    images = images_of(subject).values()
    across, up = np.delete(subject.get_first_image().spacing, axis)
    style = {"origin": "lower", "aspect": up / across, "interpolation": "nearest"}
    for image in [image for image in images if image["type"] != tio.LABEL][:1]:
        low, high = np.percentile(values := np.nan_to_num(plane(image)[0]), (0.5, 99.5))
        axes.imshow(values, cmap="gray", vmin=low, vmax=high, **style)
    for image in [image for image in images if image["type"] == tio.LABEL][:1]:
        values = np.nan_to_num(plane(image))
        classes = np.rint(values[0]).astype(int) if len(values) == 1 else values.argmax(axis=0)
        colours = colormaps["tab10"]((classes - 1) % 10)
        colours[..., 3] = 0.35 * (classes > 0)
        axes.imshow(colours, **style)
