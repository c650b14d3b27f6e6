"""Steps that have been drawn and not yet computed, so that they can be computed only where the patches lie."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from patchq.core.voxels import ORIGIN, Array, Box, Triple, bits_of, contiguous, flipped
from patchq.transforms.kernels.mapping import SpatialMapping

Timer = Callable[[str], AbstractContextManager[object]]
"""A function that returns a context manager, which adds its block's time to the step with the given name."""

_SMALLEST_BOX = 1 << 15  # Voxels. A smaller box takes about as long, for the calls that it makes.


class Operation(NamedTuple):
    """A step whose result in a box comes from the same box of its input, or from its mirror image."""

    step: str
    run: Callable[[torch.Tensor, Box], torch.Tensor]
    """The function that returns the new voxels. It does not change its input."""
    flips: tuple[int, ...] = ()


class Warp(NamedTuple):
    """A resampling of one image."""

    step: str
    mapping: SpatialMapping
    interpolation: str
    pads: Sequence[float]
    """Each channel's value outside the volume."""
    flips: tuple[int, ...]
    """The axes along which the source is read backwards."""


@dataclass(frozen=True, eq=False)
class Deferred:
    """An image's voxels before they are computed: a source, at most one resampling, and the operations after it."""

    source: torch.Tensor
    shape: tuple[int, ...]
    dtype: torch.dtype
    warp: Warp | None = None
    operations: tuple[Operation, ...] = ()

    @classmethod
    def of(cls, data: torch.Tensor) -> Deferred:
        return cls(data, tuple(data.shape), data.dtype)

    @property
    def whole(self) -> Box:
        _, width, height, depth = self.shape
        return Box(ORIGIN, (width, height, depth))

    def then(self, operation: Operation, dtype: torch.dtype | None = None, channels: int | None = None) -> Deferred:
        """Return these voxels after one more operation, which may change their dtype or their number of channels."""
        shape, operations = (channels or self.shape[0], *self.shape[1:]), (*self.operations, operation)
        return replace(self, shape=shape, dtype=dtype or self.dtype, operations=operations)

    def flip(self, step: str, axes: Sequence[int]) -> Deferred:
        return self.then(Operation(step, lambda data, _: flipped(data, axes), tuple(axes)))

    def only_flips(self) -> tuple[int, ...] | None:
        """Return the axes along which the source is flipped, or None if anything else is done to it."""
        if self.warp is not None or not all(operation.flips for operation in self.operations):
            return None
        return tuple(axis for axis in range(3) if sum(axis in operation.flips for operation in self.operations) % 2)

    def read(self, start: Triple, out: Array) -> None:
        _, width, height, depth = out.shape
        (data,) = computed({"": self}, Box(start, (width, height, depth)), nullcontext).values()
        out[...] = bits_of(data)


class PatchDemand(NamedTuple):
    """The size and the number of the patches that a visit will cut from its volume."""

    size: Triple
    patches: int
    follows_an_image: bool = False
    """Whether the sampler looks at all of an image to place them."""

    def whole_images(self, images: dict[str, Deferred], needed: Collection[str] = ()) -> list[str]:
        """Return the images to compute whole, with those that are `needed` whole. The others are cheaper in boxes."""
        if not any(name in images for name in needed):
            return [name for name, image in images.items() if self._share_of(image) >= 1]
        # Together they share their coordinates, which are about half of a resampling.
        return [name for name, image in images.items() if name in needed or self._share_of(image) >= 0.5]

    def _share_of(self, image: Deferred) -> float:
        if any(p > n for p, n in zip(self.size, image.whole.size, strict=True)):
            return math.inf
        return self.patches * max(math.prod(self.size), _SMALLEST_BOX) / math.prod(image.whole.size)


def computed(images: dict[str, Deferred], box: Box | None, timed: Timer) -> dict[str, torch.Tensor]:
    """Compute each image's voxels in `box`, or all its voxels. Images with the same mapping share their coordinates."""
    boxes = {name: _boxes_of(image, box or image.whole) for name, image in images.items()}
    results, groups = {}, defaultdict(list)
    for name, image in images.items():
        if image.warp is None:
            results[name] = contiguous(image.source[boxes[name][0].slices])
        else:
            groups[image.warp.step, image.warp.mapping, image.warp.flips, boxes[name][0]].append(name)
    for (step, *_, first), names in groups.items():
        with timed(step):
            results.update(zip(names, _warped([images[name] for name in names], first), strict=True))
    for name, image in images.items():
        for operation, within in zip(image.operations, boxes[name][1:], strict=True):
            with timed(operation.step):
                results[name] = operation.run(results[name], within)
    return results


def _boxes_of(image: Deferred, box: Box) -> list[Box]:
    """Return where the voxels that end up in `box` lie before the operations, and after each operation."""
    boxes = [box]
    for operation in reversed(image.operations):
        boxes.insert(0, boxes[0].mirrored(operation.flips, image.whole.size))
    return boxes


def _warped(images: Sequence[Deferred], box: Box) -> list[torch.Tensor]:
    # Imported here, because Numba takes a second to import.
    from patchq.transforms.kernels.resample import WarpSource, resample

    warps = [image.warp for image in images if image.warp is not None]
    pairs = zip(images, warps, strict=True)
    sources = [WarpSource(image.source.numpy(), warp.interpolation, warp.pads.__getitem__) for image, warp in pairs]
    return resample(warps[0].mapping, sources, box, warps[0].flips)
