"""Pickle values that travel between a queue's processes, which all start with the same dataset and transforms."""

from __future__ import annotations

import gc
import io
import logging
import pickle
import types
from collections.abc import Callable, Container, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from patchq.core.errors import WorkerError
from patchq.core.records import Metadata
from patchq.core.voxels import bits_of, from_bits
from patchq.data.subjects import history
from patchq.data.subjects.copying import reduction_of
from patchq.patches.maker import PatchMaker

_CODE = (types.FunctionType, type)
_OPAQUE = (str, int, float, torch.Tensor, types.ModuleType, types.FrameType, logging.Logger)


class Parcel(NamedTuple):
    """A pickle, and the shared arrays that it refers to, by key. An array that was sent before is None."""

    pickled: bytes
    arrays: dict[str, Any]


class Packer:
    """Pickles patches and batches, and handles two cases that plain pickle cannot.

    A history may hold a lambda, and a subject may have a local class. Pickle cannot name those. A forked process has
    them at the same address, so the address is sent. Also, the large arrays in a history stay shared.
    """

    def __init__(self, maker: PatchMaker) -> None:
        self._subjects = maker.source.catalogue.subjects
        self._in_transforms = _nameless_code(maker.user_objects())
        self._named: dict[int, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_in_transforms": {}, "_named": {}}  # Addresses mean something only to a fork.

    def pack(
        self,
        value: Any,
        subjects: Iterable[int],
        sent_before: Container[str] = (),
        buffer_callback: Callable[[pickle.PickleBuffer], bool] | None = None,
    ) -> Parcel:
        """Pickle a `value` that was made from the dataset's `subjects`."""
        arrays: dict[str, Any] = {}

        def reference(thing: Any) -> tuple[Any, ...] | None:
            if (key := history.digest_of(thing)) is not None:
                arrays[key] = None if key in sent_before else thing
                return "array", key
            if not isinstance(thing, _CODE) or id(thing) in self._named:
                return None
            if _has_name(thing):
                self._named[id(thing)] = thing
                return None
            places = (None, *subjects)
            return next((("code", place, id(thing)) for place in places if id(thing) in self._code(place)), None)

        pickler = _Pickler(stream := io.BytesIO(), pickle.HIGHEST_PROTOCOL, buffer_callback=buffer_callback)
        pickler.reference = reference
        pickler.dump(value)
        return Parcel(stream.getvalue(), arrays)

    def unpack(self, parcel: Parcel, buffers: Iterable[memoryview] = ()) -> tuple[Any, list[Any]]:
        """Return the value and its shared arrays. Keep the arrays for as long as later parcels may leave them out."""
        arrays = {key: history.share(key, array) for key, array in parcel.arrays.items()}

        def resolve(reference: tuple[Any, ...]) -> Any:
            if reference[0] == "array":
                return arrays[reference[1]]
            if (code := self._code(reference[1]).get(reference[2])) is None:
                raise WorkerError(
                    f"Subject {reference[1]} has been changed in the middle of a pass. Change it between passes."
                )
            return code

        unpickler = _Unpickler(io.BytesIO(parcel.pickled), buffers=buffers)
        unpickler.resolve = resolve
        return unpickler.load(), list(arrays.values())

    def _code(self, subject: int | None) -> dict[int, Any]:
        return self._in_transforms if subject is None else _nameless_code(self._subjects[subject])


class _Pickler(pickle.Pickler):
    """A pickler that replaces objects by what `reference` returns, and writes tensors as plain buffers."""

    reference: Callable[[Any], Any]

    def persistent_id(self, value: Any) -> Any:
        return self.reference(value)

    def reducer_override(self, value: Any) -> Any:
        """Pickle arrays and tensors in a simple form, which the trainer loads several times as fast as their own."""
        if type(value) is Metadata:
            return reduction_of(value)
        if type(value) is np.ndarray:
            array, dtype = value, None
        elif type(value) is torch.Tensor and _is_plain(value):
            array, dtype = bits_of(value), str(value.dtype).removeprefix("torch.")
        else:
            return NotImplemented
        if array.dtype.kind not in "biufc" or not (array.size and array.flags.c_contiguous and array.flags.writeable):
            return NotImplemented
        return _rebuilt, (pickle.PickleBuffer(array.data), array.dtype.str, array.shape, dtype)


class _Unpickler(pickle.Unpickler):
    """An unpickler that turns references back into objects with `resolve`."""

    resolve: Callable[[Any], Any]

    def persistent_load(self, reference: Any) -> Any:
        return self.resolve(reference)


def _is_plain(tensor: torch.Tensor) -> bool:
    special = vars(tensor) or tensor.requires_grad or tensor.is_quantized or tensor.is_nested
    return tensor.is_cpu and tensor.layout == torch.strided and not special


def _rebuilt(buffer: Any, bits: str, shape: tuple[int, ...], dtype: str | None) -> Any:
    """Return an array over `buffer`, or a tensor if it has a torch `dtype`."""
    array = np.ndarray(shape, bits, buffer)
    return array if dtype is None else from_bits(array, getattr(torch, dtype))


def _has_name(code: Any) -> bool:
    try:
        pickle.dumps(code)
    except (pickle.PicklingError, AttributeError):
        return False
    return True


def _nameless_code(value: Any) -> dict[int, Any]:
    """Return the functions and classes that `value` holds and pickle cannot name, by address."""
    found: dict[int, Any] = {}
    waiting, seen = [value], {}
    while waiting:
        if id(thing := waiting.pop()) in seen or isinstance(thing, _OPAQUE):
            continue
        seen[id(thing)] = thing
        if isinstance(thing, _CODE):
            if not _has_name(thing):
                found[id(thing)] = thing
        else:
            waiting += [type(thing), *gc.get_referents(thing)]
    return found
