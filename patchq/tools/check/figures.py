"""The figures that describe a dataset: its grids, its foreground's intensities and its classes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from patchq.core.pickles import held_in_pickles
from patchq.core.stats import text_table

_CLASSES_SHOWN = 20


@held_in_pickles
@dataclass(frozen=True)
class Spread:
    """The minimum, median and maximum over the subjects, for each spatial axis."""

    min: list[float]
    median: list[float]
    max: list[float]


@held_in_pickles
@dataclass(frozen=True)
class ChannelFigures:
    """The intensities of one channel, over the foreground voxels of all subjects together."""

    voxels: int
    mean: float
    std: float
    percentile_0_5: float
    percentile_99_5: float


@held_in_pickles
@dataclass(frozen=True)
class ClassFigures:
    """The voxels and the subjects that have one label value, or one channel of a label with several channels."""

    value: int
    voxels: int
    subjects: int


@held_in_pickles
@dataclass(frozen=True)
class ImageFigures:
    """The statistics of one image or label map, over all subjects."""

    spacing: Spread
    shape: Spread
    orientations: dict[str, int]
    channels: list[ChannelFigures | None]
    """The statistics of each intensity channel, or None for one with no foreground. A label map has none."""
    classes: list[ClassFigures]


def figures_tables(figures: Mapping[str, ImageFigures]) -> Iterator[str]:
    grids = [
        [name, _shown(one.spacing), _shown(one.shape), ", ".join(f"{code} {n}" for code, n in one.orientations.items())]
        for name, one in figures.items()
    ]
    channels = [
        [name, str(number), *(f"{x:.5g}" for x in (one.mean, one.std, one.percentile_0_5, one.percentile_99_5))]
        for name, image in figures.items()
        for number, one in enumerate(image.channels)
        if one is not None
    ]
    classes = []
    for name, image in figures.items():
        classes += [[name, str(c.value), f"{c.voxels:,}", str(c.subjects)] for c in image.classes[:_CLASSES_SHOWN]]
        if (more := len(image.classes) - _CLASSES_SHOWN) > 0:
            classes.append([name, f"and {more} more", "", ""])
    yield text_table(["image", "spacing: median (range)", "shape: median (range)", "orientations"], grids)
    yield text_table(["foreground of", "channel", "mean", "deviation", "0.5%", "99.5%"], channels)
    yield text_table(["label", "class", "voxels", "subjects"], classes)


def _shown(spread: Spread) -> str:
    low, median, high = ("×".join(f"{n:.4g}" for n in sizes) for sizes in (spread.min, spread.median, spread.max))
    return median if low == high else f"{median} ({low} to {high})"
