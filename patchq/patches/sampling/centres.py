"""Draw patch centres with exactly the distributions of TorchIO's samplers, without a map of the whole volume.

A *rule* is how one kind of sampler places patches. It draws a centre in three steps: a *stratum* (such as a class), a
plane along the first axis, and a voxel in that plane. Only each plane's total weight is kept, so a draw reads at most
one plane. For an image that stays in its store, the totals of each plane's *bands* of rows are kept too.
"""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from patchq.core.errors import SubjectError, error_like
from patchq.core.records import Metadata
from patchq.core.voxels import Array, Box, Triple, Voxels, bits_of, contiguous, dimensions, values_in, values_of
from patchq.data.files.stores.array_reader import boxes_of, pieces_of

_BAND, _LISTED = 16384, 4096  # Voxels.


class Index(NamedTuple):
    """The totals that a rule needs from an image before it can draw."""

    strata: Array
    shares: Array
    """The running total of the strata's probabilities."""
    planes: Array
    """For each stratum, the running total of its planes' weights."""
    bands: Array = np.zeros((0, 5))
    """For a stored image, a sorted row for each band that has weight: stratum, plane, first row, rows and weight."""


@dataclass(frozen=True)
class Uniform:
    """The rule of `tio.UniformSampler` and of a `ForegroundSampler` with no foreground. It is the base of all rules."""

    size: Triple
    # A rule's repr names its index in the cache, and the index does not depend on these.
    pad_value: float | str | None = field(default=None, repr=False, kw_only=True)
    """The value that pads a volume that is smaller than the patch. It is None if such a volume is refused."""
    pad_label: int = field(default=0, repr=False, kw_only=True)
    """The value that pads the label maps of such a volume."""

    def warnings_for(self, metadata: Metadata) -> list[str]:
        """Return the warnings about how this rule treats a volume with this metadata."""
        return []

    def anywhere(self, shape: Sequence[int], draws: Sequence[float]) -> Triple:
        i, j, k = (
            int(draw * (n - p + 1)) if n >= p else -((p - n) // 2)
            for n, p, draw in zip(shape, self.size, draws[:3], strict=True)
        )
        return i, j, k


@dataclass(frozen=True)
class OnGrid(Uniform):
    """The rule of `tio.GridSampler`, which draws nothing."""

    overlap: Triple


@dataclass(frozen=True)
class Weighted(Uniform):
    """The rule of `tio.WeightedSampler`, and the base of the rules that look at an image."""

    name: str | None

    def for_subject(self, metadata: Metadata) -> Weighted:
        """Return the rule as it applies to one subject."""
        return self

    def image_name(self, metadata: Metadata) -> str:
        """Return the name of the image that decides where the patches lie."""
        images = metadata.images
        if self.name is None:
            if labels := metadata.labels:
                return labels[0]
            raise SubjectError(f"It has no label map for the sampler, only {list(images)}. Add a tio.LabelMap.")
        if self.name not in images:
            message = f"The sampler needs the image {self.name!r}, and it has only {list(images)}."
            raise error_like(SubjectError, KeyError, message)
        return self.name

    def index(self, data: torch.Tensor) -> Index:
        self._validate(data)
        return self._index_of(self._tally(values_of(contiguous(data[self._centres(data.shape).slices]))))

    def index_in_pieces(self, image: Voxels) -> Index:
        """Return the index of an image that is too large to hold. It gives the same draws as `index` does."""
        centres, boxes = self._centres(image.shape), boxes_of(image)
        weights: dict[tuple[float, int, int], Array] = defaultdict(lambda: np.zeros(centres.size[0]))
        of_zeros: dict[torch.Size, dict[float, Array]] = {}
        for box, piece in zip(boxes, pieces_of(image, boxes), strict=True):
            if has_values := np.count_nonzero(bits_of(piece)):
                self._validate(piece)
            if (part := box.shared_with(centres)) is None:
                continue
            piece = piece[part.relative_to(box).slices]
            if has_values or piece.shape not in of_zeros:
                tally = self._tally(values_of(piece))
            tally = tally if has_values else of_zeros.setdefault(piece.shape, tally)
            (plane, row, _), (planes, rows, _) = part.relative_to(centres)
            for stratum, totals in tally.items():
                if totals.any():
                    weights[stratum, row, rows][plane : plane + planes] += totals
        by_plane: dict[float, Array] = defaultdict(lambda: np.zeros(centres.size[0]))
        bands = [Index._field_defaults["bands"]]
        for (stratum, row, rows), totals in weights.items():
            by_plane[stratum] += totals
            used = totals.nonzero()[0]
            bands.append(np.stack(np.broadcast_arrays(stratum, used, row, rows, totals[used]), axis=1))
        table = np.concatenate(bands)
        return self._index_of(by_plane)._replace(bands=table[np.lexsort(table.T[2::-1])])

    def _index_of(self, totals: Mapping[float, Array]) -> Index:
        shares = {key: n for key, n in self._shares(totals).items() if n > 0 and key in totals and totals[key].any()}
        if not shares:
            return self._empty()
        planes = np.cumsum([totals[stratum] for stratum in shares], 1, dtype=float)
        return Index(np.array(list(shares), float), np.cumsum(list(shares.values()), dtype=float), planes)

    def narrowed(self, index: Index, metadata: Metadata) -> Index:
        """Return the index to draw from. Settings that act only here can share one stored index in the cache."""
        return index

    def place(self, image: Voxels, index: Index, draws: Sequence[float]) -> Triple:
        """Return a patch's start. It equals the centre's index in the image without its borders."""
        return self._voxel(image, index, draws)

    def _voxel(self, image: Voxels, index: Index, draws: Sequence[float]) -> Triple:
        stratum = _pick(index.shares, draws[0])
        plane = _pick(index.planes[stratum], draws[1])
        (i, j, k), (_, height, depth) = self._centres(image.shape)
        totals, value = index.planes[stratum], index.strata[stratum].item()
        total, first, draw = totals[plane] - (totals[plane - 1] if plane else 0), 0, draws[2]
        before, weight = 0, total
        if len(index.bands):
            ends = (
                bisect.bisect_left(index.bands, (value, n), key=lambda row: tuple(row[:2])) for n in (plane, plane + 1)
            )
            bands = index.bands[slice(*ends)]
            band = _pick(running := bands[:, 4].cumsum(), draws[2])
            first, height, weight = int(bands[band, 2]), int(bands[band, 3]), bands[band, 4]
            before = running[band] - weight
            draw = max(0, draws[2] * running[-1] - before) / weight
        rows = values_in(image, (i + plane, j + first, k), (1, height, depth))[:, 0]
        if self._weights(rows[:, :0], value).dtype == bool:
            voxel = self._nth_voxel(rows, value, int(draws[2] * int(total)) - int(before), int(weight))
        else:
            voxel = _pick(np.cumsum(self._weights(rows, value), dtype=float), draw)
        row, column = divmod(voxel, rows.shape[2])
        return plane, first + row, column

    def _nth_voxel(self, rows: Array, stratum: float, n: int, count: int) -> int:
        """Return the flat index of the nth of a plane's `count` voxels in a stratum.

        It searches from the nearer end.
        """
        height, depth = rows.shape[1:]
        band, backwards = max(1, _BAND // depth), 2 * n > count
        firsts = range(0, height, band)
        to_pass = count - 1 - n if backwards else n
        for first in reversed(firsts) if backwards else firsts:
            mask = self._weights(rows[:, first : first + band], stratum).ravel()
            if to_pass < (here := int(np.count_nonzero(mask))):
                return first * int(depth) + _nth_true(mask, here - 1 - to_pass if backwards else to_pass)
            to_pass -= here
        raise SubjectError(
            "Its label changed while patches were being placed. Copy it before changing it in place. If it is a Zarr "
            "store that was rewritten in part, touch the store's folder."
        )

    def _centres(self, shape: Sequence[int]) -> Box:
        """Return the box where a patch's centre may lie, in an image of this (C, W, H, D) shape."""
        (_, width, height, depth), (p, q, r) = shape, self.size
        return Box((p // 2, q // 2, r // 2), (width - p + 1, height - q + 1, depth - r + 1))

    def _validate(self, data: torch.Tensor) -> None:
        low, high = (float(bound) for bound in torch.aminmax(data))
        if low < 0 or not math.isfinite(low + high):
            problem = "negative values" if low < 0 else "NaN or infinite values"
            message = f"The probability map {self.name!r} has {problem}. Replace them with 0."
            raise error_like(SubjectError, ValueError, message)

    def _tally(self, data: Array) -> dict[float, Array]:
        """Return the weights of each stratum's planes."""
        return {0: self._totals(data, 0)}

    def _shares(self, totals: Mapping[float, Array]) -> Mapping[float, float]:
        """Return the strata that may be drawn, in order, with their shares."""
        return {0: 1}

    def _weights(self, plane: Array, stratum: float) -> Array:
        return np.asarray(plane[0])

    def _totals(self, data: Array, stratum: float) -> Array:
        planes = (self._weights(data[:, i], stratum) for i in range(data.shape[1]))
        return np.array([np.count_nonzero(w) if w.dtype == bool else w.sum(dtype=float) for w in planes])

    def _empty(self) -> Index:
        raise SubjectError(
            f"The {'label map' if self.name is None else f'image {self.name!r}'} is empty wherever a "
            f"{dimensions(self.size)} patch can be centred. Use patchq.ForegroundSampler, which reaches the border "
            f"and allows empty labels, or add tio.Pad({tuple(p // 2 for p in self.size)}) to the transform."
        )


@dataclass(frozen=True)
class Labelled(Weighted):
    """The rule of `tio.LabelSampler` without `label_probabilities`."""

    def _validate(self, data: torch.Tensor) -> None:
        pass

    def _weights(self, plane: Array, stratum: float) -> Array:
        return np.asarray(plane[0] > 0)


@dataclass(frozen=True)
class ByClass(Weighted):
    """The rule of `tio.LabelSampler` with `label_probabilities`, whose keys are channels if there are several."""

    probabilities: Mapping[float, float]

    def _validate(self, data: torch.Tensor) -> None:
        if len(data) > 1:
            if outside := [key for key in self.probabilities if not -len(data) <= key < len(data)]:
                message = f"label_probabilities names channel {outside[0]}, and the label has {len(data)}."
                raise error_like(SubjectError, IndexError, message)
            super()._validate(data)

    def _tally(self, data: Array) -> dict[float, Array]:
        return {key: self._totals(data, key) for key in self.probabilities}

    def _shares(self, totals: Mapping[float, Array]) -> Mapping[float, float]:
        return self.probabilities

    def _weights(self, plane: Array, stratum: float) -> Array:
        return np.asarray(plane[int(stratum)] if len(plane) > 1 else plane[0] == exactly(stratum))


def exactly(label: float) -> float:
    """Return a whole label as an int, which NumPy can compare without converting the plane to floats."""
    return int(label) if label == int(label) else label


def _pick(running_total: Array, draw: float) -> int:
    """Return the item that a draw falls on. It is never an item of weight 0, even if the product rounds up."""
    total = float(running_total[-1])
    return int(running_total.searchsorted(min(draw * total, math.nextafter(total, 0)), side="right"))


def _nth_true(mask: Array, rank: int) -> int:
    """Return the index of a mask's nth True. The mask is halved first, as counting is much faster than listing."""
    offset = 0
    while len(mask) > _LISTED:
        half = len(mask) // 2
        if rank < (before := int(np.count_nonzero(mask[:half]))):
            mask = mask[:half]
        else:
            mask, rank, offset = mask[half:], rank - before, offset + half
    return offset + int(mask.nonzero()[0][rank])
