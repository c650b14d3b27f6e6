"""An endless stream of batches for nnU-Net's trainer, made ahead by workers."""

from __future__ import annotations

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from patchq.core import system
from patchq.nnunet.batches import BatchMaker
from patchq.serving.batches.allocation import ReusedBytes, in_bytes, pinned_for
from patchq.workers.pool import Pool, Ticket, WorkerOptions

_AHEAD = 2  # Batches for each worker.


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
        self.generator = self.data_loader = maker.placer  # nnU-Net's loaders have one of these two names for it.
        self.num_processes = workers if system.HAS_WORKERS else 0
        self._allocate = pinned_for(device) if device.type == "cuda" else in_bytes(ReusedBytes().allocate)
        self._pool: Pool | None = None
        self._tickets: deque[Ticket] = deque()
        self._helper, self._early = ThreadPoolExecutor(1, "patchq-batches"), deque[Future[list[torch.Tensor]]]()
        self._dispatch()

    def __iter__(self) -> BatchStream:
        return self

    def __next__(self) -> dict[str, Any]:
        if self.position != self._positions[self._number]:  # Another stream has served the batches that wait here.
            self.close()
            self.position = self._positions[self._number]
        first = self.position + self._first_row
        try:
            data, *targets = self._received() if self.num_processes else map(torch.from_numpy, self.maker.make(first))
        except BaseException:
            self.close()
            raise
        self.position = self._positions[self._number] = self.position + self._job_size
        self._dispatch()
        target = targets[0] if self.maker.pipeline.scales is None else targets
        return {"data": data, "target": target, "keys": np.array(self.maker.keys(first))}

    def close(self) -> None:
        """End the workers. The next batch starts them again."""
        while self._early:
            self._early.pop().exception()
        if self._pool is not None:
            self._pool.close()
        self._pool, self._tickets = None, deque()

    _finish = close  # Trainers call this before they make new loaders.

    def _dispatch(self) -> None:
        """Keep the workers busy. If the next batch is ready, fetch it while the trainer works on this one."""
        if not self.num_processes:
            return
        pool = self._pool = self._pool or Pool(self.maker, self.num_processes, WorkerOptions())
        pool.poll(block=False)
        while (waiting := len(self._tickets)) < (most := _AHEAD * self.num_processes):
            position = self.position + waiting * self._job_size
            request = position + self._first_row, position // self._job_size % most
            self._tickets.append(pool.submit(min(range(self.num_processes), key=pool.backlog), request))
        if self._tickets[0].done and not self._early:
            self._early.append(self._helper.submit(self._fetched, self._tickets[0]))

    def _received(self) -> list[torch.Tensor]:
        self._dispatch()
        assert self._pool is not None
        self._pool.wait_for(ticket := self._tickets.popleft())
        return self._early.pop().result() if self._early else self._fetched(ticket)

    def _fetched(self, ticket: Ticket) -> list[torch.Tensor]:
        assert self._pool is not None
        arrays = ticket.result()
        outputs = self._allocate([(array.shape, getattr(torch, array.dtype.name)) for array in arrays])
        for array, output in zip(arrays, outputs, strict=True):
            self._pool.slots.take(array, output.bits)
        return [output.tensor for output in outputs]
