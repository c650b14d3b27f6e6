"""Subjects to JSON and raw bytes and back, exactly, and without pickle."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from patchq.adapter import Subject, subjects
from patchq.cache.container import Bytes
from patchq.cache.fingerprint import Fingerprint, Uncertain

_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, torch.Size)}


class Codec:
    """Writes anything but a JSON scalar as `[tag, ...]`.

    Code is never stored. A class is named, and must be TorchIO's or one of `source`'s. A function is given by
    its digest, and must be among `objects`.
    """

    def __init__(self, source: Subject, objects: Mapping[str, Any], blobs: list[Bytes]) -> None:
        self._classes = {kind.__qualname__: kind for kind in subjects.classes_in(source)}
        self._objects = objects
        self.blobs = blobs

    def encode(self, value: Any, in_history: bool = False) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, float, str):
            return value
        if kind in _COLLECTIONS.values():
            return [kind.__name__, *(self.encode(item, in_history) for item in value)]
        if kind is dict:
            return ["dict", *([self.encode(k), self.encode(v, in_history)] for k, v in value.items())]
        if isinstance(value, Path):
            return ["path", str(value)]
        if kind is torch.dtype:
            return ["dtype", str(value).removeprefix("torch.")]
        if kind is torch.Tensor:
            raw = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
            return ["tensor", self.encode(value.dtype), list(value.shape), self._keep(raw)]
        if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcSU":
            raw = np.frombuffer(value.tobytes(), np.uint8)
            return [
                "array" if kind is np.ndarray else "scalar",
                value.dtype.str,
                value.shape,
                self._keep(raw),
            ]
        if in_history and (digest := Fingerprint(value, strict=False).digest()) in self._objects:
            return ["object", digest]
        if self._classes.get(kind.__qualname__) is kind and isinstance(value, Subject):
            parts = self.encode(dict(value.items())), self.encode(subjects.attributes_of(value), in_history=True)
            return ["subject", kind.__qualname__, *parts]
        if self._classes.get(kind.__qualname__) is kind and (
            subjects.is_loaded(value) or subjects.own_reader(value) is None
        ):
            return ["image", kind.__qualname__, self.encode({**value}), self.encode(subjects.image_attributes(value))]
        raise Uncertain(f"it holds a {kind.__qualname__}, which cannot be stored without pickle")

    def decode(self, value: Any, mapped: bool = False) -> Any:
        """Images' voxels stay in the blobs. Everything else is copied out."""
        if not isinstance(value, list):
            return value
        tag, *parts = value
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag]([self.decode(item) for item in parts])
        if tag == "dict":
            return {self.decode(key): self.decode(item, mapped and key == "data") for key, item in parts}
        if tag == "path":
            return Path(parts[0])
        if tag == "dtype":
            return getattr(torch, parts[0])
        if tag == "tensor":
            dtype, blob = self.decode(parts[0]), self.blobs[parts[2]]
            if not len(blob):
                return torch.empty(parts[1], dtype=dtype)
            return torch.from_numpy(blob if mapped else blob.copy()).view(dtype).reshape(parts[1])
        if tag in ("array", "scalar"):
            array = self.blobs[parts[2]].copy().view(parts[0]).reshape(parts[1])
            return array if tag == "array" else array[()]
        if tag == "object":
            return self._objects[parts[0]]
        build = subjects.stock_image if tag == "image" else subjects.assemble
        return build(self._classes[parts[0]], self.decode(parts[1], mapped=tag == "image"), self.decode(parts[2]))

    def _keep(self, raw: Bytes) -> int:
        self.blobs.append(raw)
        return len(self.blobs) - 1
