"""Make the batches of nnU-Net's trainer. Each batch is a function of the seed and its position."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from patchq.chain.background.pickling import with_traceback
from patchq.errors import SubjectError, naming_subject
from patchq.isolation.scope import isolated
from patchq.nnunet.draws import Draw, draw
from patchq.nnunet.intensity import change_intensities, nearest_indices
from patchq.nnunet.pipelines import Pipeline
from patchq.nnunet.spatial import Cut
from patchq.plan.shuffle import key_of, permuted
from patchq.voxels import ORIGIN, Array, Box, Layout
from patchq.workers.slots import SLOT_SIZE, Slots

_OUTSIDE = -1  # nnU-Net's label for voxels outside the scan.


@dataclass(frozen=True)
class BatchMaker:
    """Makes batches from nnU-Net's preprocessed cases. A *position* counts the patches of the whole job."""

    dataset: Any
    placer: Any
    """nnU-Net's own loader. It decides only which rows are foreground, and where each patch lies."""
    pipeline: Pipeline
    seed: int

    def keys(self, position: int) -> list[str]:
        """Return the cases of the batch that begins here. Each case comes once before any comes again."""
        names = self.dataset.identifiers
        turns = (divmod(position + row, len(names)) for row in range(self.placer.batch_size))
        return [names[permuted(np.array([at]), len(names), key_of(self.seed, cycle))[0]] for cycle, at in turns]

    def make(self, position: int) -> list[Array]:
        """Return a batch's data, and then its targets."""
        size, data = tuple(map(int, self.placer.final_patch_size)), None
        labels = np.empty((self.placer.batch_size, 1, *size), np.int16)
        for row, key in enumerate(self.keys(position)):
            seeds = np.random.SeedSequence(self.seed, spawn_key=(position + row,))
            with naming_subject(functools.partial(self._name_of, [key])), isolated(seeds):
                scan, label, _, properties = self.dataset.load_case(key)
                low, high = self.placer.get_bbox(
                    scan.shape[1:], self.placer.get_do_oversample(row), properties["class_locations"]
                )
                del properties
                data = np.empty((len(labels), scan.shape[0], *size), np.float32) if data is None else data
                around = Box.between(low, high)
                self._fill(data[row], labels[row], scan, label, around, np.random.default_rng(seeds.spawn(1)[0]))
        assert data is not None
        arrays = [data, *self._targets(np.maximum(labels, 0, out=labels))]
        return [array[:, :, 0] for array in arrays] if self.placer.patch_size_was_2d else arrays

    def _fill(self, data: Array, labels: Array, scan: Any, label: Any, around: Box, random: Any) -> None:
        """Make one patch. As in nnU-Net, it sees nothing beyond the box `around`."""
        recipe = self.pipeline.recipe
        drawn = Draw(None, (), []) if recipe is None else draw(random, recipe, len(data))
        cut = Cut.of(drawn, data.shape[1:], around, around.shared_with(Box(ORIGIN, scan.shape[1:])))
        cut.fill(data, lambda box: np.asarray(scan[box.slices]))
        cut.fill(labels, lambda box: np.asarray(label[box.slices], np.int16), _OUTSIDE)
        for channel, own in zip(data, drawn.channels, strict=False):
            change_intensities(channel, own, drawn.flips)
        for number in self.pipeline.masked_channels:
            np.copyto(data[number], 0, where=labels[0] < 0)

    def _targets(self, labels: Array) -> list[Array]:
        targets = []
        for scales in self.pipeline.scales or [1]:
            target, factors = labels, np.broadcast_to(scales, 3 - self.placer.patch_size_was_2d).tolist()
            for axis, factor in enumerate(factors, 5 - len(factors)):
                if factor != 1:
                    target = target.take(nearest_indices(n := target.shape[axis], round(n * factor)), axis)
            if (regions := self.pipeline.regions) is not None:
                masks = [functools.reduce(np.logical_or, (target == value for value in values)) for values in regions]
                target = np.concatenate(masks, axis=1)
            targets.append(target)
        return targets

    def _name_of(self, keys: list[str]) -> str:
        return f"Case {' or '.join(dict.fromkeys(keys))} in {self.dataset.source_folder}"

    # The methods of a pool's handler.

    def run(self, request: tuple[int, int], slots: Slots, cancelled: Callable[[], bool]) -> Any:
        """Make a batch in a worker. Return the error, or each array's layout in the slot, or else the arrays."""
        position, slot = request
        try:
            arrays = self.make(position)
        except SubjectError as error:
            return with_traceback(error, SubjectError)
        offset, layouts = slot * SLOT_SIZE, list[Layout]()
        try:
            for array in arrays:
                slots.write(offset, array)
                offset += array.nbytes
                layouts.append((array.shape, torch.from_numpy(array).dtype))
        except OSError:  # A limit on the size of files covers shared memory too, and not the pipe.
            return arrays
        return layouts

    def name(self, request: tuple[int, int]) -> str:
        return self._name_of(self.keys(request[0]))

    def user_objects(self) -> list[tuple[str, Any]]:
        return [(type(self.dataset).__name__, self.dataset)]
