"""Make the batches of nnU-Net's trainer. Each batch is a function of the seed and its position."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from patchq.core.errors import naming_subject
from patchq.core.isolation.scope import isolated
from patchq.core.voxels import ORIGIN, Array, Box
from patchq.nnunet.draws import Draw, draw
from patchq.nnunet.intensity import change_intensities, nearest_indices
from patchq.nnunet.pipelines import Pipeline
from patchq.nnunet.spatial import Cut
from patchq.plan.shuffle import key_of, permuted
from patchq.serving.batches.allocation import ReusedBytes, in_bytes
from patchq.workers.ordered_map import Put, Task
from patchq.workers.slots import InSlot

_OUTSIDE = -1  # nnU-Net's label for voxels outside the scan.


@dataclass(frozen=True)
class BatchMaker(Task):
    """Makes batches from nnU-Net's preprocessed cases. A *position* counts the patches of the whole job."""

    dataset: Any
    placer: Any
    """nnU-Net's own loader. It decides only which rows are foreground, and where each patch lies."""
    pipeline: Pipeline
    seed: int
    _memory: dict[str, ReusedBytes] = field(default_factory=lambda: defaultdict(ReusedBytes))
    _box: list[Array] = field(default_factory=lambda: [np.empty(0, np.uint8)])
    """Memory is used again, since the system takes as long to clear new memory as a box takes to unpack into it."""

    def keys(self, position: int) -> list[str]:
        """Return the cases of the batch that begins here. Each case comes once before any comes again."""
        names = self.dataset.identifiers
        turns = (divmod(position + row, len(names)) for row in range(self.placer.batch_size))
        return [names[permuted(np.array([at]), len(names), key_of(self.seed, cycle))[0]] for cycle, at in turns]

    def make(self, position: int) -> list[Array]:
        """Return a batch's data, and then its targets."""
        rows, size, data = self.placer.batch_size, tuple(map(int, self.placer.final_patch_size)), None
        labels = self._reused("labels", (rows, 1, *size), torch.int16)
        for row, key in enumerate(self.keys(position)):
            seeds = np.random.SeedSequence(self.seed, spawn_key=(position + row,))
            with naming_subject(functools.partial(self._name_of, [key])), isolated(seeds):
                scan, label, _, properties = self.dataset.load_case(key)
                is_foreground = self.placer.get_do_oversample(row)
                ends = self.placer.get_bbox(scan.shape[1:], is_foreground, properties["class_locations"])
                del properties  # With a hundred classes, they are larger than the patch.
                data = self._reused("data", (rows, scan.shape[0], *size), torch.float32) if data is None else data
                random = np.random.default_rng(seeds.spawn(1)[0])
                self._fill(data[row], labels[row], scan, label, Box.between(*ends), random)
        assert data is not None
        arrays = [data, *self._targets(torch.from_numpy(labels).clamp_(min=0).numpy())]
        return [array[:, :, 0] for array in arrays] if self.placer.patch_size_was_2d else arrays

    def _reused(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Array:
        return in_bytes(self._memory[name].allocate)([(shape, dtype)])[0].bits

    def _read(self, array: Any, box: Box) -> Array:
        """Return a box of a case. The next call may overwrite it."""
        if not hasattr(array, "read_into"):  # NumPy's arrays lack it, and so do those of an older Blosc2.
            return np.asarray(array[box.slices])
        if len(self._box[0]) < (size := array.shape[0] * math.prod(box.size) * array.dtype.itemsize):
            self._box[0] = np.empty(size, np.uint8)
        array.read_into(out := np.ndarray((array.shape[0], *box.size), array.dtype, self._box[0]), box.slices)
        return out

    def _fill(self, data: Array, labels: Array, scan: Any, label: Any, around: Box, random: Any) -> None:
        """Make one patch. As in nnU-Net, it sees nothing beyond the box `around`."""
        recipe = self.pipeline.recipe
        drawn = Draw(None, (), []) if recipe is None else draw(random, recipe, len(data))
        cut = Cut.of(drawn, data.shape[1:], around, around.shared_with(Box(ORIGIN, scan.shape[1:])))
        cut.fill(data, functools.partial(self._read, scan))
        cut.fill(labels, lambda box: self._read(label, box).astype(np.int16, copy=False), _OUTSIDE)
        for channel, own in zip(data, drawn.channels, strict=False):
            change_intensities(channel, own, drawn.flips)
        for number in self.pipeline.masked_channels:
            np.copyto(data[number], 0, where=labels[0] < 0)

    def _targets(self, labels: Array) -> list[Array]:
        targets = []
        for scales in self.pipeline.scales or [1]:
            factors = [1, *np.broadcast_to(scales, 3 - self.placer.patch_size_was_2d).tolist()][-3:]
            target = labels if factors == [1, 1, 1] else np.ascontiguousarray(_thinned(labels, factors))
            if (regions := self.pipeline.regions) is not None:
                masks = [functools.reduce(np.logical_or, (target == value for value in values)) for values in regions]
                target = np.concatenate(masks, axis=1)
            targets.append(target)
        return targets

    def _name_of(self, keys: list[str]) -> str:
        return f"Case {' or '.join(dict.fromkeys(keys))} in {self.dataset.source_folder}"

    def sent(self, arrays: list[Array], put: Put) -> list[InSlot | Array]:
        return list(put(arrays))

    def name(self, position: int) -> str:
        return self._name_of(self.keys(position))

    def user_objects(self) -> list[tuple[str, Any]]:
        return [(type(self.dataset).__name__, self.dataset)]


def _thinned(labels: Array, factors: list[float]) -> Array:
    """Return the nearest voxels of a coarser grid. They are a view, if the grid's steps are even."""
    for axis, factor in enumerate(factors, 2):
        at = nearest_indices(length := labels.shape[axis], count := round(length * factor))
        labels = labels[(*[slice(None)] * axis, at if length % count else slice(at[0], None, length // count))]
    return labels
