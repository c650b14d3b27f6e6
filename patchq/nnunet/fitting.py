"""Find a dataset's spacing, order of axes and intensity figures, by the rules of nnU-Net's planner."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from patchq.datasets.catalogue import IGNORE_LABEL, Catalogue
from patchq.errors import ArgumentError, SubjectError, error_like, naming_subject
from patchq.nnunet.draws import THICK
from patchq.nnunet.normalising import CT_FIGURES, MASKED
from patchq.nnunet.resizing import nonzero_box
from patchq.plan.visits import Visit
from patchq.records import Volume
from patchq.sampling.space import require_same_grid
from patchq.stats import Metrics
from patchq.tools.census import Census, Sample, samples_of
from patchq.visits.source import VolumeSource
from patchq.voxels import Array, tensor_of, values_of
from patchq.workers.parallel_map import map_in_workers
from patchq.workers.pool import WorkerOptions


class _Measures(NamedTuple):
    """What the rules need to know of one subject."""

    channels: int
    spacing: list[float]
    cropped_shape: tuple[int, ...]
    kept_share: float
    foreground: Sample | None


def spacing_of(affine: Array) -> list[float]:
    """Return the spacing that nnU-Net reads. For an oblique scan, the affine has it only to float32's precision."""
    sizes = np.linalg.norm(affine[:3, :3], axis=0)
    return [float(n if np.count_nonzero(affine[:3, :3]) == 3 else np.float32(n)) for n in sizes]


def scan_in(volume: Volume) -> Array:
    """Return the voxels of `image`, after checking that the subject's other images lie on its grid."""
    if "image" not in volume.voxels:
        raise SubjectError(
            f"Preprocess needs an image named 'image', and the subject has {list(volume.voxels)}. "
            "Rename it, or stack several with load_subjects(..., channels=[...])."
        )
    require_same_grid(volume, ["image", *volume.voxels])
    return values_of(tensor_of(volume.voxels["image"]))


class _Measurer:
    """Measures one subject, in a worker or in this process."""

    def __init__(self, source: VolumeSource, needs_foreground: bool) -> None:
        self._source, self._needs_foreground = source, needs_foreground

    def name(self, request: int) -> str:
        return self._source.catalogue.name(request)

    def user_objects(self) -> list[tuple[str, Any]]:
        return []

    def run(self, request: int, slots: Any, cancelled: Callable[[], bool]) -> _Measures:
        with naming_subject(lambda: self.name(request)):
            return self._measures(self._source.load(Visit(request, (), 0, 0, (0,)), Metrics(), in_boxes=False).volume)

    def _measures(self, volume: Volume) -> _Measures:
        data, images, sample = scan_in(volume), volume.metadata.images, None
        if self._needs_foreground:
            if (label := volume.metadata.label_among("label")) is None:
                raise SubjectError("The figures of a CT come from its foreground, and it has no label map. Add one.")
            items = {key: item for key, item in volume.metadata.items.items() if key != IGNORE_LABEL}
            volume = volume._replace(metadata=replace(volume.metadata, items=items))  # nnU-Net counts that class too.
            sample = samples_of(volume, label, {})["image"].with_fixed_weight()
        size = nonzero_box((data != 0).any(axis=0)).size
        return _Measures(len(data), spacing_of(images["image"].affine), size, math.prod(size) / data[0].size, sample)


def fitted_settings(subjects: Any, ct: Collection[int], workers: int) -> dict[str, Any]:
    """Return the arguments of `Preprocess` for these subjects."""
    measurer = _Measurer(source := VolumeSource(Catalogue(subjects, 1), None), bool(ct))
    indices, census, found = range(len(source.catalogue.subjects)), Census(), {}
    for ticket in map_in_workers(measurer, indices, workers, WorkerOptions(dataset=subjects)):
        index, answer = ticket.request, ticket.result()
        if ct and max(ct) >= answer.channels:
            facts = f"ct lists channel {max(ct)}, and {measurer.name(index)} has {answer.channels}."
            raise error_like(ArgumentError, IndexError, f"{facts} They count from 0.")
        census.add({"image": answer.foreground} if ct else {})
        found[index] = answer._replace(foreground=None)
    if (odd := next((index for index in indices if found[index].channels != found[0].channels), None)) is not None:
        counts = " and ".join(f"{measurer.name(index)} has {found[index].channels}" for index in (0, odd))
        raise SubjectError(f"{counts} channels. Give all subjects the same channels.")
    _, spacings, shapes, shares, _ = zip(*found.values(), strict=True)
    spacing = _target_spacing(np.array(spacings)[:, ::-1], np.array(shapes)[:, ::-1])  # nnU-Net's are (z, y, x).
    order = sorted(range(3), key=lambda axis: axis != spacing.argmax())
    other = {"scheme": MASKED if np.median(shares) < 0.75 else "z-score"}
    channels = tuple(_ct_figures(census, number) if number in ct else other for number in range(found[0].channels))
    return {"spacing": tuple(spacing[order].tolist()), "axes": tuple(2 - axis for axis in order), "channels": channels}


def _target_spacing(spacings: Array, shapes: Array) -> Array:
    """Return the median spacing. An axis that is both coarse and short gets its 10th percentile."""
    spacing, shape = np.percentile(spacings, 50, axis=0), np.median(shapes, axis=0)
    finest = np.delete(spacing, coarsest := spacing.argmax()).max()
    if spacing[coarsest] > THICK * finest and THICK * shape[coarsest] < np.delete(shape, coarsest).min():
        tenth = np.percentile(spacings[:, coarsest], 10)
        spacing[coarsest] = tenth if tenth >= finest else finest + 1e-5
    return np.asarray(spacing)


def _ct_figures(census: Census, channel: int) -> dict[str, Any]:
    if (found := census.figures()["image"].channels[channel]) is None:
        raise SubjectError("The figures of a CT come from its foreground, and every label is empty. Check the labels.")
    values = found.mean, found.std, found.percentile_0_5, found.percentile_99_5
    return {"scheme": "ct", **dict(zip(CT_FIGURES, values, strict=True))}
