"""Find an array in a Zarr 2, Zarr 3 or OME-Zarr folder, and open it without reading it."""

from __future__ import annotations

import contextlib
import functools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from patchq import system
from patchq.errors import SubjectError
from patchq.files.arrays import KEPT_UNPACKED, library, only_key
from patchq.voxels import Array

_MILLIMETRES = {"picometer": 1e-9, "angstrom": 1e-7, "nanometer": 1e-6, "micrometer": 1e-3, "millimeter": 1}
_MILLIMETRES |= {"centimeter": 10, "decimeter": 100, "inch": 25.4, "meter": 1000}

_may_use_tensorstore = True
"""TensorStore aborts a process that was forked after its threads had started. The slower zarr reads there."""


class _Node(NamedTuple):
    """The metadata of a folder that is an array or a group."""

    is_array: bool
    metadata: dict[str, Any]
    multiscale: dict[str, Any] | None
    """OME's description of the image whose levels the group holds."""


def is_zarr(path: Path) -> bool:
    return any((path / name).is_file() for name in ("zarr.json", ".zarray", ".zgroup"))


def open_zarr(path: Path, key: str | None) -> Any:
    if not is_zarr(path):
        raise SubjectError(f"{path} is a folder without Zarr's zarr.json, .zarray or .zgroup. Copy the store again.")
    folder = path / (key or "").strip("/")
    if (node := _node(folder)) is None or not (node.is_array or node.multiscale):
        folder = path / only_key(path, key, [one.relative_to(path).as_posix() for one in _images_in(path)])
        node = _node(folder)
    if node is not None and node.multiscale:
        node = _node(folder := folder / node.multiscale["datasets"][0]["path"])
    if node is None or not node.is_array:
        raise SubjectError(f"{folder} is listed as the finest level, and is no array. Copy the store again.")
    array = _opened(folder, node.metadata)
    for parent in folder.absolute().parents[:2]:
        multiscale = (_node(parent) or _Node(False, {}, None)).multiscale
        for level in multiscale["datasets"] if multiscale else ():
            if multiscale and parent / level["path"] == folder.absolute():
                return OmeArray(array, multiscale, level, folder)
    return array


def _node(folder: Path) -> _Node | None:
    def content(name: str) -> Any:
        return json.loads((folder / name).read_bytes()) if (folder / name).is_file() else {}

    if not is_zarr(folder):
        return None
    metadata = content("zarr.json") or content(".zarray")
    attributes = metadata.get("attributes") or content(".zattrs")
    return _Node("shape" in metadata, metadata, (attributes.get("ome", attributes).get("multiscales") or [None])[0])


def _images_in(folder: Path) -> Iterator[Path]:
    """Yield the arrays below a folder. All the levels of an OME image count as one."""
    if (node := _node(folder)) is None:
        return
    if node.is_array or node.multiscale:
        yield folder
    for child in () if node.is_array else sorted(folder.iterdir()):
        if not node.multiscale or child.name == "labels":
            yield from _images_in(child)


def _opened(folder: Path, metadata: dict[str, Any]) -> Any:
    if "pickle" in json.dumps([metadata.get(name) for name in ("codecs", "filters", "compressor")]):
        raise SubjectError(f"{folder} holds pickled objects, which could run any code. Save it as plain numbers.")
    if _may_use_tensorstore:
        tensorstore = library("tensorstore", "zarr", folder)
        spec = {
            "driver": "zarr3" if metadata["zarr_format"] == 3 else "zarr",
            "kvstore": {"driver": "file", "path": str(folder.absolute())},
            "recheck_cached_data": "open",  # A chunk from an earlier visit is used only if its file is unchanged.
        }
        with contextlib.suppress(ValueError):  # zarr knows more codecs and dtypes.
            return tensorstore.open(spec, read=True, context=_shared_context(tensorstore)).result()
    return library("zarr", "zarr", folder).open_array(str(folder), mode="r")


@functools.cache
def _shared_context(tensorstore: Any) -> Any:
    """Return one pool of unpacked chunks for all visits. A new pool's page faults would cost a quarter of the speed."""
    return tensorstore.Context({"cache_pool": {"total_bytes_limit": KEPT_UNPACKED}})


def chunks_of(array: Any) -> Any:
    """Return the shape of the pieces that an array of any library is packed in, or None."""
    if hasattr(array, "chunk_layout"):
        return array.chunk_layout.read_chunk.shape
    return getattr(array, "chunks", None)


class OmeArray:
    """One level of an OME image, with the axes (channels, and three of space), and its affine in millimetres."""

    def __init__(self, array: Any, multiscale: dict[str, Any], level: dict[str, Any], folder: Path) -> None:
        axes = [{"name": axis} if isinstance(axis, str) else axis for axis in multiscale.get("axes", "tczyx")]
        kinds = [axis.get("type") or {"t": "time", "c": "channel"}.get(axis["name"], "space") for axis in axes]
        self._space = [number for number, kind in enumerate(kinds) if kind == "space"]
        self._channel = next((number for number, kind in enumerate(kinds) if kind not in ("space", "time")), None)
        names, shape = ", ".join(axis["name"] for axis in axes), tuple(array.shape)
        if len(self._space) != 3 or len(shape) != len(axes):
            raise SubjectError(f"{folder} has the axes {names} and the shape {shape}. It needs three axes of space.")
        if "time" in kinds and (count := shape[kinds.index("time")]) > 1:
            raise SubjectError(
                f"{folder} is a time series of {count} volumes. Save one of them, or pick it in a subclass's open()."
            )
        self._array, self.dtype = array, array.dtype
        self.shape, self.chunks = self._arranged(shape), self._arranged(chunks_of(array))
        scale, shift = np.ones(len(axes)), np.zeros(len(axes))
        for step in (*level.get("coordinateTransformations", ()), *multiscale.get("coordinateTransformations", ())):
            scale, shift = scale * step.get("scale", 1), shift * step.get("scale", 1) + step.get("translation", 0)
        if odd := {axes[number].get("unit") for number in self._space} - {*_MILLIMETRES, None}:
            raise SubjectError(f"{folder} has the unit {odd.pop()!r}. Change it to one of {list(_MILLIMETRES)}.")
        units = [_MILLIMETRES.get(axes[number].get("unit") or "", 1) for number in self._space]
        self.affine: Array = np.diag([*scale[self._space] * units, 1])
        self.affine[:3, 3] = shift[self._space] * units

    def _arranged(self, sizes: Any) -> tuple[int, ...]:
        return 1 if self._channel is None else sizes[self._channel], *(sizes[number] for number in self._space)

    def __getitem__(self, box: tuple[slice, ...]) -> Array:
        spans = dict(zip([self._channel, *self._space], box, strict=False))
        own = tuple(spans.get(number, slice(None)) for number in range(len(self._array.shape)))
        values = np.asarray(self._array[own])
        order = sorted(range(values.ndim), key=lambda number: (number in self._space, number == self._channel))
        return values.transpose(order).reshape(-1, *(values.shape[number] for number in self._space))


def _after_fork() -> None:
    global _may_use_tensorstore
    _may_use_tensorstore = "tensorstore" not in sys.modules


system.at_fork(after_in_child=_after_fork)
