"""Predict one scan, within the memory that is available."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from patchq.core.errors import SubjectError, error_like
from patchq.core.launchers import ranks_on_node
from patchq.core.machine import memory_for_one_process, memory_limit, pretty_size
from patchq.core.voxels import Triple, dimensions
from patchq.data.files.stores.array_reader import StoredVoxels
from patchq.prediction.grids.regrid import regridded
from patchq.prediction.inputs import Inputs
from patchq.prediction.mirror import spatial_axes
from patchq.prediction.network import Network
from patchq.prediction.outputs import OutputKind, output_kind
from patchq.prediction.scans import Scan
from patchq.prediction.slab import Slab, blended, slab_shape
from patchq.prediction.windows import Window, Windows

# cuBLAS and cuDNN take memory outside torch's allocator, and their failures arrive as a plain RuntimeError.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|CU(BLAS|DNN)_STATUS_\w*(ALLOC\w*_FAILED|NOT_INITIALIZED)|unable to find a(n engine| valid cuDNN)",
    re.IGNORECASE,
)

ProgressCallback = Callable[[float], None]
"""A function that is called with the share of a scan's windows that are done."""


@dataclass(frozen=True)
class ScanPredictor:
    """Predicts scans with one network and one set of window settings."""

    network: Network
    size: Triple
    overlap: float
    mirror: Sequence[int | str]
    output: str
    fill: Sequence[float] | None

    def predict(self, scan: Scan, progress: ProgressCallback) -> tuple[torch.Tensor, list[str]]:
        """Return the result on the scan's own grid, and warnings. The slab is on the network's device if it fits."""
        with self.network.evaluating():
            if (device := self.network.device).type != "cpu":
                try:
                    return self._predict(scan, device, progress)
                except RuntimeError as error:
                    if not (isinstance(error, torch.cuda.OutOfMemoryError) or _OUT_OF_MEMORY.search(str(error))):
                        raise
                logging.getLogger("patchq").warning("%s is out of memory. Blending on the CPU.", device)
                torch.cuda.empty_cache()
            return self._predict(scan, torch.device("cpu"), progress)

    def _predict(self, scan: Scan, device: torch.device, progress: ProgressCallback) -> tuple[torch.Tensor, list[str]]:
        windows = Windows(scan.way.volume.shape, self.size, self.overlap, device)
        channels = sum(image.shape[0] for image in scan.images)
        batch = min(self.network.batch_size, len(windows)) * channels * math.prod(self.size)
        self._require_room(scan, batch, output_kind(self.output, 1, None, 0))
        mirror = spatial_axes(self.mirror, scan.way.volume.affine)
        results = self.network.results(Inputs(scan.images, windows, device), windows, mirror)
        first = [next(results)]  # Only a call tells how many classes there are.
        shape = slab_shape(windows, classes := len(first[0][1]))
        output = output_kind(self.output, classes, self.fill, self.network.threshold)
        self._require_room(scan, batch + math.prod(shape) * (device.type == "cpu"), output)

        def counted() -> Iterator[tuple[Window, torch.Tensor]]:
            for done in range(len(windows)):
                yield first.pop() if first else next(results)
                progress((done + 1) / len(windows))

        result = regridded(blended(windows, counted(), Slab(shape, windows.axis, device)), scan.way, output)
        return output.finished(result), self.network.warnings()

    def _require_room(self, scan: Scan, floats: int, output: OutputKind) -> None:
        """Refuse a scan whose input, result and `floats` for blending exceed this rank's share of the memory."""
        voxels = math.prod(scan.way.scan.shape)
        blending, result = 4 * floats, output.voxel_bytes * voxels
        held = sum(
            math.prod(one.shape) * one.dtype.itemsize for one in scan.images if not isinstance(one, StoredVoxels)
        )
        room = min(memory_limit() // ranks_on_node(), held + memory_for_one_process())
        if (needed := held + blending + result) <= room:
            return
        if held + voxels > room or (result >= blending and self.output == "labels"):
            fix = "Cut the scan into parts, and predict each as a subject of its own."
        elif result >= blending:
            fix = 'Use output="labels", or cut the scan into parts.'
        else:
            fix = "Use a smaller patch_size or batch_size, or cut the scan into parts."
        raise error_like(
            SubjectError,
            MemoryError,
            f"Predicting its {dimensions(scan.way.volume.shape)} voxels needs {pretty_size(needed)}, of which "
            f"{pretty_size(blending)} is for blending and {pretty_size(result)} for the result. This rank has "
            f"{pretty_size(room)}. {fix}",
        )
