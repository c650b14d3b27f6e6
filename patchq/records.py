"""What volumes and patches are inside the pipeline. The adapter turns them into TorchIO's objects and back."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from patchq.voxels import ORIGIN, Array, Triple, Voxels, copy_box, tensor_of


@dataclass(frozen=True, eq=False)
class ImageMetadata:
    """All of an image but its voxels. Only the adapter looks into `kind`, `items` and `attributes`."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    affine: Array
    is_label: bool
    kind: type
    items: dict[Any, Any]
    attributes: dict[str, Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class Metadata:
    """All of a subject but its voxels. It is shared, so nothing in it is ever changed."""

    kind: type
    items: dict[Any, Any]
    """The subject's items in order, with an `ImageMetadata` for each image."""
    attributes: dict[str, Any]
    history: list[Any]
    cut_from: tuple[int, ...] | None = None
    """The volume's spatial shape, if this describes every crop of one size. A start tells them apart."""
    images: dict[str, ImageMetadata] = field(init=False)

    def __post_init__(self) -> None:
        images = {name: value for name, value in self.items.items() if isinstance(value, ImageMetadata)}
        object.__setattr__(self, "images", images)

    @property
    def nbytes(self) -> int:
        """The size of the voxels that it describes."""
        return sum(image.nbytes for image in self.images.values())


class Grid(NamedTuple):
    """Where an image's voxels lie in the world."""

    shape: Triple
    affine: Array


class Volume(NamedTuple):
    """A loaded and transformed subject."""

    metadata: Metadata
    voxels: dict[str, Voxels]


class Patch(NamedTuple):
    """One patch on its way to a batch."""

    subject: int
    """The dataset index."""
    metadata: Metadata
    voxels: dict[str, Voxels]
    start: Triple | None = None
    """Where a plain crop lies in its volume. None for what a user's sampler or transform made."""
    is_cut: bool = True
    """False while `voxels` are still the whole volume's."""
    reshaped: tuple[str, ...] = ()
    """The images that the patch transform has added, removed or given another shape."""

    @property
    def corner(self) -> Triple:
        """Where the patch starts in `voxels`."""
        return ORIGIN if self.is_cut or self.start is None else self.start

    def copy(self) -> Patch:
        """The same patch with voxels of its own, which keep no volume in memory."""
        images = self.metadata.images.items()
        own: dict[str, Voxels] = {name: copy_box(self.voxels[name], self.corner, image.shape) for name, image in images}
        return Patch(self.subject, self.metadata, own, self.start, reshaped=self.reshaped)

    def tensors(self) -> dict[str, torch.Tensor]:
        """Each image's voxels, to read and not to change."""
        images = self.metadata.images.items()
        return {name: tensor_of(self.voxels[name], self.corner, image.shape) for name, image in images}
