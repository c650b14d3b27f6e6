"""Turn batches of windows into logits, averaged over the models and the flips."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from patchq.core.errors import ArgumentError
from patchq.core.refusals import refuse
from patchq.core.voxels import dimensions
from patchq.prediction.inputs import Inputs
from patchq.prediction.model import Model
from patchq.prediction.outputs import has_threshold
from patchq.prediction.probabilities import Scale, scale_of
from patchq.prediction.windows import Window, Windows


class Network:
    """One model or an ensemble. Only one window's logits are summed at a time, however many models there are."""

    def __init__(self, models: Sequence[Callable[..., Any]], device: Any, batch_size: int, output: str) -> None:
        self._models, self.batch_size = list(map(Model, models)), batch_size
        self._devices = [_device_among(model.devices, device) for model in self._models]
        placed = [place for model, place in zip(self._models, self._devices, strict=True) if model.devices]
        self.device = (placed or self._devices)[0]
        self._devices = [own if m.devices else self.device for m, own in zip(self._models, self._devices, strict=True)]
        self._classes: int | None = None
        self._output = output
        self._scales: dict[int, Scale] = {}

    @property
    def threshold(self) -> float:
        """The value above which a voxel is in a region. It is known after the first result."""
        return 0.5 if set(self._scales.values()) == {"probabilities"} else 0

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Run a block without gradients, in eval mode, and without communication between ranks."""
        with contextlib.ExitStack() as stack:
            for model in self._models:
                stack.enter_context(model.evaluating())
            # Weights that autocast has kept from here have no gradients, and the caller's next step would use them.
            stack.callback(torch.clear_autocast_cache)
            with torch.no_grad():
                yield

    def warnings(self) -> list[str]:
        return [warning for model in self._models for warning in model.warnings]

    def results(self, inputs: Inputs, windows: Windows, mirror: Sequence[int]) -> Iterator[tuple[Window, torch.Tensor]]:
        """Yield each window with its (classes, W, H, D) logits."""
        dims = [2 + axis for axis in mirror]
        flips = [flip for count in range(len(dims)) for flip in itertools.combinations(dims, count + 1)]
        dtype = torch.float64 if any(model.dtype == torch.float64 for model in self._models) else torch.float32
        # An exported model may take only the batch size that it was exported with.
        least = self.batch_size if any(model.is_exported for model in self._models) else 0
        waiting = iter(windows)
        while batch := list(itertools.islice(waiting, self.batch_size)):
            filled = batch + batch[-1:] * (least - len(batch))
            yield from zip(batch, self._averaged(inputs.batch(filled, dtype), flips).unbind(), strict=False)

    def _averaged(self, inputs: torch.Tensor, flips: list[tuple[int, ...]]) -> torch.Tensor:
        *others, (last, _) = itertools.product(range(len(self._models)), [*flips, ()])
        total = None
        for number, dims in others:  # A flip is a copy, even along no axis. A model may change its input.
            logits = self._logits(number, inputs.flip(dims))
            if total is None:
                total = logits.flip(dims).float()
            else:
                total += (logits.flip(dims) if dims else logits).to(total.device)
            del logits
        if total is None:
            return self._logits(last, inputs)
        return total.add_(self._logits(last, inputs).to(total.device)).div_(1 + len(others))

    def _logits(self, number: int, inputs: torch.Tensor) -> torch.Tensor:
        (batch, _, *size), model = inputs.shape, self._models[number]
        logits = model(inputs := inputs.to(self._devices[number], model.dtype))
        if not isinstance(logits, torch.Tensor):
            found = f"a {type(logits).__name__}. Pass a function that picks them, such as lambda x: model(x)[0]"
        elif not logits.is_floating_point():
            found = f"{logits.dtype} values. Return the logits, and let predict choose the labels"
        elif logits.shape[:1] + logits.shape[2:] != (batch, *size) or not logits.numel():
            found = f"{dimensions(logits.shape)}. Choose a patch_size that the model keeps, or resize its output"
        elif self._classes not in (None, logits.shape[1]):
            found = f"{logits.shape[1]} classes after {self._classes}. Every call must give the same number"
        else:
            self._classes = logits.shape[1]
            logits = logits if type(logits) is torch.Tensor else logits.as_subclass(torch.Tensor)
            return logits if number in self._scales else self._judged(number, inputs, logits)
        wanted = dimensions([batch, "classes", *size])  # type: ignore[list-item]
        raise ArgumentError(f"{self._name(number)} must return a tensor of {wanted} logits, and it returned {found}.")

    def _judged(self, number: int, inputs: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        """Return a model's first result, unless it holds probabilities that would be taken for logits."""
        is_cut, is_alone = has_threshold(self._output, logits.shape[1]), len(self._models) == 1
        if self._output == "values" or (self._output == "labels" and is_alone and not is_cut):
            self._scales[number] = "logits"  # The result is the same on any scale.
            return logits
        logits = logits.clone()  # The model may use its memory again.
        scale = self._scales[number] = scale_of(self._models[number], inputs, logits)
        unlike = [one for one, own in self._scales.items() if (own == "logits") != (scale == "logits")]
        if scale == "unknown" and (is_cut or self._output == "logits"):
            cause = "gives only values between 0 and 1, which seem to be probabilities and would be taken for logits"
        elif scale == "probabilities" and self._output == "logits":
            cause = 'ends in a sigmoid or a softmax, so it gives probabilities and not output="logits"'
        elif unlike:
            cause = f"and {self._name(unlike[0])} cannot be averaged, as one gives logits and the other probabilities"
        elif is_cut and logits.shape[1] > 1 and logits.float().logsumexp(1).abs().max() < 1e-5:
            cause = "ends in a log_softmax, so it gives log-probabilities, and none of them is above 0"
        else:
            return logits
        fix = 'Return the logits, before any sigmoid or softmax, or pass output="values".'
        refuse("probabilities", f"{self._name(number)} {cause}. {fix}", error=ArgumentError)
        return logits

    def _name(self, number: int) -> str:
        return f"model[{number}]" if len(self._models) > 1 else "The model"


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
