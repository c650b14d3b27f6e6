"""Find a dataset's spacing, order of axes and intensity figures, by the rules of nnU-Net's planner."""

from __future__ import annotations

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from nibabel.orientations import io_orientation

from patchq.core.errors import ArgumentError, SubjectError, error_like, naming_subject
from patchq.core.records import Volume
from patchq.core.refusals import allowing
from patchq.core.visit_log import VisitLog
from patchq.core.voxels import Array, tensor_of, values_of
from patchq.data.datasets.catalogue import IGNORE_LABEL, Catalogue
from patchq.data.files.remote import versions
from patchq.data.subjects.convert import volume_of, whole_subject
from patchq.nnunet import limits, orienting
from patchq.nnunet.described import Described
from patchq.nnunet.draws import THICK
from patchq.nnunet.normalising import CT_FIGURES, MASKED
from patchq.nnunet.resizing import coarse_axis, content_box
from patchq.patches.sampling.space import require_same_grid
from patchq.plan.visits import Visit
from patchq.tools.check.census import Census, Sample, samples_of
from patchq.volumes.source import VolumeSource
from patchq.workers.ordered_map import OrderedMap, Task
from patchq.workers.pool import WorkerOptions

_TOO_LARGE = "Preprocess works on whole scans. Crop or downsample it first, or normalise in patch_transform instead."
_NO_FIGURES = "The figures of a CT come from its foreground, and {}. Add labels, or pass ct=[] for a z-score."


class _Measures(NamedTuple):
    """What the rules need to know of one subject."""

    channels: int
    affine: Array
    orientation: str | None
    shape: tuple[int, ...]
    cropped_shape: tuple[int, ...]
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


class _Measurer(Task):
    """Measures one subject, in a worker or in this process."""

    def __init__(self, source: VolumeSource, needs_foreground: bool) -> None:
        self._source, self._needs_foreground = source, needs_foreground
        self.looks_ahead = source.foresight.has_downloads

    def name(self, request: int) -> str:
        return self._source.catalogue.name(request)

    def expect(self, requests: Sequence[int]) -> None:
        self._source.foresight.expect(Visit(request, (), 0, 0, (0,)) for request in requests)

    def make(self, request: int) -> _Measures:
        with naming_subject(lambda: self.name(request)), allowing(self._source.allow):
            volume = self._source.load(Visit(request, (), 0, 0, (0,)), VisitLog()).volume
            return self._measures(volume_of(orienting.aligned(whole_subject(volume))))

    def _measures(self, volume: Volume) -> _Measures:
        data, image, sample = scan_in(volume), volume.metadata.images["image"], None
        if self._needs_foreground and (label := volume.metadata.label_among("label")) is not None:
            items = {key: item for key, item in volume.metadata.items.items() if key != IGNORE_LABEL}
            volume = volume._replace(metadata=replace(volume.metadata, items=items))  # nnU-Net counts that class too.
            sample = samples_of(volume, label, {})["image"].with_fixed_weight()
        size = content_box(data).size
        return _Measures(len(data), image.affine, orienting.orientation_of(image), data.shape[1:], size, sample)


def fitted_settings(subjects: Any, ct: Collection[int] | None, workers: int, allow: frozenset[str]) -> dict[str, Any]:
    """Return the arguments of `Preprocess` for these subjects."""
    with allowing(allow):
        described = Described(catalogue := Catalogue(subjects, 1))
        reading, has_ct = described.reading(), described.has_ct if ct is None else bool(ct)
        measurer = _Measurer(VolumeSource(catalogue, None, allow=allow, whole_because=_TOO_LARGE), has_ct)
        found, census = _measured(measurer, subjects, ct or (), workers)
        count = found[0].channels
        schemes = described.schemes(count) if ct is None else ["ct" if n in ct else "z-score" for n in range(count)]
        grid = _fitted_grid(found, reading, measurer.name)
    is_masked = np.median([math.prod(one.cropped_shape) / math.prod(one.shape) for one in found]) < 0.75
    channels = tuple(
        _ct_figures(census, number)
        if scheme == "ct"
        else {"scheme": MASKED if is_masked and scheme == "z-score" else scheme}
        for number, scheme in enumerate(schemes)
    )
    return {**grid, "channels": channels, "reading": reading}


