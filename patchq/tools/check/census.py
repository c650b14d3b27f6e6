"""Compute a dataset's statistics. Each subject gives samples, which are added up in a bounded amount of memory."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import nibabel
import numpy as np

from patchq.core.records import ImageMetadata, Volume
from patchq.core.voxels import Array, values_in
from patchq.data.datasets.catalogue import ignored_in
from patchq.data.files.stores.array_reader import boxes_of, pieces_of
from patchq.tools.check.figures import ChannelFigures, ClassFigures, ImageFigures, Spread
from patchq.volumes.classes import classes_in, classes_of

_DROPPED_BITS = 8
"""The low bits of a float32 that a histogram bin drops. 16-bit integers stay exact, and others within 1 in 65,000."""
_OCTAVE = 1 << (23 - _DROPPED_BITS)
_CHUNK = 1 << 20
_FIXED_WEIGHT = 1 << 36


class _Intensities(NamedTuple):
    """The moments of one subject's foreground in one channel."""

    voxels: int
    mean: float
    squares: float
    """The sum of the squared differences from the mean."""


class _Histogram(NamedTuple):
    """The bins of a histogram that are not empty, in order, and their counts."""

    bins: Array
    counts: Array


class _Geometry(NamedTuple):
    """The spacing, shape and orientation of one image."""

    spacing: list[float]
    shape: list[int]
    orientation: str

    @property
    def finest_spacing(self) -> float | None:
        """The least spacing of the axes that have several voxels."""
        return min((one for one, size in zip(self.spacing, self.shape, strict=True) if size > 1), default=None)


class Sample(NamedTuple):
    """The statistics of one image of one subject."""

    grid: _Geometry
    channels: dict[int, tuple[_Intensities, _Histogram]]
    classes: dict[int, int]
    width: int
    """The number of intensity channels in the image."""

    def with_fixed_weight(self) -> Sample:
        """Return a sample that counts as much as any other such sample, however large its foreground is."""
        channels = {}
        for number, ((voxels, mean, squares), (bins, counts)) in self.channels.items():
            scaled = np.rint(counts * (_FIXED_WEIGHT / voxels)).astype(np.int64)
            total = int(scaled.sum())
            channels[number] = _Intensities(total, mean, squares * total / voxels), _Histogram(bins, scaled)
        return self._replace(channels=channels)


def samples_of(volume: Volume, followed: str | None, zeros: Mapping[str, Sequence[bool]]) -> dict[str, Sample]:
    """Return each image's sample. The foreground is that of the label `followed`, or every voxel if that is None.

    `zeros` marks the channels that stand for missing files, which are left out.
    """
    images = volume.metadata.images
    real = {
        name: [number for number in range(image.shape[0]) if not _is_marked(zeros.get(name, ()), number, image)]
        for name, image in images.items()
    }
    samples = {}
    for name, image in images.items():
        if real[name] and image.is_label:
            samples[name] = Sample(_grid(image), {}, classes_in(volume.voxels[name]), 0)
        elif real[name]:
            fits = not image.dtype.is_complex and (followed is None or images[followed].shape[1:] == image.shape[1:])
            channels = _channels_of(volume, name, real[name], followed) if fits else {}
            samples[name] = Sample(_grid(image), channels, {}, image.shape[0])
    return samples


def _channels_of(
    volume: Volume, name: str, numbers: list[int], followed: str | None
) -> dict[int, tuple[_Intensities, _Histogram]]:
    image, label = volume.voxels[name], volume.voxels[followed or name]
    ignored = None if followed is None else ignored_in(volume.metadata, followed)
    is_one_hot = followed is not None and label.shape[0] > 1 and all((p > 0).any(0).all() for p in pieces_of(label))
    found: dict[int, tuple[_Intensities, _Histogram]] = {}
    for box in max(boxes_of(image), boxes_of(label), key=len):
        mask = _foreground(values_in(label, *box), ignored, is_one_hot) if followed is not None else None
        if mask is not None and not mask.any():
            continue
        data = values_in(image, *box)
        for number in numbers:
            if one := _intensities(data[number], mask):
                found[number] = _both(found[number], one) if number in found else one
    return found


def _both(*parts: tuple[_Intensities, _Histogram]) -> tuple[_Intensities, _Histogram]:
    moments, histograms = zip(*parts, strict=True)
    every, counts = map(np.concatenate, zip(*histograms, strict=True))
    bins, which = np.unique(every, return_inverse=True)
    return _joined(moments), _Histogram(bins, np.bincount(which, counts).astype(np.int64))


class Census:
    """Adds up samples. The result does not depend on their order."""

    def __init__(self) -> None:
        self._images: dict[str, _ImageCensus] = defaultdict(_ImageCensus)

    def add(self, samples: Mapping[str, Sample]) -> None:
        for name, sample in samples.items():
            self._images[name].add(sample)

    def figures(self) -> dict[str, ImageFigures]:
        return {name: self._images[name].figures() for name in sorted(self._images)}


