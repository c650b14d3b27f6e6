"""A sampler that favours the foreground and accepts any subject."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from patchq.adapter import PatchSampler, Subject
from patchq.adapter.convert import crops_of, volume_of
from patchq.adapter.copying import own_subject
from patchq.errors import ArgumentError
from patchq.records import Patch
from patchq.sampling.centres import Index, Weighted, exactly
from patchq.sampling.space import common_shape
from patchq.voxels import Array, Triple, tensor_of, values_of


@dataclass(frozen=True)
class Foreground(Weighted):
    """The rule of `ForegroundSampler`."""

    share: float
    pads = True

    def place(self, data: Array, index: Index, draws: Sequence[float]) -> Triple:
        anywhere = self.anywhere(data.shape[1:], draws)
        if draws[3] >= self.share or not len(index.strata):
            return anywhere
        i, j, k = (
            min(max(centre - p // 2, 0), n - p) if n >= p else centred
            for centre, n, p, centred in zip(
                self._voxel(data, index, draws), data.shape[1:], self.size, anywhere, strict=True
            )
        )
        return i, j, k

    def _valid(self, data: torch.Tensor) -> torch.Tensor:
        return data

    def _validate(self, data: torch.Tensor) -> None:
        pass

    def _tally(self, data: Array) -> list[tuple[float, float, Array]]:
        planes = range(data.shape[1])
        if len(data) > 1:
            # One-hot channels cover every voxel, and the first is the background. Masks of regions do not.
            one_hot = all((data[:, i] > 0).any(axis=0).all() for i in planes)
            return [(channel, 1, self._totals(data, channel)) for channel in range(1 if one_hot else 0, len(data))]
        totals: dict[float, Array] = defaultdict(lambda: np.zeros(len(planes)))
        for i in planes:
            classes = _classes(data[0, i])
            for label, count in zip(*np.unique(classes[classes > 0], return_counts=True), strict=True):
                totals[label.item()][i] = count
        return [(label, 1, totals[label]) for label in sorted(totals)]

    def _weights(self, plane: Array, stratum: float) -> Array:
        return np.asarray(plane[int(stratum)] >= 0.5 if len(plane) > 1 else _classes(plane[0]) == exactly(stratum))

    def _empty(self) -> Index:
        return Index(np.zeros(0), np.zeros(0), np.zeros((0, 0)))


class ForegroundSampler(PatchSampler):  # type: ignore[misc]
    """Centres a share of the patches on the foreground, and places the rest uniformly.

    The class is picked evenly among those present, then one of its voxels. Near the border the patch is moved
    inside the volume. An empty label gives uniform patches, and a volume smaller than the patch is padded with
    zeros on both sides, which makes `location` start below 0.

    Args:
        patch_size: One size or three, in voxels.
        label_name: The label map to follow. By default the subject's first.
        foreground: The share of patches centred on the foreground.

    Raises:
        ArgumentError: If `patch_size` is not one or three positive integers, or `foreground` is not from 0 to 1.

    Example:
        >>> import torch, torchio as tio
        >>> label = torch.zeros(1, 40, 40, 40)
        >>> label[0, 30, 30, 30] = 1
        >>> patches = ForegroundSampler(8, foreground=1)(tio.Subject(label=tio.LabelMap(tensor=label)))
        >>> next(patches)["location"].tolist()
        [26, 26, 26, 34, 34, 34]
    """

    def __init__(
        self, patch_size: int | Sequence[int], label_name: str | None = None, *, foreground: float = 0.33
    ) -> None:
        sizes = np.ravel(np.array(patch_size, object)).tolist()
        if len(sizes) not in (1, 3) or not all(hasattr(n, "__index__") and 0 < n < 1 << 16 for n in sizes):
            raise ArgumentError(
                f"patch_size must be one integer or three, from 1 to 65535, not {patch_size!r}. "
                "For 2D slices, give a third size of 1."
            )
        super().__init__(sizes * (3 // len(sizes)))
        if not isinstance(foreground, int | float) or not 0 <= foreground <= 1:
            raise ArgumentError(f"foreground must be a share from 0 to 1, not {foreground!r}.")
        self.label_name = label_name
        self.foreground = foreground

    def __call__(self, subject: Subject, num_patches: int | None = None) -> Iterator[Subject]:
        subject.load()
        common_shape(volume_of(subject).metadata)  # In place of TorchIO's checks, which refuse a small volume.
        return self._generate_patches(subject, num_patches)

    def _generate_patches(self, subject: Subject, num_patches: int | None = None) -> Iterator[Subject]:
        rule, volume = rule_of(self), volume_of(subject)
        label = tensor_of(volume.voxels[rule.image_name(volume.metadata)])
        index, values, crops = rule.index(label), values_of(label), crops_of(volume.metadata, rule.size)
        for _ in itertools.islice(itertools.count(), num_patches):
            start = rule.place(values, index, torch.rand(4, dtype=torch.float64).tolist())
            yield own_subject(crops, Patch(0, crops, volume.voxels, start, is_cut=False).copy().tensors(), start)


def rule_of(sampler: ForegroundSampler) -> Foreground:
    return Foreground(tuple(sampler.patch_size.tolist()), sampler.label_name, sampler.foreground)


def _classes(labels: Array) -> Array:
    """An interpolated label has a value for every voxel of its edges. Those are not classes."""
    return np.rint(np.nan_to_num(labels, posinf=0)) if labels.dtype.kind == "f" else labels
