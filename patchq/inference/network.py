"""Call a user's model on batches of windows, and restore the model's settings afterwards."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from patchq.adapter import Image, Subject
from patchq.errors import ArgumentError
from patchq.inference.windows import Window, Windows
from patchq.isolation.object_graph import reachable
from patchq.voxels import PaddedVoxels, Voxels, bits_of, dimensions, empty


class Network:
    """Turns windows into logits, averaged over every combination of the `mirror` axes."""

    def __init__(self, model: Callable[..., Any], device: Any, batch_size: int, mirror: Sequence[int]) -> None:
        self._model, self.batch_size = model, batch_size
        # A function may hold the module, to pick one of its outputs for instance.
        self._modules = [found for _, found in reachable("model", model, (torch.nn.Module,), (Subject, Image))]
        parameters = [one for module in self._modules for one in module.parameters() if one.is_floating_point()]
        devices, dtypes = {one.device for one in parameters}, {one.dtype for one in parameters}
        self.device = _device_among(devices, device)
        self._dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
        dims = [2 + axis for axis in mirror]
        self._flips = [flip for count in range(len(dims)) for flip in itertools.combinations(dims, count + 1)]
        self._classes: int | None = None

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Run a block without gradients, in eval mode, and without communication between ranks."""
        parts = [part for module in self._modules for part in module.modules()]
        with contextlib.ExitStack() as stack:
            for part in parts:
                stack.callback(setattr, part, "training", part.training)
                if isinstance(part, DistributedDataParallel):  # Its next call would broadcast the buffers.
                    stack.callback(setattr, part, "require_forward_param_sync", part.require_forward_param_sync)
            for module in self._modules:
                stack.callback(module.train, module.training)
            for module in self._modules:
                module.eval()
            for part in parts:
                if isinstance(part, DistributedDataParallel):
                    part.require_forward_param_sync = False
            # Weights that autocast has kept from here have no gradients, and the caller's next step would use them.
            stack.callback(torch.clear_autocast_cache)
            with torch.no_grad():
                yield

    def results(self, image: Voxels, windows: Windows) -> Iterator[tuple[Window, torch.Tensor]]:
        """Yield each window with its (classes, W, H, D) logits."""
        if any(n < p for n, p in zip(windows.shape, windows.size, strict=True)):
            image = PaddedVoxels(image, torch.zeros((), dtype=image.dtype))
        waiting = iter(windows)
        while batch := list(itertools.islice(waiting, self.batch_size)):
            inputs = empty((len(batch), image.shape[0], *windows.size), image.dtype)
            for (i, j, k), row in zip(batch, bits_of(inputs), strict=True):
                image.read((i.start, j.start, k.start), row)
            yield from zip(batch, self._mirrored(inputs.to(self.device, self._dtype)), strict=True)

    def _mirrored(self, inputs: torch.Tensor) -> torch.Tensor:
        if not self._flips:
            return self._logits(inputs)
        total = self._logits(inputs.flip(self._flips[0])).flip(self._flips[0]).float()
        for dims in self._flips[1:]:
            total += self._logits(inputs.flip(dims)).flip(dims)
        total += self._logits(inputs)  # Last, since a model may change its input.
        return total.div_(1 + len(self._flips))

    def _logits(self, inputs: torch.Tensor) -> torch.Tensor:
        batch, _, *size = inputs.shape
        logits = self._model(inputs)
        if not isinstance(logits, torch.Tensor):
            found = f"a {type(logits).__name__}. Pass a function that picks them, such as lambda x: model(x)[0]"
        elif not logits.is_floating_point():
            found = f"{logits.dtype} values. Return the logits, and let predict choose the labels"
        elif logits.shape[:1] + logits.shape[2:] != (batch, *size) or not logits.numel():
            found = f"{dimensions(logits.shape)}. Choose a patch_size that the model keeps, or resize its output"
        elif self._classes not in (None, logits.shape[1]):
            found = f"{logits.shape[1]} classes after {self._classes}. Give it a fixed number"
        else:
            self._classes = logits.shape[1]
            return logits.as_subclass(torch.Tensor)
        wanted = dimensions([batch, "classes", *size])  # type: ignore[list-item]
        raise ArgumentError(f"The model must return a tensor of {wanted} logits, and it returned {found}.")


def _device_among(devices: set[torch.device], given: Any) -> torch.device:
    """Return the device for the inputs of a model whose parameters are on `devices`."""
    if given is None:
        return next(iter(devices)) if len(devices) == 1 else torch.device("cpu")
    try:
        device = torch.device(given)
    except (RuntimeError, TypeError) as error:
        raise ArgumentError(f"device must be one of torch's, such as 'cuda:0', not {given!r}: {error}") from None
    if devices and device.type not in {one.type for one in devices}:
        where = ", ".join(sorted(map(str, devices)))
        raise ArgumentError(f"device is {device}, and the model is on {where}. Call model.to('{device}') first.")
    return device