class _ImageCensus:
    """Adds up the samples of the images that have one name."""

    def __init__(self) -> None:
        self._grids: list[_Geometry] = []
        self._width = 0
        self._channels: dict[int, _ChannelCensus] = defaultdict(_ChannelCensus)
        self._voxels: Counter[int] = Counter()
        self._subjects: Counter[int] = Counter()

    def add(self, sample: Sample) -> None:
        self._grids.append(sample.grid)
        self._width = max(self._width, sample.width)
        for number, (intensities, histogram) in sample.channels.items():
            self._channels[number].add(intensities, histogram)
        self._voxels.update(sample.classes)
        self._subjects.update(sample.classes.keys())

    def figures(self) -> ImageFigures:
        spacings, shapes, orientations = zip(*self._grids, strict=True)
        return ImageFigures(
            _spread(spacings),
            _spread(shapes),
            dict(Counter(sorted(orientations)).most_common()),
            [self._channels[number].figures() if number in self._channels else None for number in range(self._width)],
            [ClassFigures(value, self._voxels[value], self._subjects[value]) for value in sorted(self._voxels)],
        )


class _ChannelCensus:
    """Adds up one channel's moments and histogram. Each power of two takes memory only once it has a value."""

    def __init__(self) -> None:
        self._parts: list[_Intensities] = []
        self._octaves: dict[int, Array] = defaultdict(lambda: np.zeros(_OCTAVE, np.int64))

    def add(self, intensities: _Intensities, histogram: _Histogram) -> None:
        self._parts.append(intensities)
        octaves, within = np.divmod(histogram.bins, _OCTAVE)
        edges = [0, *(np.flatnonzero(octaves[1:] != octaves[:-1]) + 1).tolist(), len(octaves)]
        for part in map(slice, edges, edges[1:]):
            self._octaves[int(octaves[part.start])][within[part]] += histogram.counts[part]

    def figures(self) -> ChannelFigures:
        voxels, mean, squares = _joined(self._parts)
        used = {octave: np.flatnonzero(counts) for octave, counts in self._octaves.items()}
        bins = np.concatenate([octave * _OCTAVE + within for octave, within in used.items()])
        values = (bins.astype(np.uint32) << _DROPPED_BITS).view(np.float32)
        order = np.argsort(values)
        ends = np.concatenate([self._octaves[octave][within] for octave, within in used.items()])[order].cumsum()

        def percentile(share: float) -> float:
            """Interpolate between the two nearest ranks, as NumPy does."""
            rank = share * (voxels - 1)
            low, high = values[order[ends.searchsorted([math.floor(rank), math.ceil(rank)], "right")]].tolist()
            return float(low + (high - low) * (rank % 1))

        return ChannelFigures(voxels, mean, math.sqrt(squares / voxels), percentile(0.005), percentile(0.995))


def _is_marked(zeros: Sequence[bool], channel: int, image: ImageMetadata) -> bool:
    return zeros[channel] if len(zeros) == image.shape[0] else bool(zeros) and all(zeros)


def _grid(image: ImageMetadata) -> _Geometry:
    codes = nibabel.aff2axcodes(image.affine) if np.isfinite(image.affine).all() else [None] * 3
    spacing = np.nan_to_num(np.linalg.norm(image.affine[:3, :3], axis=0))
    return _Geometry(spacing.tolist(), list(image.shape[1:]), "".join(code or "?" for code in codes))


def _foreground(label: Array, ignored: int | None, is_one_hot: bool) -> Array:
    """Return a label's foreground mask, as `ForegroundSampler` defines it."""
    if len(label) > 1:
        return np.asarray((label[[n for n in range(is_one_hot, len(label)) if n != ignored]] >= 0.5).any(axis=0))
    classes = classes_of(label[0])
    return classes > 0 if ignored is None else (classes > 0) & (classes != ignored)


def _intensities(channel: Array, mask: Array | None) -> tuple[_Intensities, _Histogram] | None:
    if channel.flags.f_contiguous:  # As it comes from a file.
        channel, mask = channel.T, None if mask is None else mask.T
    values = channel.ravel() if mask is None else channel[mask]
    if values.dtype.kind == "f" and not (usable := np.abs(values) < np.float64(3e38)).all():
        values = values[usable]
    if not len(values):
        return None
    parts = []
    for start in range(0, len(values), _CHUNK):
        chunk = values[start : start + _CHUNK].astype(np.float64)
        chunk -= (mean := float(chunk.mean()))
        parts.append(_Intensities(len(chunk), mean, float(np.square(chunk, out=chunk).sum())))
    bins = values.astype(np.float32).view(np.uint32)
    bins += 1 << (_DROPPED_BITS - 1)
    bins >>= _DROPPED_BITS
    return _joined(parts), _Histogram(*np.unique(bins, return_counts=True))


def _joined(parts: Sequence[_Intensities]) -> _Intensities:
    """Combine the moments of several parts. `fsum` rounds only once, so the order of the parts does not matter."""
    voxels = sum(part.voxels for part in parts)
    mean = math.fsum(part.voxels * part.mean for part in parts) / voxels
    return _Intensities(voxels, mean, math.fsum(p.squares + p.voxels * (p.mean - mean) ** 2 for p in parts))


def _spread(rows: Sequence[Sequence[float]]) -> Spread:
    return Spread(np.min(rows, axis=0).tolist(), np.median(rows, axis=0).tolist(), np.max(rows, axis=0).tolist())
