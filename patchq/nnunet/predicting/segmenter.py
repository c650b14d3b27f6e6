"""Run nnU-Net's networks over a preprocessed scan, and resample the result as its export does."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import torch

from patchq.core.voxels import Array, ArrayVoxels
from patchq.nnunet import resizing
from patchq.prediction.grids.way_back import WayBack
from patchq.prediction.network import Network
from patchq.prediction.one_scan import ProgressCallback, ScanPredictor, Wanted
from patchq.prediction.outputs import Output
from patchq.prediction.windows import Tiling

_SLICES_AT_ONCE = 4


class Trained(NamedTuple):
    """The networks of a model's folds, and what its plans say about using them."""

    networks: Sequence[torch.nn.Module]
    patch_size: Sequence[int]
    """It has two numbers for a 2D model."""
    mirror: Sequence[int]
    region_labels: Sequence[int] | None
    previous_labels: Sequence[int]
    """In a cascade, the labels of the previous stage that each become a channel."""


class Target(NamedTuple):
    """A shape to resample the logits to."""

    shape: Sequence[int]
    coarse_axis: int | None
    """Along this axis, each slice is the nearest one, and is not interpolated."""
    as_logits: bool = False


class Segmenter:
    """Predicts with nnU-Net's windows, weights and mirroring."""

    def __init__(self, trained: Trained, device: torch.device) -> None:
        self._region_labels, self._device, is_2d = trained.region_labels, device, len(trained.patch_size) == 2
        models = [_OnWindows(network, is_2d, trained.previous_labels) for network in trained.networks]
        network = Network(models, device, _SLICES_AT_ONCE if is_2d else 1, "values")
        i, j, k = map(int, (1, *trained.patch_size)[-3:])
        self._predictor = ScanPredictor(network, _Tiling((i, j, k), 0.5), [axis + is_2d for axis in trained.mirror])

    def predict(self, images: Sequence[Array], targets: Sequence[Target], progress: ProgressCallback) -> list[Array]:
        """Return the labels or the logits for each target. A cascade's last image is its previous stage's labels."""
        wanted = [self._wanted(images[0].shape[1:], target) for target in targets]
        with contextlib.ExitStack() as stack:
            if self._device.type == "cuda":
                stack.enter_context(torch.autocast("cuda"))
                stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
                torch.backends.cudnn.benchmark = True  # All windows have one size.
            results = self._predictor.predict(
                [ArrayVoxels.of(torch.from_numpy(one)) for one in images], wanted, progress
            )
        return [
            one.numpy() if target.as_logits else one.numpy()[0] for one, target in zip(results, targets, strict=True)
        ]

    def _wanted(self, shape: tuple[int, ...], target: Target) -> Wanted:
        axis = target.coarse_axis
        slices = None if axis is None else (axis, resizing.nearest_slices(shape[axis], target.shape[axis]))
        output = Output("values") if target.as_logits else Output("labels", region_labels=self._region_labels)
        return Wanted(WayBack.stretched(target.shape, shape, slices), output)


class _Tiling(Tiling):
    """nnU-Net does not round its step, and its Gaussian has its peak on a voxel."""

    def longest_step(self, width: int) -> float:
        return max(1, width * (1 - self.overlap))

    def peak(self, width: int) -> float:
        return width // 2


class _OnWindows(torch.nn.Module):
    """A network that takes 3D windows, with the previous stage's labels in one channel. So only a window is one-hot."""

    def __init__(self, network: torch.nn.Module, is_2d: bool, previous_labels: Sequence[int]) -> None:
        super().__init__()
        self.network, self._is_2d, self._previous_labels = network, is_2d, list(map(int, previous_labels))

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        if self._previous_labels:
            one_hot = windows[:, -1:] == windows.new_tensor(self._previous_labels).view(1, -1, 1, 1, 1)
            windows = torch.cat([windows[:, :-1], one_hot.to(windows)], 1)
        logits: torch.Tensor = self.network(windows[:, :, 0] if self._is_2d else windows)
        return logits[:, :, None] if self._is_2d else logits
