"""`Preprocess`, nnU-Net's preprocessing as a TorchIO transform."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nibabel import orientations

from patchq.adapter import Subject, subjects
from patchq.adapter.convert import volume_of
from patchq.adapter.own_steps import FixedStep, record_crop
from patchq.config.arguments import MOST_WORKERS
from patchq.datasets.catalogue import replaceable_parts
from patchq.errors import SubjectError, whole_number
from patchq.isolation.scope import reproducible_arithmetic
from patchq.nnunet import resizing
from patchq.nnunet.fitting import fitted_settings, scan_in, spacing_of
from patchq.nnunet.normalising import MASKED, normalise
from patchq.nnunet.plans import settings_in
from patchq.voxels import Array, is_finite, tensor_of, values_of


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

    def __init__(
        self,
        spacing: Sequence[float | None],
        axes: Sequence[int],
        channels: Sequence[Mapping[str, Any]],
        reading: str = "stored",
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
        self._version = 1  # It is in the cache's key. Raise it when a result changes.

    @classmethod
    def fit(cls, subjects: Any, *, ct: int | Iterable[int] = (), num_workers: int = 0) -> Preprocess:
        """Read every subject, and choose the preprocessing by nnU-Net's rules.

        Args:
            subjects: A list of subjects, or any dataset that a `Queue` takes. Each subject has an `image`.
            ct: The channels of `image` that are CT, counted from 0. The others get a z-score.
            num_workers: Processes that read the subjects. With 0, this process reads them.

        Raises:
            ArgumentError: If `ct` lists a channel that the image lacks.
            SubjectError: If a subject cannot be read, has no `image`, or is a CT without a label map.

        Example:
            >>> import patchq
            >>> Preprocess.fit(patchq.load_subjects("data_samples")[:3], ct=[0]).channels[0]["scheme"]
            'ct'
        """
        replaceable_parts(subjects)  # This raises an error if it is not a dataset.
        channels = {whole_number("A channel in ct", one) for one in (ct if isinstance(ct, Iterable) else [ct])}
        return cls(**fitted_settings(subjects, channels, whole_number("num_workers", num_workers, 0, MOST_WORKERS)))

    @classmethod
    def from_plans(cls, path: str | os.PathLike[str], configuration: str = "3d_fullres") -> Preprocess:
        """Read the preprocessing that nnU-Net has planned.

        Args:
            path: An `nnUNetPlans.json`, a trained model's `plans.json`, or the folder that holds it.
            configuration: A configuration in the plans, such as "2d" or "3d_lowres".

        Raises:
            ArgumentError: If the file is no plans file, lacks the configuration, or plans steps of its own.

        Example:
            >>> Preprocess.from_plans("nnUNetPlans.json")  # doctest: +ELLIPSIS
            Traceback (most recent call last):
            patchq.errors.ArgumentError: nnUNetPlans.json does not exist...
        """
        return cls(**settings_in(Path(path).expanduser(), configuration))

    def __str__(self) -> str:
        spacing = " × ".join("as it is" if size is None else f"{size:.4g}" for size in self.spacing)
        lines = [f"Preprocess to the spacing {spacing} mm, with the scan's axes in the order {tuple(self.axes)}."]
        for number, how in enumerate(self.channels):
            figures = (f"{name} {value:.6g}" for name, value in how.items() if name != "scheme")
            lines.append(", ".join([f"Channel {number}: {how['scheme']}", *figures]))
        return "\n".join(lines)

    def apply_transform(self, subject: Subject) -> Subject:
        subjects.load(subject := subjects.shallow_copy(subject))
        volume = volume_of(subject)
        scan, images = scan_in(volume), volume.metadata.images
        if len(scan) != len(self.channels):
            message = f"'image' has {len(scan)} channels, and Preprocess was made for {len(self.channels)}."
            raise SubjectError(f"{message} Give it the channels that it was fitted or planned on.")
        if not is_finite(torch.from_numpy(scan)):
            raise SubjectError("'image' has NaN or infinite voxels. Replace them, for example with torch.nan_to_num.")
        box = resizing.nonzero_box((scan != 0).any(axis=0))
        affine = images["image"].affine.copy()
        affine[:3, 3] += affine[:3, :3] @ box.start
        turn = self._turn(affine)
        affine = affine @ orientations.inv_ornt_aff(turn, box.size)

        def turned(name: str, dtype: Any) -> Array:
            view = np.moveaxis(values_of(tensor_of(volume.voxels[name]))[box.slices], 0, -1)
            return np.array(np.moveaxis(orientations.apply_orientation(view, turn), -1, 0), dtype, order="C")

        # A label's type must hold -1, which marks the outside of the scan while the label is resampled.
        dtypes = {name: _signed(one.dtype) if one.is_label else np.float32 for name, one in images.items()}
        with reproducible_arithmetic():
            made = self._processed({name: turned(name, dtype) for name, dtype in dtypes.items()}, affine, images)
        scales = np.divide(np.take(box.size, np.argsort(turn[:, 0])), made["image"].shape[1:])
        affine = affine @ np.vstack([np.column_stack([np.diag(scales), (scales - 1) / 2]), [0, 0, 0, 1]])
        tensors = {name: torch.from_numpy(data) for name, data in made.items()}
        tensors |= {name: tensors[name].to(image.dtype) for name, image in images.items() if image.is_label}
        return record_crop(subjects.with_voxels(subject, tensors, affine), box, scan.shape[1:])

    def _turn(self, affine: Array) -> Array:
        """Return, for each axis of the scan, its place in the result and its direction."""
        turn = orientations.io_orientation(affine) if self.reading == "RAS" else np.array([[0, 1], [1, 1], [2, 1]])
        return np.array([[list(self.axes).index(axis), direction] for axis, direction in turn.astype(int)])

    def _processed(self, arrays: dict[str, Array], affine: Array, images: Mapping[str, Any]) -> dict[str, Array]:
        scan, labels = arrays["image"], sorted((name for name in arrays if images[name].is_label), key="label".__ne__)
        old = [1.0] * 3 if self.reading == "pixels" else spacing_of(affine)
        new = [own if size is None else size for own, size in zip(old, self.spacing, strict=True)]
        shape = tuple(max(1, round(a / b * n)) for a, b, n in zip(old, new, scan.shape[1:], strict=True))
        is_resized, inside = shape != scan.shape[1:], None
        if (is_resized and labels) or any(how["scheme"] == MASKED for how in self.channels):
            outside = resizing.outside_of((scan != 0).any(axis=0))
            inside = ~outside | arrays[labels[0]].any(axis=0) if labels else ~outside
            for name in labels if is_resized else ():
                arrays[name] -= (arrays[name] == 0) & outside
        for channel, how in zip(scan, self.channels, strict=True):
            normalise(channel, how, inside)
        for name, data in arrays.items() if is_resized else ():
            resize = resizing.resized_label if name in labels else resizing.resized_image
            parts = [resize(channel, shape, resizing.coarse_axis(old, new)) for channel in data]
            arrays[name] = np.stack(parts) if len(parts) > 1 else parts[0][None]
        for name in labels:
            arrays[name] += arrays[name] == -1
        return arrays


def _signed(dtype: torch.dtype) -> Any:
    return np.float32 if dtype.is_floating_point else np.int16 if dtype.itemsize == 1 else f"i{dtype.itemsize}"
