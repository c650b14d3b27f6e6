"""Put DICOM slices in order, and find the grid that they lie on, or the reason why they lie on none."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from patchq.core.voxels import Array
from patchq.data.files.dicom.headers import Plane

_UNEVEN = 0.2  # In slice steps. A lost slice moves another by at least a third, and rounding by much less.
_ROUNDING = 2e-3  # Of a direction's cosines, and of a pixel spacing.
_LEAST_TILT = 0.005  # In radians. An orientation with two decimals may seem tilted by so much.
CONVERT_SEG = "Convert it to a label map, for example with dcmqi's segimage2itkimage."


class Stack(NamedTuple):
    """Slices in the order in which they are read."""

    planes: tuple[Plane, ...]
    doubts: tuple[str, ...] = ()
    """Why the stack would be a wrong volume."""
    affine: Array | None = None
    """The grid in DICOM's coordinates (LPS), if the slices say where they lie."""
    places: tuple[int, ...] | None = None
    """The index of each plane in the volume, if empty slices were left out."""


def are_parallel(one: Plane, other: Plane) -> bool:
    if one.orientation is None or other.orientation is None:
        return False
    return bool(np.abs(np.subtract(one.orientation, other.orientation)).max() <= _ROUNDING)


def stack_of(path: Path, planes: Sequence[Plane], *, is_segmentation: bool) -> Stack:
    """Stack the planes of the file or folder `path`. Only a segmentation may leave out its empty slices."""
    for plane in planes:
        if not (plane.position and plane.orientation and plane.spacing):
            fact = "pixel spacing" if plane.position and plane.orientation else "position or orientation"
            doubt = f"{path} does not say where its slices lie: {plane.name} has no {fact}. Export the series again."
            return Stack(tuple(planes), (doubt,) * (len(planes) > 1))
    across, down = (axis / np.linalg.norm(axis) for axis in np.reshape(np.array(planes[0].orientation), (2, 3)))
    normal = np.cross(across, down) / np.linalg.norm(np.cross(across, down))
    heights = np.array([plane.position for plane in planes]) @ normal
    is_one_scan_file = not is_segmentation and len({plane.file for plane in planes}) == 1
    if is_one_scan_file and len(planes) > 1 and (np.diff(heights) < 0).all():  # ITK keeps this order too.
        normal, heights = -normal, -heights
    planes, heights = [planes[place] for place in np.argsort(heights, kind="stable")], np.sort(heights) - heights.min()
    first, places = planes[0], np.arange(len(planes))
    if is_segmentation and first.step:
        places = _places(heights, first.step)
    step = heights[-1] / max(1, places[-1]) or first.step or first.thickness or 1
    row_step, column_step = np.array(first.spacing)
    affine = np.eye(4)
    affine[:3] = np.c_[across * column_step, down * row_step, normal * step, np.array(first.position)]
    doubts = [*_mixed(path, planes), *_misplaced(path, planes, heights, places * step, normal)][:1]
    if is_segmentation and not first.step and len(planes) > 1 and (doubts or step > 1.5 * (first.thickness or step)):
        doubts = [f"{path} is a DICOM SEG that seems to leave out frames, and gives no slice spacing. {CONVERT_SEG}"]
    has_gaps = places[-1] >= len(planes)
    return Stack(tuple(planes), tuple(doubts), affine, tuple(places.tolist()) if has_gaps else None)


def _places(heights: Array, step: float) -> Array:
    """Return the slice that each height falls on. If the stated step does not fit, the slices are neighbours."""
    steps = np.diff(heights) / step
    fits = (np.round(steps) >= 1).all() and (np.abs(steps - np.round(steps)) <= _UNEVEN).all()
    return np.r_[0, np.round(steps).cumsum()].astype(int) if fits else np.arange(len(heights))


def _mixed(path: Path, planes: Sequence[Plane]) -> Iterator[str]:
    first = planes[0]
    for plane in planes:
        if not are_parallel(first, plane):
            fact = "orientations"
        elif not np.allclose(np.array(first.spacing), np.array(plane.spacing), _ROUNDING, 0):
            fact = "pixel spacings"
        else:
            continue
        yield (
            f"{path} has slices of different {fact}, such as {first.name} and {plane.name}, so they form no volume. "
            "Give each stack its own folder."
        )
    if 1 < len(phases := {plane.phase: plane for plane in planes}) < len(planes):
        one, other, *_ = phases.values()
        yield (
            f"{path} mixes {len(phases)} phases or echoes, such as those of {one.name} and {other.name}. "
            "Give each echo or time point its own folder, or convert the series with dcm2niix."
        )


def _misplaced(path: Path, planes: Sequence[Plane], heights: Array, even: Array, normal: Array) -> Iterator[str]:
    if len(planes) == 1:
        return
    steps, positions = np.diff(heights), np.array([plane.position for plane in planes])
    if steps.min() < 1e-4:
        one, other = planes[int(steps.argmin()) :][:2]
        yield (
            f"{path} has several slices at one position, such as {one.name} and {other.name}. Remove the copies, or "
            "give each echo or time point its own folder."
        )
    if np.abs(heights - even).max() > _UNEVEN * np.diff(even).min():
        one, other = planes[int(steps.argmax()) :][:2]
        yield (
            f"{path} lacks a slice, or its slices are unevenly spaced: {one.name} and {other.name} are "
            f"{steps.max():.3g} mm apart, and the closest {steps.min():.3g} mm. Copy the series again, or convert it "
            "with a tool that resamples."
        )
    aside = np.linalg.norm(np.cross(positions - positions[0], normal), axis=1).max()
    if aside > max(0.15, np.min(np.array(planes[0].spacing)) / 2, _LEAST_TILT * heights[-1]):
        yield (
            f"{path} has slices that shift sideways by up to {aside:.3g} mm, as with a tilted gantry. Stacking them "
            "would shear the volume. Convert it with a tool that corrects the tilt, such as dcm2niix."
        )
