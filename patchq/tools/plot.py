"""Plot the patches that the network receives."""

from __future__ import annotations

import bisect
import itertools
from typing import TYPE_CHECKING, Any

import numpy as np

from patchq.core.errors import ArgumentError, PatchqError, error_like
from patchq.core.records import Patch, Volume
from patchq.core.visit_log import VisitLog
from patchq.core.voxels import Array, values_in
from patchq.data.subjects.convert import location_of, stem_of
from patchq.patches.modes import open_visit
from patchq.patches.sampling.placing import followed_by
from patchq.plan.schedule import Schedule
from patchq.serving.setup import Setup

try:
    from matplotlib import colormaps, pyplot
    from matplotlib.patches import Patch as Swatch
    from matplotlib.patches import Rectangle
except ImportError as error:
    raise error_like(PatchqError, ImportError, "queue.plot() needs matplotlib. Install patchq's plot extra.") from error

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLUMNS = 6
_OPACITY = 0.35
_BOX = "gold"
_WIDEST = 1024  # Voxels.


def plot(setup: Setup, schedule: Schedule, count: int) -> Figure:
    """Draw the epoch's first patches, each above its place in its volume. They are made apart from the stream."""
    departures = schedule.after(0).departures
    if not (places := list(itertools.islice(departures, count))):
        raise ArgumentError("This rank has no patches to plot in this epoch.")
    visits = list(schedule.visits.cut(0, max(places) + 1))
    ends = list(itertools.accumulate(len(visit.numbers) for visit in visits))
    columns = min(len(places), _COLUMNS)
    rows = 2 * -(-len(places) // columns)
    figure, grid = pyplot.subplots(
        rows, columns, figsize=(2.1 * columns, 2.25 * rows), squeeze=False, layout="constrained"
    )
    for axes in grid.flat:
        axes.set_axis_off()
    setup.begin()
    opened, log, overlay = None, VisitLog(), _Overlay(followed_by(setup.maker.sampler))
    for place, turn in sorted(zip(places, itertools.count())):  # So that each volume is opened once.
        visit = visits[which := bisect.bisect_right(ends, place)]
        if opened is None or opened.visit is not visit:
            opened = open_visit(setup.maker, visit, log)
        (patch,) = opened.patches([visit.numbers[place - ends[which]]], log)
        row, column = divmod(turn, columns)
        _draw(grid[2 * row, column], grid[2 * row + 1, column], patch, opened.volume, overlay)
    overlay.add_legend(figure)
    return figure


class _Overlay:
    """Colours the sampler's label map, or else the first one, and remembers the classes for the legend."""

    def __init__(self, followed: str | None) -> None:
        self.followed = followed
        self._shown: set[tuple[str, int]] = set()

    def colours(self, name: str, plane: Array) -> Array:
        """Return RGBA colours for a (C, H, W) plane of a label. Where channels overlap, the last one is shown."""
        if len(plane) == 1:
            classes = np.rint(plane[0]).astype(int)
            is_class = classes > 0
        else:
            classes = len(plane) - 1 - plane[::-1].argmax(axis=0)
            is_one_hot = np.allclose(plane.sum(axis=0), 1) and plane[0].any()
            is_class = classes > 0 if is_one_hot else plane.max(axis=0) >= 0.5
        self._shown.update((name, value) for value in np.unique(classes[is_class]).tolist())
        colours = _colour(classes)
        colours[..., 3] = _OPACITY * is_class
        return colours

    def add_legend(self, figure: Figure) -> None:
        swatches = [Swatch(color=_colour(np.array(value)).tolist(), alpha=0.7) for _, value in sorted(self._shown)]
        names = [f"{name} {value}" for name, value in sorted(self._shown)]
        handles = [*swatches, Swatch(fill=False, color=_BOX)]
        legend = figure.legend(handles, [*names, "patch"], loc="outside lower center", ncols=_COLUMNS, frameon=False)
        for text in legend.get_texts():
            text.set(parse_math=False, fontsize=9)


def _colour(classes: Array) -> Array:
    return np.array(colormaps["tab10"]((classes - 1) % 10))


def _draw(above: Any, below: Any, patch: Patch, volume: Volume, overlay: _Overlay) -> None:
    shape = next(iter(patch.metadata.images.values())).shape[1:]
    # Look along the last axis, or along the one that a 2D patch lacks.
    axis = next((axis for axis in (2, 1, 0) if shape[axis] == 1), 2)
    own = Volume(patch.metadata, patch.copy().voxels)
    _show(above, own, axis, np.floor_divide(shape, 2), overlay)
    stem = stem_of(patch.metadata)
    above.set_title(f"{patch.subject}: {stem}" if stem else f"subject {patch.subject}", fontsize=9, parse_math=False)
    if (location := location_of(patch)) is not None:
        start, stop = np.reshape(location, (2, 3))
        _show(below, volume, axis, (start + stop) // 2, overlay)
        corner, size = np.delete(start, axis) - 0.5, np.delete(stop - start, axis)
        below.add_patch(Rectangle(tuple(corner), size[0], size[1], fill=False, color=_BOX, linewidth=1.5))
        below.set_title(f"at {tuple(start.tolist())}", fontsize=8)


def _show(axes: Any, volume: Volume, axis: int, centre: Array, overlay: _Overlay) -> None:
    """Draw the plane through `centre`. Of a very large plane, only the part around it is read."""
    metadata = volume.metadata

    def plane(name: str) -> tuple[Array, tuple[float, ...]]:
        shape = np.array((voxels := volume.voxels[name]).shape[1:])
        size = np.where(np.arange(3) == axis, 1, np.minimum(shape, _WIDEST))
        start = np.clip(centre - size // 2, 0, shape - size)
        values = values_in(voxels, tuple(start.tolist()), tuple(size.tolist())).squeeze(1 + axis)
        extent = np.delete([start - 0.5, start + size - 0.5], axis, axis=1).T.ravel()
        return np.nan_to_num(values.astype(float).swapaxes(1, 2)), tuple(extent)

    spacing = np.linalg.norm(next(iter(metadata.images.values())).affine[:3, :3], axis=0)
    across, up = np.delete(spacing, axis)
    style = {"origin": "lower", "aspect": up / across, "interpolation": "nearest"}
    for name in [name for name, image in metadata.images.items() if not image.is_label][:1]:
        (values, *_), extent = plane(name)
        low, high = np.percentile(values, (0.5, 99.5))
        axes.imshow(values, cmap="gray", vmin=low, vmax=high, extent=extent, **style)
    if (label := metadata.label_among(overlay.followed)) is not None:
        values, extent = plane(label)
        axes.imshow(overlay.colours(label, values), extent=extent, **style)
