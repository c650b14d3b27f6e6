"""Large arrays in a history, kept once in each process.

A history records each transform's arguments, and TorchIO copies it at every step. So `tio.Resample(template)`
would put a copy of the template in every volume and every patch.
"""

from __future__ import annotations

import copy
import hashlib
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from patchq.core.voxels import bits_of

_LARGE = 1 << 16  # Bytes.

_arrays: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_keys: dict[int, str] = {}


def with_shared_arrays(history: list[Any]) -> list[Any]:
    """Return an equal history in which each large array is this process's single copy."""
    arrays = list(_large_arrays(history))
    if all(map(digest_of, arrays)):
        return history
    shared = {id(array): array if digest_of(array) else _shared_copy(array) for array in arrays}
    return copy.deepcopy(history, shared)


def shared_arrays(history: list[Any]) -> list[Any]:
    return [array for array in _large_arrays(history) if digest_of(array)]


def digest_of(array: Any) -> str | None:
    """Return the digest that identifies a shared array in every process, or None for any other object."""
    return _keys.get(id(array))


def share(key: str, array: Any = None) -> Any:
    """Return the shared array with this `key`. If there is none, `array` becomes the shared one."""
    if (known := _arrays.get(key)) is not None:
        return known
    _arrays[key], _keys[id(array)] = array, key
    weakref.finalize(array, _keys.pop, id(array))
    return array


def _shared_copy(array: Any) -> Any:
    bits = bits_of(array) if isinstance(array, torch.Tensor) else array
    digest = hashlib.sha256(bits.ravel("A").view(np.uint8).data)
    digest.update(repr((type(array), array.dtype, bits.shape, bits.strides)).encode())
    key = digest.hexdigest()
    # A copy, so that no patch shares memory with the user's transform.
    return known if (known := _arrays.get(key)) is not None else share(key, copy.deepcopy(array))


def _large_arrays(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list | tuple):  # An image is a dict.
        for item in value.values() if isinstance(value, dict) else value:
            yield from _large_arrays(item)
    elif (type(value) is torch.Tensor or (type(value) is np.ndarray and not value.dtype.hasobject)) and (
        value.nbytes >= _LARGE
    ):
        yield value
