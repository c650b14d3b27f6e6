"""Predict one scan, within the memory that is available."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from patchq.core.errors import SubjectError, error_like
from patchq.core.launchers import ranks_on_node
from patchq.core.machine import memory_for_one_process, memory_limit, pretty_size
from patchq.core.voxels import Voxels, dimensions
from patchq.data.files.stores.array_reader import StoredVoxels
from patchq.prediction.grids.regrid import Regridder
from patchq.prediction.grids.way_back import WayBack
from patchq.prediction.inputs import Inputs
from patchq.prediction.mirror import spatial_axes
from patchq.prediction.network import Network
from patchq.prediction.outputs import Output, OutputKind
from patchq.prediction.slab import Slab, blended, slab_shape
from patchq.prediction.windows import Tiling, Window, Windows

# cuBLAS and cuDNN take memory outside torch's allocator, and their failures arrive as a plain RuntimeError.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|CU(BLAS|DNN)_STATUS_\w*(ALLOC\w*_FAILED|NOT_INITIALIZED)|unable to find a(n engine| valid cuDNN)",
    re.IGNORECASE,
)

_WORTH_COMPILING = 1 << 27  # Logits. For fewer, Numba takes longer to start than the compiled loops save.

ProgressCallback = Callable[[float], None]
"""A function that is called with the share of a scan's windows that are done."""


class Wanted(NamedTuple):
    """One result that is made from a volume's logits."""

    way: WayBack
    output: Output


@dataclass(frozen=True)
class ScanPredictor:
    """Predicts scans with one network and one set of window settings."""

    network: Network
    tiling: Tiling
    mirror: Sequence[int | str]

    def predict(
        self, images: Sequence[Voxels], wanted: Sequence[Wanted], progress: ProgressCallback
    ) -> list[torch.Tensor]:
        """Return each wanted result, from one pass of the network. The slab is on the network's device if it fits."""
        with self.network.evaluating():
            if (device := self.network.device).type != "cpu":
                try:
                    return self._predict(images, wanted, device, progress)
                except RuntimeError as error:
                    if not (isinstance(error, torch.cuda.OutOfMemoryError) or _OUT_OF_MEMORY.search(str(error))):
                        raise
                logging.getLogger("patchq").warning("%s is out of memory. Blending on the CPU.", device)
                torch.cuda.empty_cache()
            return self._predict(images, wanted, torch.device("cpu"), progress)

    def _predict(
        self, images: Sequence[Voxels], wanted: Sequence[Wanted], device: torch.device, progress: ProgressCallback
    ) -> list[torch.Tensor]:
        way, output = wanted[0]
        windows = Windows(way.volume.shape, self.tiling, device)
        batch = (
            min(self.network.batch_size, len(windows)) * sum(one.shape[0] for one in images) * math.prod(windows.size)
        )
        _require_room(images, wanted[0], batch, output._replace(fill=None).kind(1, 0))
        mirror = spatial_axes(self.mirror, way.volume.affine)
        results = self.network.results(Inputs(images, windows, device), windows, mirror)
        first = [next(results)]  # Only a call tells how many classes there are.
        shape = slab_shape(windows, classes := len(first[0][1]))
        kinds = [one.output.kind(classes, self.network.threshold) for one in wanted]
        _require_room(images, wanted[0], batch + math.prod(shape) * (device.type == "cpu"), kinds[0])

        def counted() -> Iterator[tuple[Window, torch.Tensor]]:
            for done in range(len(windows)):
                yield first.pop() if first else next(results)
                progress((done + 1) / len(windows))

        is_compiled = device.type == "cpu" and classes * math.prod(way.scan.shape) >= _WORTH_COMPILING
        regridders = [Regridder(one.way, kind, is_compiled) for one, kind in zip(wanted, kinds, strict=True)]
        for planes in blended(windows, counted(), Slab(shape, windows.axis, device)):
            for regridder in regridders:
                regridder.add(planes)
        del planes  # It holds the slab.
        return [regridder.result() for regridder in regridders]


def _require_room(images: Sequence[Voxels], wanted: Wanted, floats: int, kind: OutputKind) -> None:
    """Refuse a scan whose input, result and `floats` for blending exceed this rank's share of the memory."""
    voxels = math.prod(wanted.way.scan.shape)
    blending, result = 4 * floats, kind.voxel_bytes * voxels
    held = sum(math.prod(one.shape) * one.dtype.itemsize for one in images if not isinstance(one, StoredVoxels))
    room = min(memory_limit() // ranks_on_node(), held + memory_for_one_process())
    if (needed := held + blending + result) <= room:
        return
    if held + voxels > room or (result >= blending and wanted.output.name == "labels"):
        fix = "Cut the scan into parts, and predict each as a subject of its own."
    elif result >= blending:
        fix = 'Use output="labels", or cut the scan into parts.'
    else:
        fix = "Use a smaller patch_size or batch_size, or cut the scan into parts."
    raise error_like(
        SubjectError,
        MemoryError,
        f"Predicting its {dimensions(wanted.way.volume.shape)} voxels needs {pretty_size(needed)}, of which "
        f"{pretty_size(blending)} is for blending and {pretty_size(result)} for the result. This rank has "
        f"{pretty_size(room)}. {fix}",
    )
