"""Make the batches of nnU-Net's trainer. Each batch is a function of the seed and its position."""

from __future__ import annotations

import functools
import warnings
from typing import Any, NamedTuple

import numpy as np
import torch

from patchq.core.errors import SubjectError, naming_subject
from patchq.core.isolation.generators import GeneratorFinder
from patchq.core.isolation.scope import isolated
from patchq.core.voxels import Array
from patchq.nnunet.insides import Cases
from patchq.nnunet.training.pipeline import Pipeline
from patchq.nnunet.training.sample import IMAGE, LABEL, BoxReader, Sample
from patchq.plan.shuffle import key_of, permutation
from patchq.serving.batches.allocation import ReusedBytes, in_bytes
from patchq.workers.ordered_map import Put, Task

_Layouts = list[tuple[tuple[int, ...], torch.dtype]]


class Batch(NamedTuple):
    """One batch. On its way from a worker, its arrays lie in shared memory."""

    arrays: list[Any]
    """The data, and then the targets."""
    keys: list[str]
    has_target_list: bool


class BatchMaker(Task):
    """Makes batches from nnU-Net's preprocessed cases. A *position* counts the patches of the whole job."""

    def __init__(self, loader: Any, seed: int) -> None:
        """`loader` is nnU-Net's own. It gives the cases and the pipeline, and decides where each patch lies."""
        self.loader, self.seed = loader, seed
        self.cases, self.pipeline = Cases(loader), Pipeline(loader.transforms)
        self._generators = GeneratorFinder("transforms", loader.transforms).find(doubts := list[str]())
        for doubt in doubts:
            warnings.warn(doubt, stacklevel=1)
        self._reader, self._allocate = BoxReader(), in_bytes(ReusedBytes().allocate)
        self._layouts: _Layouts = []
        """The shapes and dtypes of the latest patch."""

    def __reduce__(self) -> tuple[Any, ...]:
        return BatchMaker, (self.loader, self.seed)

    def keys(self, position: int) -> list[str]:
        """Return the cases of the batch that begins here. Each case comes once before any comes again."""
        names = self.cases.names
        turns = (divmod(position + row, len(names)) for row in range(self.loader.batch_size))
        return [names[_order(len(names), self.seed, cycle)[at]] for cycle, at in turns]

    def make(self, position: int) -> Batch:
        keys, arrays = self.keys(position), self._new_arrays()
        with isolated(np.random.SeedSequence(self.seed, spawn_key=(position,)), self._generators), torch.no_grad():
            for row, key in enumerate(keys):
                with naming_subject(functools.partial(self._name_of, [key])):
                    rows = {name: array[row] for name, array in zip((IMAGE, LABEL), arrays, strict=False)}
                    data = self._patch(key, row, rows)
                    has_list = isinstance(data[LABEL], list)
                    made = [data[IMAGE].float(), *(data[LABEL] if has_list else [data[LABEL]])]
                    if (layouts := [(one.shape, one.dtype) for one in made]) != self._layouts:
                        arrays = self._with_layouts(layouts, row)
                    # The first target comes last, since the others may be views of its row.
                    for array, tensor in zip(arrays[::-1], made[::-1], strict=True):
                        array[row] = tensor.numpy()
        return Batch(arrays, keys, has_list)

    def _patch(self, key: str, row: int, rows: dict[str, Array]) -> dict[str, Any]:
        scan, labels, around = self.cases.placed(key, row)
        self.pipeline.run(sample := Sample(scan, labels, around, self.loader.patch_size_was_2d, self._reader, rows))
        return sample.data

    def _with_layouts(self, layouts: _Layouts, row: int) -> list[Array]:
        if row:
            raise SubjectError(
                f"The pipeline made {layouts} of it, and {self._layouts} of the case before it in the batch. "
                "Make every patch of a batch have the same shapes and dtypes."
            )
        self._layouts = layouts
        return self._new_arrays()

    def _new_arrays(self) -> list[Array]:
        batch = [((self.loader.batch_size, *shape), dtype) for shape, dtype in self._layouts]
        return [one.bits for one in self._allocate(batch)]

    def _name_of(self, keys: list[str]) -> str:
        return f"Case {' or '.join(dict.fromkeys(keys))} in {self.cases.folder}"

    def sent(self, batch: Batch, put: Put) -> Batch:
        return batch._replace(arrays=list(put(batch.arrays)))

    def name(self, position: int) -> str:
        return self._name_of(self.keys(position))

    def user_objects(self) -> list[tuple[str, Any]]:
        steps = getattr(self.loader.transforms, "transforms", [self.loader.transforms])
        return [(type(one).__name__, one) for one in (*steps, self.cases.dataset)]


@functools.lru_cache(maxsize=8)
def _order(count: int, seed: int, cycle: int) -> list[int]:
    return list(permutation(count, key_of(seed, cycle)).tolist())
