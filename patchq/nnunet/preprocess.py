"""`Preprocess`, nnU-Net's preprocessing as a TorchIO transform."""

from __future__ import annotations

import copy
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from nibabel import orientations

from patchq.core import grids
from patchq.core.errors import SubjectError, whole_number
from patchq.core.isolation.scope import reproducible_arithmetic
from patchq.core.records import ImageMetadata, Volume
from patchq.core.refusals import allowed_kinds
from patchq.core.voxels import Array, Box, is_finite, tensor_of, values_of
from patchq.data.datasets.catalogue import replaceable_parts
from patchq.data.subjects import Subject, access
from patchq.data.subjects.convert import volume_of
from patchq.nnunet import limits, orienting, resizing
from patchq.nnunet.fitting import fitted_settings, scan_in, spacing_of
from patchq.nnunet.normalising import MASKED, POINTWISE, normalised
from patchq.nnunet.plans import settings_in
from patchq.serving.arguments import MOST_WORKERS
from patchq.transforms.own_steps import FixedStep, record_crop

_RIPPLE = 5e-4  # Standard deviations.
_READ_NNUNETS = "Preprocess with nnU-Net, and read its .b2nd files with patchq.ArrayReader."


class Preprocess(FixedStep):
    """nnU-Net's preprocessing, for a dataset's transform. Make one with `fit` or `from_plans`.

    It crops `image` to its non-zero part, normalises each channel, and resamples. The label maps and any other
    images follow. The result has nnU-Net's order of axes, and a true affine. `print()` shows the figures.

    Example:
        >>> import patchq
        >>> subjects = patchq.load_subjects("data_samples")[:3]
        >>> preprocess = Preprocess.fit(subjects)
        >>> preprocess(subjects[0])["image"].data.dtype
        torch.float32
    """

    orientation: str | None = None
    """The orientation that it was fitted on, such as "LPS". Other scans are turned to it."""

    def __init__(
        self,
        spacing: Sequence[float | None],
        axes: Sequence[int],
        channels: Sequence[Mapping[str, Any]],
        reading: str = "stored",
        orientation: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.spacing = spacing
        """The result's spacing in mm. None keeps a scan's own."""
        self.axes = axes
        """For each axis of the result, the axis of the scan that it was."""
        self.channels = channels
        """Each channel's scheme, with any figures that it needs."""
        self.reading = reading
        """How nnU-Net reads a file: as it is "stored", turned to "RAS", or as "pixels" with a spacing of 1."""
        self.args_names = ["spacing", "axes", "channels", "reading"]
        if orientation is not None:
            self.orientation, self.args_names = orientation, [*self.args_names, "orientation"]
        self._version = 1  # It is in the cache's key. Raise it when a result changes.

    @classmethod
    def fit(
        cls, subjects: Any, *, ct: int | Iterable[int] | None = None, num_workers: int = 0, allow: Iterable[str] = ()
    ) -> Preprocess:
        """Read every subject, and choose the preprocessing by nnU-Net's rules and by the subjects' dataset.json.

        Args:
            subjects: A list of subjects, or any dataset that a `Queue` takes. Each subject has an `image`.
            ct: The channels of `image` that are CT, counted from 0. The others get a z-score. With None, the
                channels' names in dataset.json decide, and without that file all get a z-score.
            num_workers: Processes that read the subjects. With 0, this process reads them.
            allow: The kinds of problem in the data that are intended, as for a `Queue`.

        Raises:
            ArgumentError: If `ct` lists a channel that the image lacks, or dataset.json names an unknown reader.
            SubjectError: If a subject is refused, has no `image`, or has its spacing in other units than the rest,
                or if a CT has no labels.

        Example:
            >>> import patchq
            >>> Preprocess.fit(patchq.load_subjects("data_samples")[:3], ct=[0]).channels[0]["scheme"]
            'ct'
        """
        replaceable_parts(subjects)  # This raises an error if it is not a dataset.
        if ct is not None:
            ct = {whole_number("A channel in ct", one) for one in (ct if isinstance(ct, Iterable) else [ct])}
        workers = whole_number("num_workers", num_workers, 0, MOST_WORKERS)
        return cls(**fitted_settings(subjects, ct, workers, allowed_kinds(allow)))

    @classmethod
    def from_plans(cls, path: str | os.PathLike[str], configuration: str | None = None) -> Preprocess:
        """Read the preprocessing that nnU-Net has planned.

        Args:
            path: An `nnUNetPlans.json`, a trained model's `plans.json`, or the folder that holds it.
            configuration: A configuration in the plans, such as "2d" or "3d_lowres". With None, it is the trained
                model's own, or "3d_fullres" if the plans lie beside no model.

        Raises:
            ArgumentError: If the file is no plans file, lacks the configuration, or plans steps of its own.

        Example:
            >>> Preprocess.from_plans("nnUNetPlans.json")  # doctest: +ELLIPSIS
            Traceback (most recent call last):
            patchq.ArgumentError: nnUNetPlans.json does not exist...
        """
        return cls(**settings_in(Path(path).expanduser(), configuration, _READ_NNUNETS))

    def __str__(self) -> str:
        spacing = " × ".join("as it is" if size is None else f"{size:.4g}" for size in self.spacing)
        lines = [f"Preprocess to the spacing {spacing} mm, with the scan's axes in the order {tuple(self.axes)}."]
        if orientation := "RAS" if self.reading == "RAS" else self.orientation:
            lines.append(f"Each scan is first turned to {orientation}.")
        for number, how in enumerate(self.channels):
            figures = (f"{name} {value:.6g}" for name, value in how.items() if name != "scheme")
            lines.append(", ".join([f"Channel {number}: {how['scheme']}", *figures]))
        return "\n".join(lines)

    def as_released(self) -> Preprocess:
        released = copy.copy(self)
        released.__dict__.pop("orientation", None)
        released.args_names = [name for name in self.args_names if name != "orientation"]
        return released

    def is_as_released(self, subject: Subject) -> bool:
        images = (volume := volume_of(subject)).metadata.images
        if "image" not in images or any(how["scheme"] == MASKED for how in self.channels):
            return False
        is_turned = not np.array_equal(self._turn(images["image"]), self.as_released()._turn(images["image"]))
        return not is_turned and all(values_of(subject[name].data).min() >= 0 for name in volume.metadata.labels)

    def apply_transform(self, subject: Subject) -> Subject:
        volume = volume_of(subject := orienting.aligned(subject))
        made, images = prepared(self, volume), volume.metadata.images
        tensors = {name: torch.from_numpy(data) for name, data in made.arrays.items()}
        tensors |= {name: tensors[name].to(image.dtype) for name, image in images.items() if image.is_label}
        return record_crop(access.with_voxels(subject, tensors, made.affine), made.box, made.grid.shape)

    def _turn(self, scan: ImageMetadata) -> Array:
        """Return, for each axis of the scan, its place in the result and its direction."""
        turn = orientations.io_orientation(scan.affine) if self.reading == "RAS" else orienting.NO_TURN
        if self.orientation is not None and orienting.orientation_of(scan) is not None:
            coarse = resizing.coarse_axis(spacing := [size or 1.0 for size in self.spacing], spacing)
            thick = None if coarse is None else self.axes[coarse]
            turn = orienting.turn_towards(self.orientation, thick, scan.affine, scan.shape[1:])
        return np.array([[list(self.axes).index(axis), direction] for axis, direction in turn.astype(int)])

    def _processed(
        self, arrays: dict[str, Array], old: list[float], new: list[float], images: Mapping[str, Any]
    ) -> dict[str, Array]:
        scan, labels = arrays["image"], sorted((name for name in arrays if images[name].is_label), key="label".__ne__)
        limits.require_same_units(scan.shape[1:], old, new, "the one that Preprocess was made for")
        shape = limits.resampled_shape(scan.shape[1:], old, new, sum(map(len, arrays.values())))
        masked = [number for number, how in enumerate(self.channels) if how["scheme"] == MASKED]
        is_resized, coarse, inside = shape != scan.shape[1:], resizing.coarse_axis(old, new), None
        marks = {name: _unused_value(arrays[name]) for name in labels if is_resized}
        if marks or masked:
            outside = resizing.outside_of((scan != 0).any(axis=0))
            inside = ~outside | (arrays[labels[0]] > 0).any(axis=0) if labels else ~outside
            for name, mark in marks.items():
                np.copyto(arrays[name], mark, where=(arrays[name] == 0) & outside)
        for name, data in arrays.items():
            hows = self.channels if name == "image" else [{"scheme": "none"}] * len(data)
            if name in labels:
                parts = [resizing.resized_label(one, shape, coarse) if is_resized else one for one in data]
            else:
                parts = [_image(*pair, inside, shape, coarse) for pair in zip(data, hows, strict=True)]
            arrays[name] = np.stack(parts) if len(parts) > 1 else parts[0][None]
        if masked and is_resized:  # A spline's ripples reach far outside the scan, where `Augment` looks for zeros.
            marked = (
                arrays[labels[0]][0] if labels else resizing.resized_label(-outside.astype(np.int16), shape, coarse)
            )
            outside = marked == (marks[labels[0]] if labels else -1)
            for channel in (arrays["image"][number] for number in masked):
                np.copyto(channel, 0, where=outside & (np.abs(channel) < _RIPPLE))
        for name, mark in marks.items():
            np.copyto(arrays[name], 0, where=arrays[name] == mark)
        return arrays


class Prepared(NamedTuple):
    """A preprocessed subject's voxels, and the steps that led to them."""

    arrays: dict[str, Array]
    affine: Array
    grid: grids.Grid
    """The scan's own grid."""
    box: Box
    """The part of the scan that was kept. It was then turned, and then resampled."""
    turn: Array
    cropped_shape: tuple[int, ...]
    """The shape of the box after the turn."""
    spacing: list[float]
    new_spacing: list[float]


def prepared(step: Preprocess, volume: Volume) -> Prepared:
    scan, images = scan_in(volume), volume.metadata.images
    if len(scan) != len(step.channels):
        message = f"'image' has {len(scan)} channels, and Preprocess was made for {len(step.channels)}."
        raise SubjectError(f"{message} Give it the channels that it was fitted or planned on.")
    if not is_finite(torch.from_numpy(scan)):
        raise SubjectError("'image' has NaN or infinite voxels. Replace them, for example with torch.nan_to_num.")
    box = resizing.content_box(scan)
    affine = images["image"].affine.copy()
    affine[:3, 3] += affine[:3, :3] @ box.start
    turn = step._turn(images["image"])
    affine = affine @ orientations.inv_ornt_aff(turn, box.size)
    old = [1.0] * 3 if step.reading == "pixels" else spacing_of(affine)
    new = [own if size is None else size for own, size in zip(old, step.spacing, strict=True)]

    def turned(name: str) -> Array:
        view = grids.turned(values_of(tensor_of(volume.voxels[name]))[box.slices], turn)
        # A label's type must hold a negative value, which marks the outside of the scan while it is resampled.
        return np.array(view, _signed(images[name].dtype), order="C") if images[name].is_label else view

    with reproducible_arithmetic():
        made = step._processed({name: turned(name) for name in images}, old, new, images)
    cropped_shape = tuple(np.take(box.size, np.argsort(turn[:, 0])).tolist())
    scales = np.divide(cropped_shape, made["image"].shape[1:])
    affine = affine @ np.vstack([np.column_stack([np.diag(scales), (scales - 1) / 2]), [0, 0, 0, 1]])
    return Prepared(made, affine, images["image"].grid, box, turn, cropped_shape, old, new)


def _image(
    channel: Array, how: Mapping[str, Any], inside: Array | None, shape: Sequence[int], coarse: int | None
) -> Array:
    """Return one channel, normalised and resampled."""
    if shape == channel.shape:
        return normalised(channel, how, inside)
    if how["scheme"] in POINTWISE:
        return resizing.resized_image(channel, shape, coarse, lambda planes: normalised(planes, how, None))
    return resizing.resized_image(normalised(channel, how, inside), shape, coarse)


def _unused_value(label: Array) -> int:
    """Return -1, as nnU-Net does, unless the label has that value of its own."""
    return -1 if label.min() >= 0 else next(value for value in itertools.count(-1, -1) if value not in label)


def _signed(dtype: torch.dtype) -> Any:
    return np.float32 if dtype.is_floating_point else np.int16 if dtype.itemsize == 1 else f"i{dtype.itemsize}"
