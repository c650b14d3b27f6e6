"""The device stage: batches are pinned, and copied to an accelerator one step ahead of the trainer."""

from __future__ import annotations

import copy
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, TypeVar

import torch

T = TypeVar("T")


def one_ahead(items: Iterable[T]) -> Iterator[T]:
    """Yield each item once the next has been made."""
    waiting: list[T] = []
    for item in items:
        waiting.append(item)
        if len(waiting) > 1:
            yield waiting.pop(0)
    yield from waiting


def pinning_device(device: torch.device | None) -> torch.device:
    """The CUDA device to pin memory under, so that no rank starts a context on another rank's GPU."""
    if device is not None and device.type == "cuda" and device.index is not None:
        return device
    return torch.device("cuda", torch.cuda.current_device())


def pinned(batch: Any, device: torch.device) -> Any:
    with torch.cuda.device(device):
        return _converted(batch, torch.Tensor.pin_memory, "pin_memory", lambda thing: thing.pin_memory())


class Mover:
    """Starts a batch's copy in `send`, and makes the trainer's stream wait for it in `receive`.

    An object with its own `to` is moved in `receive`, on the trainer's stream, since its tensors cannot be seen.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = pinning_device(device) if device.type == "cuda" else device

    def send(self, batch: Any) -> tuple[Any, Any]:
        if self._device.type != "cuda":
            return _converted(batch, lambda tensor: tensor.to(self._device), "to"), None
        # Leaving a stream goes back to the device that was current, and would start a context on GPU 0.
        with torch.cuda.device(self._device), torch.cuda.stream(stream := _copy_stream(self._device)):
            moved = _converted(batch, lambda tensor: tensor.to(self._device, non_blocking=True), "to")
            return moved, stream.record_event()

    def receive(self, sent: tuple[Any, Any]) -> Any:
        batch, copied = sent
        if copied is None:
            return _converted(batch, lambda tensor: tensor, "to", self._by_its_own_method)
        with torch.cuda.device(self._device):
            stream = torch.cuda.current_stream()
            stream.wait_event(copied)

            def keep(tensor: torch.Tensor) -> torch.Tensor:
                tensor.record_stream(stream)  # Or the copy stream could reuse its memory while it is still read.
                return tensor

            return _converted(batch, keep, "to", self._by_its_own_method)

    def _by_its_own_method(self, thing: Any) -> Any:
        try:
            moved = thing.to(self._device)
        except (AttributeError, TypeError, ValueError) as error:  # Its `to` may be for units, say.
            warnings.warn(
                f"A {type(thing).__name__} in the batch is not moved: its to() raised {error!r}.", stacklevel=2
            )
            return thing
        return thing if moved is None else moved


@functools.cache
def _copy_stream(device: torch.device) -> Any:
    """One for each device, for good: freed memory serves only its own stream, so each new one reserves more."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def _converted(
    batch: Any,
    convert: Callable[[torch.Tensor], torch.Tensor],
    method: str,
    call: Callable[[Any], Any] = lambda thing: thing,
) -> Any:
    """Convert every tensor in nested containers. An object that has its own `method` goes to `call` instead."""

    def visit(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return convert(value)
        if callable(getattr(type(value), method, None)) and not (isinstance(value, dict) and method == "to"):
            return call(value)
        if isinstance(value, Mapping):
            items = {key: visit(item) for key, item in value.items()}
            return value if _same(items.values(), value.values()) else _with_items(value, items)
        if isinstance(value, list | tuple):
            parts = [visit(item) for item in value]
            if _same(parts, value):
                return value
            return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            clone = copy.copy(value)
            for name in (field.name for field in dataclasses.fields(value) if hasattr(value, field.name)):
                object.__setattr__(clone, name, visit(getattr(value, name)))  # It may be frozen.
            return clone
        return value

    return visit(batch)


def _same(new: Iterable[Any], old: Iterable[Any]) -> bool:
    return all(a is b for a, b in zip(new, old, strict=True))


def _with_items(mapping: Any, items: dict[Any, Any]) -> Any:
    """A mapping of the same class with other values, or a dict if that class cannot be rebuilt."""
    if isinstance(mapping, dict) and hasattr(mapping, "__dict__"):
        # Not copy.copy, by which an image would look for its file. Attributes may mirror the items.
        clone: Any = type(mapping).__new__(type(mapping))
        for key, item in items.items():
            clone[key] = item
        vars(clone).update({name: items.get(name, attribute) for name, attribute in vars(mapping).items()})
        return clone
    if isinstance(mapping, MutableMapping):
        clone = copy.copy(mapping)
        clone.update(items)
        return clone
    try:
        return type(mapping)(items)
    except TypeError:
        return items
