"""The device stage: batches are pinned, and copied to an accelerator one step ahead of the trainer."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from patchq.serving.batches.chain import Batch

T = TypeVar("T")


def one_ahead(items: Iterable[T]) -> Iterator[T]:
    """Yield each item once the next has been made."""
    waiting: list[T] = []
    for item in items:
        waiting.append(item)
        if len(waiting) > 1:
            yield waiting.pop(0)
    yield from waiting


def on_a_thread(convert: Callable[[Any], Any], batches: Iterator[Batch]) -> Iterator[Batch]:
    """Convert each batch on a helper thread, while the trainer works on the batch before."""
    # As in torch's own loader: with more threads, a copy would take every core.
    helper = ThreadPoolExecutor(1, "patchq-pinning", torch.set_num_threads, (1,))
    try:
        for converting in one_ahead(helper.submit(batch.converted, convert) for batch in batches):
            yield converting.result()
    finally:
        helper.shutdown(wait=False)  # The garbage collector may run this on the helper itself.


def pinning_device(device: torch.device | None) -> torch.device:
    """Return the CUDA device to pin memory under, so that no rank starts a context on another rank's GPU."""
    if device is not None and device.type == "cuda" and device.index is not None:
        return device
    return torch.device("cuda", torch.cuda.current_device())


def pinned(batch: Any, device: torch.device) -> Any:
    """Return the batch in pinned memory. A tensor that cannot be pinned stays as it is."""

    def pin(tensor: torch.Tensor) -> torch.Tensor:
        with contextlib.suppress(RuntimeError):  # It is on a GPU already, or is expanded, or pinned memory is used up.
            return tensor.pin_memory()
        return tensor

    with torch.cuda.device(device):
        return _converted(batch, pin, "pin_memory", lambda thing: thing.pin_memory())


class Mover:
    """Copies batches to a device. `send` starts copying the pinned tensors, and `receive` waits for the copies.

    Everything else is moved in `receive`, on the trainer's thread and stream. That stream may still be computing an
    unpinned tensor, and the tensors inside an object with its own `to` method cannot be seen.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = pinning_device(device) if device.type == "cuda" else device

    def send(self, batch: Any) -> tuple[Any, Any, list[torch.Tensor]]:
        """Return the batch, the event that marks the end of its copies, and those copies. Any thread may call this."""
        if self._device.type != "cuda":
            return batch, None, []
        copies = []

        def start_copy(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.layout is not torch.strided or not (tensor.is_cpu and tensor.is_pinned()):
                return tensor
            copies.append(tensor.to(self._device, non_blocking=True))
            return copies[-1]

        # Leaving a stream goes back to the device that was current, and would start a context on GPU 0.
        with torch.cuda.device(self._device), torch.cuda.stream(stream := _copy_stream(self._device)):
            return _converted(batch, start_copy, "to"), stream.record_event(), copies

    def receive(self, sent: tuple[Any, Any, list[torch.Tensor]]) -> Any:
        batch, copied, copies = sent
        if copied is not None:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(copied)
            for tensor in copies:
                tensor.record_stream(stream)  # Otherwise the copy stream could reuse memory that is still read.
        return _converted(batch, lambda tensor: tensor.to(self._device), "to", self._by_its_own_method)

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
    """Return the device's one copy stream.

    Freed memory is reused only by its own stream, so new streams cost memory.
    """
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
    """Return a mapping of the same class with other values, or a dict if that class cannot be rebuilt."""
    if isinstance(mapping, dict) and hasattr(mapping, "__dict__"):
        # copy.copy would make an image look for its file. Attributes may mirror the items.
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
