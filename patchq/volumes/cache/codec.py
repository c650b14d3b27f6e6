"""Convert subjects to JSON and raw bytes and back, exactly and without pickle."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from patchq.core.records import Volume
from patchq.core.voxels import bits_dtype
from patchq.data.subjects import Subject, access
from patchq.data.subjects.convert import volume_of
from patchq.volumes.cache.compression import ROW, Packed, PackedVoxels, pack
from patchq.volumes.cache.container import Bytes
from patchq.volumes.cache.keys.fingerprint import Fingerprint, NotCacheable

_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, torch.Size)}


class Codec:
    """Encodes and decodes a subject. Any value that is not a JSON scalar is written as `[tag, ...]`.

    Code is never stored. A class is stored by name, and must belong to TorchIO or to `source`. A function is stored as
    its digest, and must be among those that `objects` returns.
    """

    def __init__(self, source: Subject, objects: Callable[[], Mapping[str, Any]], blobs: list[Bytes]) -> None:
        self._classes = {kind.__qualname__: kind for kind in access.python_classes_in(source)}
        self._objects = objects
        self.blobs = blobs
        self.checked_in_use: list[int] = []
        """The numbers of the blobs that hold compressed blocks."""

    def encode_volume(self, subject: Subject, *, compress: bool) -> dict[str, Any]:
        if not compress:
            return {"subject": self.encode(subject)}
        subject, packed = access.shallow_copy(subject), {}
        for name, image in access.images_of(subject).items():
            packed[name] = pack(access.voxels(image))
            dict.update(image, data=torch.empty(0))
        value = self.encode(subject)
        # All small blobs come before any blocks, so that opening an entry reads one stretch of it.
        tables = [[self._keep(array.view(np.uint8)) for array in (one.values, one.rows)] for one in packed.values()]
        self.checked_in_use = [self._keep(one.data) for one in packed.values()]
        described = {
            name: [one.shape, self.encode(one.dtype), one.block, *small, large]
            for (name, one), small, large in zip(packed.items(), tables, self.checked_in_use, strict=True)
        }
        return {"subject": value, "packed": described}

    def decode_volume(self, value: Mapping[str, Any]) -> Volume:
        packed = {}
        for name, (shape, dtype, block, *numbers) in value.get("packed", {}).items():
            dtype, (values, rows, data) = self.decode(dtype), (self.blobs[number] for number in numbers)
            tables = values.copy().view(bits_dtype(dtype)), rows.copy().view(ROW)
            packed[name] = PackedVoxels(Packed(tuple(shape), dtype, tuple(block), *tables, data))
        return volume_of(self.decode(value["subject"]), packed)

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
            return ["array" if kind is np.ndarray else "scalar", value.dtype.str, value.shape, self._keep(raw)]
        if in_history and (digest := Fingerprint(value, strict=False).digest()) in self._objects():
            return ["object", digest]
        if self._classes.get(kind.__qualname__) is kind and isinstance(value, Subject):
            parts = self.encode(dict(value.items())), self.encode(access.attributes_of(value), in_history=True)
            return ["subject", kind.__qualname__, *parts]
        if self._classes.get(kind.__qualname__) is kind and (
            access.is_loaded(value) or not (access.own_reader(value) or access.added_to_files(value))
        ):
            return ["image", kind.__qualname__, self.encode({**value}), self.encode(access.image_attributes(value))]
        raise NotCacheable(f"it holds a {kind.__qualname__}, which cannot be stored without pickle")

    def decode(self, value: Any, mapped: bool = False) -> Any:
        """Decode a value. Images' voxels stay in the blobs, and everything else is copied out."""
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
            return self._objects()[parts[0]]
        build = access.stock_image if tag == "image" else access.assemble
        return build(self._classes[parts[0]], self.decode(parts[1], mapped=tag == "image"), self.decode(parts[2]))

    def _keep(self, raw: Bytes) -> int:
        self.blobs.append(raw)
        return len(self.blobs) - 1
