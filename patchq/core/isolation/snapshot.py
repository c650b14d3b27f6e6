"""Notice that a user has changed an object in place, at any depth."""

from __future__ import annotations

import gc
import operator
import types
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from patchq.core.isolation.object_graph import is_plumbing, parts_of

MOST_OBJECTS = 20_000
"""The most objects that are followed from one root. An object may lead to the whole program, through a trainer."""

_VALUES = frozenset({type(None), bool, int, float, complex, str, bytes, range, type(Path())})
_CLOSED = (types.ModuleType, types.CodeType, types.FrameType, types.TracebackType, np.generic, np.dtype, Path)
_BLOCK, _MOST_BLOCKS, _ALL_BLOCKS = 256, 1024, 1 << 16
"""The bytes in a block of an array, the blocks that are hashed of one array, and of one array in each root together."""


class _Record(NamedTuple):
    """The objects that one root was the first to reach, and what they held."""

    objects: list[Any]
    contents: list[Any]
    shares_with: frozenset[int]
    """The earlier roots whose records have the other objects that this root reaches."""


class Snapshot:
    """Remembers what some objects hold. It keeps references, and copies nothing."""

    def __init__(self, roots: list[Any], leave_out: Iterable[Any] = (), opaque: tuple[type, ...] = ()) -> None:
        """Record each of the `roots`. The objects to `leave_out`, and those of `opaque` classes, are not entered."""
        self.is_whole = True
        """False if a root reaches too many objects. A change in those that are furthest from it is then missed."""
        self._blocks = min(_MOST_BLOCKS, max(4, _ALL_BLOCKS // len(roots)))
        owners = dict.fromkeys(map(id, leave_out), -1)
        self._records: list[_Record] = []
        for root in roots:
            self._records.append(self._record(root, owners, (*_CLOSED, *opaque)))

    def has_changed(self, roots: Iterable[int] | None = None) -> bool:
        """Tell whether anything has changed that the roots with these numbers reach. By default all are compared."""
        numbers = range(len(self._records)) if roots is None else set(roots)
        shared = {other for number in numbers for other in self._records[number].shares_with}
        for objects, before, _ in map(self._records.__getitem__, shared.union(numbers)):
            now = [part for thing in objects for part in self._contents_of(thing)]
            if len(now) != len(before) or not (all(map(operator.is_, now, before)) or all(map(_same, now, before))):
                return True
        return False

    def _record(self, root: Any, owners: dict[int, int], closed: tuple[type, ...]) -> _Record:
        number, parts, shares_with = len(self._records), [root], set()
        objects: list[Any] = []
        for thing in parts:
            if (kind := type(thing)) in _VALUES:
                continue
            if (owner := owners.get(id(thing))) is not None:
                if 0 <= owner < number and owner not in shares_with:
                    shares_with |= {owner, *self._records[owner].shares_with}
            elif not (issubclass(kind, closed) or (not issubclass(kind, dict) and is_plumbing(kind))):
                if len(objects) == MOST_OBJECTS:
                    self.is_whole = False
                    break
                owners[id(thing)] = number
                objects.append(thing)
                parts += self._contents_of(thing)
        return _Record(objects, parts[1:], frozenset(shares_with))

    def _contents_of(self, thing: Any) -> list[Any]:
        """Return what an object holds directly. A list's or a dict's length follows its items, to mark their end."""
        kind = type(thing)
        if issubclass(kind, dict):
            attributes = getattr(thing, "__dict__", {})
            own = [*attributes, *attributes.values(), kind]
            return [*dict.keys(thing), *dict.values(thing), dict.__len__(thing), *own]
        if kind is list or kind is tuple:
            return [*thing, len(thing)]
        if issubclass(kind, torch.Tensor):
            return [self._tensor_mark(thing)]
        if issubclass(kind, np.ndarray):
            return list(thing.flat) if thing.dtype.hasobject else [f"{thing.shape} {self._digest(thing)}"]
        if issubclass(kind, type | types.FunctionType | types.GeneratorType):
            return [part for _, part in parts_of(thing)]
        # Python makes an object's dict when it is first asked for, and the referents change then.
        attributes = [object.__getattribute__(thing, "__dict__")] if _has_dict(thing) else []
        return [*attributes, *gc.get_referents(thing)]

    def _tensor_mark(self, tensor: torch.Tensor) -> str:
        """Describe a tensor's values. torch counts its own writes, and the digest sees most of those by NumPy."""
        writes = 0 if tensor.is_inference() else tensor._version
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided:
            return str(writes)
        if tensor.device.type != "cpu":
            return f"{writes} {tensor.data_ptr()}"
        storage = torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage())
        first = int(tensor.storage_offset()) * tensor.element_size()
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        own = np.from_dlpack(storage)[first : first + span * tensor.element_size()]
        return f"{writes} {tensor.shape} {self._digest(own)}"

    def _digest(self, array: np.ndarray[Any, Any]) -> int:
        """Hash an array, or evenly spaced blocks of a large one."""
        if array.nbytes > self._blocks * _BLOCK:
            if array.flags.forc:
                rows = np.asarray(array).ravel(order="K").view(np.uint8)
                array = rows[: len(rows) // self._blocks * self._blocks].reshape(self._blocks, -1)[:, -_BLOCK:]
            else:
                array = array.flat[:: max(1, array.size // self._blocks)]
        return xxhash.xxh3_64_intdigest(array.tobytes())


def _has_dict(thing: Any) -> bool:
    try:
        return type(object.__getattribute__(thing, "__dict__")) is dict
    except AttributeError:
        return False


def _same(now: Any, before: Any) -> bool:
    return now is before or (type(now) is type(before) and type(now) in _VALUES and now == before)
