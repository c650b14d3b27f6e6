"""A sampler that favours the foreground, and accepts empty labels and small volumes."""

from __future__ import annotations

import functools
import itertools
import math
import numbers
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch

from patchq.core.errors import ArgumentError, whole_number
from patchq.core.records import Metadata
from patchq.core.refusals import refuse
from patchq.core.voxels import ORIGIN, Array, Box, Triple, Voxels, tensor_of
from patchq.data.datasets.catalogue import ignored_in
from patchq.data.subjects import PatchSampler, Subject
from patchq.data.subjects.convert import volume_of
from patchq.data.subjects.copying import own_subject
from patchq.patches.sampling.centres import Index, Uniform, Weighted, exactly
from patchq.patches.sampling.cropping import crops, padded
from patchq.patches.sampling.space import common_shape, patch_size_of
from patchq.volumes.classes import classes_of

_UNCOVERED = -1  # A stratum that is never drawn. It marks the planes with a voxel that is in no channel.


@dataclass(frozen=True)
class Foreground(Weighted):
    """The rule of `ForegroundSampler`."""

    share: float
    weights: Mapping[float, float]
    """The weight of each class whose weight is not 1."""
    heeds_dataset: bool
    """Whether the rule avoids the class that a subject names as its `ignore_label`."""

    def image_name(self, metadata: Metadata) -> str:
        return "label" if self.name is None and "label" in metadata.labels else super().image_name(metadata)

    def for_subject(self, metadata: Metadata) -> Weighted:
        if self.name is not None or len(labels := metadata.labels) < 2:
            return self
        if "label" not in labels:
            message = (
                f"It has several label maps, {labels}, and none is named 'label'. Give ForegroundSampler a label_name."
            )
            refuse("ambiguous", message, cause="label_name")
        return replace(self, name=self.image_name(metadata))

    def warnings_for(self, metadata: Metadata) -> list[str]:
        found, followed = [], self.image_name(metadata)
        if self.weights.get(0) and metadata.images[followed].shape[0] == 1:
            found.append(
                "class_weights has a weight for 0, which is the background and is never drawn as a class. "
                "Lower foreground for more patches away from the classes."
            )
        return found

    def narrowed(self, index: Index, metadata: Metadata) -> Index:
        given = self.weights
        if self.heeds_dataset and (ignored := ignored_in(metadata, self.image_name(metadata))) is not None:
            given = {ignored: 0.0, **given}
        if not given:
            return index
        weights = np.array([given.get(label, 1.0) for label in index.strata.tolist()])
        if not (drawn := weights > 0).any():
            return self._empty()
        return Index(index.strata[drawn], np.cumsum(weights[drawn] / weights.max()), index.planes[drawn], index.bands)

    def place(self, image: Voxels, index: Index, draws: Sequence[float]) -> Triple:
        anywhere = self.anywhere(image.shape[1:], draws)
        if draws[3] >= self.share or not len(index.strata):
            return anywhere
        i, j, k = (
            min(max(centre - p // 2, 0), n - p) if n >= p else centred
            for centre, n, p, centred in zip(
                self._voxel(image, index, draws), image.shape[1:], self.size, anywhere, strict=True
            )
        )
        return i, j, k

    def _centres(self, shape: Sequence[int]) -> Box:
        return Box(ORIGIN, (shape[1], shape[2], shape[3]))

    def _validate(self, data: torch.Tensor) -> None:
        pass

    def _tally(self, data: Array) -> dict[float, Array]:
        planes = range(data.shape[1])
        if len(data) > 1:
            uncovered = np.array([not (data[:, i] > 0).any(axis=0).all() for i in planes])
            return {_UNCOVERED: uncovered, **{channel: self._totals(data, channel) for channel in range(len(data))}}
        totals: dict[float, Array] = defaultdict(lambda: np.zeros(len(planes)))
        for i in planes:
            classes = classes_of(data[0, i])
            for label, count in zip(*np.unique(classes[classes > 0], return_counts=True), strict=True):
                totals[label.item()][i] = count
        return totals

    def _shares(self, totals: Mapping[float, Array]) -> Mapping[float, float]:
        # One-hot channels cover every voxel, and the first is the background. Masks of regions do not.
        has_background = _UNCOVERED not in totals or not totals[_UNCOVERED].any()
        return {label: 1 for label in sorted(totals) if label >= has_background}

    def _weights(self, plane: Array, stratum: float) -> Array:
        return np.asarray(plane[int(stratum)] >= 0.5 if len(plane) > 1 else classes_of(plane[0]) == exactly(stratum))

    def _empty(self) -> Index:
        return Index(np.zeros(0), np.zeros(0), np.zeros((0, 0)))


class ForegroundSampler(PatchSampler):  # type: ignore[misc]
    """Centres a share of the patches on the foreground, and places the rest uniformly.

    It picks a class that is present, and then a voxel of it. Near the border the patch is moved inside the
    volume. A label with no class to pick gives uniform patches, and a volume smaller than the patch is padded on
    both sides, which makes `location` start below 0.

    Args:
        patch_size: One size or three, in voxels.
        label_name: The label map to follow. By default the one named `label`, or else the only one.
        foreground: The share of patches centred on the foreground. With 0, a subject needs no label.
        class_weights: Each label value's or channel's weight among the classes present. The default is 1.
        ignore: A label value or channel, or several, that is never picked. By default the subject's
            `ignore_label`, which `load_subjects` takes from an nnU-Net description.
        pad_value: What intensity images are padded with: a number, or each channel's "minimum".
        pad_label: What label maps are padded with, such as a value that your loss ignores.

    Raises:
        ArgumentError: If `patch_size` is not one or three positive integers, `foreground` is not from 0 to 1, a
            class or `pad_label` is not an integer, a weight is negative, or `pad_value` is not a number or "minimum".

    Example:
        >>> import torch, torchio as tio
        >>> label = torch.zeros(1, 40, 40, 40)
        >>> label[0, 30, 30, 30] = 1
        >>> patches = ForegroundSampler(8, foreground=1)(tio.Subject(label=tio.LabelMap(tensor=label)))
        >>> next(patches)["location"].tolist()
        [26, 26, 26, 34, 34, 34]
    """

    _said: frozenset[str] = frozenset()

    def __init__(
        self,
        patch_size: int | Sequence[int],
        label_name: str | None = None,
        *,
        foreground: float = 0.33,
        class_weights: Mapping[int, float] | None = None,
        ignore: int | Iterable[int] | None = None,
        pad_value: float | Literal["minimum"] = 0,
        pad_label: int = 0,
    ) -> None:
        super().__init__(patch_size_of(patch_size))
        if not isinstance(foreground, int | float) or not 0 <= foreground <= 1:
            raise ArgumentError(f"foreground must be a share from 0 to 1, not {foreground!r}.")
        self.label_name, self.foreground, self.class_weights = label_name, foreground, class_weights
        self.ignore = list(ignore) if isinstance(ignore, Iterator) else ignore
        self.pad_value, self.pad_label = pad_value, pad_label
        rule_of(self)  # This checks the arguments.

    def __call__(self, subject: Subject, num_patches: int | None = None) -> Iterator[Subject]:
        subject.load()
        common_shape(volume_of(subject))  # In place of TorchIO's checks, which refuse a small volume.
        return self._generate_patches(subject, num_patches)

    def _generate_patches(self, subject: Subject, num_patches: int | None = None) -> Iterator[Subject]:
        rule, volume = rule_of(self), volume_of(subject)
        if isinstance(rule, Foreground):
            label = volume.voxels[rule.for_subject(volume.metadata).image_name(volume.metadata)]
            for remark in set(rule.warnings_for(volume.metadata)) - self._said:
                self._said |= {remark}
                warnings.warn(remark, stacklevel=2)
            place = functools.partial(rule.place, label, rule.narrowed(rule.index(tensor_of(label)), volume.metadata))
        else:
            place = functools.partial(rule.anywhere, common_shape(volume))
        (crop,) = crops(0, volume, padded(volume, rule), rule, [ORIGIN])
        for _ in itertools.islice(itertools.count(), num_patches):
            start = place(torch.rand(4, dtype=torch.float64).tolist())
            yield own_subject(crop.metadata, crop._replace(start=start).copy().tensors(), start)


def rule_of(sampler: ForegroundSampler) -> Uniform:
    size, fill = tuple(sampler.patch_size.tolist()), _plain(sampler.pad_value)
    if fill != "minimum" and not _is_finite(fill):
        raise ArgumentError(f'pad_value must be a finite number or "minimum", not {sampler.pad_value!r}.')
    weights = _weights_of(sampler.class_weights) | dict.fromkeys(_ignored(sampler.ignore), 0.0)
    padding = {"pad_value": fill, "pad_label": whole_number("pad_label", sampler.pad_label, -(1 << 53), 1 << 53)}
    if not sampler.foreground:
        return Uniform(size, **padding)
    return Foreground(size, sampler.label_name, sampler.foreground, weights, sampler.ignore is None, **padding)


def _weights_of(class_weights: Any) -> dict[float, float]:
    if class_weights is None:
        return {}
    if not isinstance(class_weights, Mapping):
        raise ArgumentError(f"class_weights must map label values to weights, as {{2: 5}} does, not {class_weights!r}.")
    weights = {_class("class_weights", key): _plain(weight) for key, weight in class_weights.items()}
    for key, weight in weights.items():
        if not _is_finite(weight) or weight < 0:
            raise ArgumentError(f"class_weights gives class {key} the weight {weight!r}. Use a number, 0 or more.")
    return weights


def _ignored(ignore: Any) -> list[float]:
    if (ignore := _plain(ignore)) is None:
        return []
    is_several = isinstance(ignore, Iterable) and not isinstance(ignore, str)
    return [_class("ignore", value) for value in (ignore if is_several else [ignore])]


def _class(argument: str, value: Any) -> float:
    if not _is_finite(value := _plain(value)) or value != int(value):
        raise ArgumentError(f"{argument} names the class {value!r}. Give a label value or a channel, as an integer.")
    return int(value)


def _plain(value: Any) -> Any:
    """Convert a NumPy or torch value to a plain Python value."""
    return value.tolist() if hasattr(value, "tolist") else value


def _is_finite(value: Any) -> bool:
    return isinstance(value, numbers.Real) and math.isfinite(value)