def _measured(measurer: _Measurer, subjects: Any, ct: Collection[int], workers: int) -> tuple[list[_Measures], Census]:
    census, found = Census(), []
    versions.forget()
    tickets = OrderedMap(measurer, range(len(subjects)), workers, WorkerOptions(dataset=subjects))
    with contextlib.closing(tickets):
        for index, answer in enumerate(ticket.result() for ticket in tickets):
            if ct and max(ct) >= answer.channels:
                facts = f"ct lists channel {max(ct)}, and {measurer.name(index)} has {answer.channels}."
                raise error_like(ArgumentError, IndexError, f"{facts} They count from 0.")
            if ct and answer.foreground is None:
                raise SubjectError(f"{measurer.name(index)}: {_NO_FIGURES.format('it has no label map')}")
            census.add({} if answer.foreground is None else {"image": answer.foreground})
            found.append(answer._replace(foreground=None))
    if (odd := next((index for index, one in enumerate(found) if one.channels != found[0].channels), None)) is not None:
        counts = " and ".join(f"{measurer.name(index)} has {found[index].channels}" for index in (0, odd))
        raise SubjectError(f"{counts} channels. Give all subjects the same channels.")
    return found, census


def _fitted_grid(found: list[_Measures], reading: str, name: Callable[[int], str]) -> dict[str, Any]:
    """Return the spacing, the order of axes and the orientation. Refuse a scan that cannot be brought to them."""
    orientation, turns = _turns(found, reading)
    orders = np.array([turn[:, 0].argsort() for turn in turns])
    own = np.array([[1.0] * 3 if reading == "pixels" else spacing_of(one.affine) for one in found])
    spacings, shapes = (np.take_along_axis(x, orders, 1) for x in (own, np.array([one.cropped_shape for one in found])))
    spacing = _target_spacing(spacings[:, ::-1], shapes[:, ::-1])  # nnU-Net's are (z, y, x).
    # A real scan is the measure, since the median of an even number may lie between the right units and the wrong.
    usual = int(spacings.prod(axis=1).argsort(kind="stable")[(len(found) - 1) // 2])
    for index, one in enumerate(found):
        with naming_subject(functools.partial(name, index)):
            limits.require_same_units(shapes[index], spacings[index], spacings[usual], f"that of {name(usual)}")
            limits.resampled_shape(shapes[index], spacings[index], spacing[::-1].tolist(), one.channels)
    order = sorted(range(3), key=lambda axis: axis != spacing.argmax())
    axes = tuple(2 - axis for axis in order)
    return {"spacing": tuple(spacing[order].tolist()), "axes": axes, "orientation": orientation}


def _turns(found: list[_Measures], reading: str) -> tuple[str | None, list[Array]]:
    """Return the most common orientation, unless the reader decides it, and each scan's turn."""
    if reading == "RAS":
        return None, [io_orientation(one.affine) for one in found]
    if reading == "pixels" or not (counts := Counter(one.orientation for one in found if one.orientation)):
        return None, [orienting.NO_TURN] * len(found)
    usual = max(sorted(counts), key=counts.__getitem__)  # A tie must not depend on the subjects' order.
    median = np.median([spacing_of(one.affine) for one in found if one.orientation == usual], axis=0).tolist()
    towards = functools.partial(orienting.turn_towards, usual, coarse_axis(median, median))
    return usual, [towards(one.affine, one.shape) if one.orientation else orienting.NO_TURN for one in found]


def _target_spacing(spacings: Array, shapes: Array) -> Array:
    """Return the median spacing. An axis that is both coarse and short gets its 10th percentile."""
    spacing, shape = np.percentile(spacings, 50, axis=0), np.median(shapes, axis=0)
    finest = np.delete(spacing, coarsest := spacing.argmax()).max()
    if spacing[coarsest] > THICK * finest and THICK * shape[coarsest] < np.delete(shape, coarsest).min():
        tenth = np.percentile(spacings[:, coarsest], 10)
        spacing[coarsest] = tenth if tenth >= finest else finest + 1e-5
    return np.asarray(spacing)


def _ct_figures(census: Census, channel: int) -> dict[str, Any]:
    if (figures := census.figures().get("image")) is None or (found := figures.channels[channel]) is None:
        raise SubjectError(_NO_FIGURES.format("every label is empty or missing"))
    values = found.mean, found.std, found.percentile_0_5, found.percentile_99_5
    return {"scheme": "ct", **dict(zip(CT_FIGURES, values, strict=True))}
