"""Batches on their way to an accelerator."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch


def map_tensors(value: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Convert every tensor in nested containers. NumPy's affines stay as they are."""
    if isinstance(value, torch.Tensor):
        return convert(value)
    if isinstance(value, dict):
        # Not copy.copy for a TorchIO image: it would look for its file.
        mapped = type(value).__new__(type(value)) if hasattr(value, "__dict__") else copy.copy(value)
        items = {key: map_tensors(item, convert) for key, item in value.items()}
        for key, item in items.items():
            mapped[key] = item
        for name, attribute in getattr(value, "__dict__", {}).items():
            vars(mapped)[name] = items.get(name, attribute)
        return mapped
    if isinstance(value, list | tuple):
        parts = [map_tensors(item, convert) for item in value]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    return value


def pinned(batch: Any) -> Any:
    if hasattr(type(batch), "pin_memory"):  # A user's own batch class, as DataLoader allows.
        return batch.pin_memory()
    return map_tensors(batch, torch.Tensor.pin_memory)


class Mover:
    """Starts a batch's copy in `send`, and makes the trainer's stream wait for it in `receive`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]

    def send(self, batch: Any) -> tuple[Any, Any]:
        if self._stream is None:
            return map_tensors(batch, lambda tensor: tensor.to(self._device)), None
        with torch.cuda.stream(self._stream):
            moved = map_tensors(batch, lambda tensor: tensor.to(self._device, non_blocking=True))
            return moved, self._stream.record_event()

    def receive(self, sent: tuple[Any, Any]) -> Any:
        batch, copied = sent
        if copied is None:
            return batch
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(copied)

        def keep(tensor: torch.Tensor) -> torch.Tensor:
            tensor.record_stream(stream)  # Or the copy stream could reuse its memory while it is still read.
            return tensor

        return map_tensors(batch, keep)
