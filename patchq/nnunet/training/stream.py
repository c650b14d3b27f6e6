"""An endless stream of batches for nnU-Net's trainer, made ahead by workers."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np
import torch

from patchq.nnunet.training.batches import Batch, BatchMaker
from patchq.serving.batches.allocation import Allocate, ReusedBytes, in_bytes, pinned_for
from patchq.workers.ordered_map import OrderedMap
from patchq.workers.pool import WorkerOptions
from patchq.workers.slots import Slots


class BatchStream:
    """Serves one rank's batches in order. Streams that share their `positions` continue each other."""

    def __init__(
        self,
        maker: BatchMaker,
        positions: list[int],
        number: int,
        rows: range,
        job_size: int,
        workers: int,
        device: torch.device,
    ) -> None:
        """Start the workers. This rank makes the `rows` of each batch, of which the whole job has `job_size`.

        `positions[number]` counts the patches that the whole job has been served.
        """
        self.maker, self._positions, self._number = maker, positions, number
        self.position, self._first_row, self._job_size = positions[number], rows.start, job_size
        self.generator = self.data_loader = maker.loader  # nnU-Net's loaders have one of these two names for it.
        self._workers = workers
        self._allocate = pinned_for(device) if device.type == "cuda" else in_bytes(ReusedBytes().allocate)
        self._batches: OrderedMap | None = self._start()
        self.num_processes = self._batches.workers

    def __iter__(self) -> BatchStream:
        return self

    def __next__(self) -> dict[str, Any]:
        if self.position != self._positions[self._number]:  # Another stream has served the batches that wait here.
            self.close()
            self.position = self._positions[self._number]
        self._batches = self._batches or self._start()
        try:
            made = next(self._batches).result()
        except BaseException:
            self.close()
            raise
        data, *targets = made.arrays if self.num_processes else map(torch.from_numpy, made.arrays)
        self.position = self._positions[self._number] = self.position + self._job_size
        return {"data": data, "target": targets if made.has_target_list else targets[0], "keys": np.array(made.keys)}

    def close(self) -> None:
        """End the workers. The next batch starts them again."""
        if self._batches is not None:
            self._batches.close()
        self._batches = None

    _finish = close  # Trainers call this before they make new loaders.

    def _start(self) -> OrderedMap:
        positions = itertools.count(self.position + self._first_row, self._job_size)
        receive = functools.partial(_received, self._allocate)
        return OrderedMap(self.maker, positions, self._workers, WorkerOptions(), ahead=2, receive=receive, early=True)


def _received(allocate: Allocate, batch: Batch, slots: Slots) -> Batch:
    outputs = allocate([(array.shape, getattr(torch, array.dtype.name)) for array in batch.arrays])
    for array, output in zip(batch.arrays, outputs, strict=True):
        slots.take(array, output.bits)
    return batch._replace(arrays=[output.tensor for output in outputs])
