"""The records that stand for volumes and patches inside patchq. data/subjects converts them from TorchIO's."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from patchq.core.grids import Grid
from patchq.core.voxels import ORIGIN, Array, Triple, Voxels, copy_box, tensor_of


@dataclass(frozen=True, eq=False)
class ImageMetadata:
    """Everything in an image except its voxels. Only data/subjects reads `kind`, `items` and `attributes`."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    affine: Array
    is_label: bool
    kind: type
    items: dict[Any, Any]
    attributes: dict[str, Any]

    @property
    def grid(self) -> Grid:
        return Grid(self.shape[1:], self.affine)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class Metadata:
    """Everything in a subject except its voxels. Patches share it, so nothing in it is ever changed."""

    kind: type
    items: dict[Any, Any]
    """The subject's items in order, with an `ImageMetadata` for each image."""
    attributes: dict[str, Any]
    history: list[Any]
    cut_from: tuple[int, ...] | None = None
    """The volume's spatial shape, if this metadata is shared by all crops of one size. Each crop has its own start."""
    images: dict[str, ImageMetadata] = field(init=False)

    def __post_init__(self) -> None:
        images = {name: value for name, value in self.items.items() if isinstance(value, ImageMetadata)}
        object.__setattr__(self, "images", images)

    @property
    def labels(self) -> list[str]:
        """The names of the label maps."""
        return [name for name, image in self.images.items() if image.is_label]

    def label_among(self, *preferred: str | None) -> str | None:
        """Return the first of these names that is a label map's, or else the first label map's, or else None."""
        return next((name for name in (*preferred, *self.labels) if name in self.labels), None)

    @property
    def nbytes(self) -> int:
        """The size in bytes of all the images' voxels."""
        return sum(image.nbytes for image in self.images.values())


class Volume(NamedTuple):
    """A loaded and transformed subject."""

    metadata: Metadata
    voxels: dict[str, Voxels]


class Patch(NamedTuple):
    """One patch on its way to a batch."""

    subject: int
    """The subject's index in the dataset."""
    metadata: Metadata
    voxels: dict[str, Voxels]
    start: Triple | None = None
    """The position of a plain crop in its volume. It is None for a patch from a user's sampler or transform."""
    is_cut: bool = True
    """Whether `voxels` holds only the patch. Otherwise it still holds the whole volume."""
    reshaped: tuple[str, ...] = ()
    """The images that the patch transform has added, removed or given another shape."""

    @property
    def corner(self) -> Triple:
        """The index in `voxels` where the patch starts."""
        return ORIGIN if self.is_cut or self.start is None else self.start

    def copy(self) -> Patch:
        """Return the patch with its own copy of the voxels, so that it keeps no volume in memory."""
        images = self.metadata.images.items()
        own: dict[str, Voxels] = {name: copy_box(self.voxels[name], self.corner, image.shape) for name, image in images}
        return Patch(self.subject, self.metadata, own, self.start, reshaped=self.reshaped)

    def tensors(self) -> dict[str, torch.Tensor]:
        """Return each image's voxels. Do not change them, since they may be views."""
        images = self.metadata.images.items()
        return {name: tensor_of(self.voxels[name], self.corner, image.shape) for name, image in images}
