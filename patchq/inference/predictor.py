"""Predict one scan, within the memory that is available."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from patchq.errors import SubjectError, error_like
from patchq.inference.network import Network
from patchq.inference.outputs import Labels, Logits, OutputKind
from patchq.inference.regrid import regridded
from patchq.inference.scans import Scan
from patchq.inference.slab import Slab, blended, slab_shape
from patchq.inference.windows import Window, Windows
from patchq.launchers import ranks_on_node
from patchq.machine import memory_limit, pretty_size
from patchq.voxels import Triple, dimensions

ProgressCallback = Callable[[float], None]
"""A function that is called with the share of a scan's windows that are done."""


@dataclass(frozen=True)
class Predictor:
    """Predicts scans with one network and one set of window settings."""

    network: Network
    size: Triple
    overlap: float
    gives_labels: bool

    def predict(self, scan: Scan, progress: ProgressCallback) -> torch.Tensor:
        """Return the result on the scan's original grid. The slab is on the network's device if it fits there."""
        with self.network.evaluating():
            if self.network.device.type != "cpu":
                try:
                    return self._predict(scan, self.network.device, progress)
                except torch.cuda.OutOfMemoryError:
                    logging.getLogger("patchq").warning(
                        "%s is out of memory. Blending on the CPU.", self.network.device
                    )
            return self._predict(scan, torch.device("cpu"), progress)

    def _predict(self, scan: Scan, device: torch.device, progress: ProgressCallback) -> torch.Tensor:
        windows = Windows(scan.grid.shape, self.size, self.overlap)
        batch = min(self.network.batch_size, len(windows)) * scan.voxels.shape[0] * math.prod(self.size)
        _require_room(scan, batch, Labels(1))
        results = self.network.results(scan.voxels, windows)
        first = [next(results)]  # Only a call tells how many classes there are.
        classes = len(first[0][1])
        output, shape = (Labels if self.gives_labels else Logits)(classes), slab_shape(windows, classes)
        _require_room(scan, batch + math.prod(shape) * (device.type == "cpu"), output)

        def counted() -> Iterator[tuple[Window, torch.Tensor]]:
            for done in range(len(windows)):
                yield first.pop() if first else next(results)
                progress((done + 1) / len(windows))

        planes = blended(windows, counted(), Slab(shape, windows.axis, device))
        return regridded(planes, scan.grid, scan.original, output)


def _require_room(scan: Scan, floats: int, output: OutputKind) -> None:
    """Refuse a scan whose input, result and `floats` for blending exceed this rank's share of the node's memory."""
    blending, result = 4 * floats, output.background.nbytes * math.prod(scan.original.shape)
    needed = blending + result + math.prod(scan.voxels.shape) * scan.voxels.dtype.itemsize
    if needed > (room := memory_limit() // ranks_on_node()):
        smaller = "Use a smaller patch_size or batch_size, or a coarser Resample."
        fix = smaller if blending > result else 'Use output="labels".'
        raise error_like(
            SubjectError,
            MemoryError,
            f"Predicting its {dimensions(scan.grid.shape)} voxels needs {pretty_size(needed)}, of which "
            f"{pretty_size(blending)} is for blending and {pretty_size(result)} for the result. This rank has "
            f"{pretty_size(room)}. {fix}",
        )
