"""Find an array in a Zarr 2, Zarr 3 or OME-Zarr folder, and open it without reading it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from patchq.core import system
from patchq.core.errors import SubjectError
from patchq.data.files.remote.folders import names_in
from patchq.data.files.remote.urls import Url
from patchq.data.files.stores.arrays import KEPT_UNPACKED, is_remote_zarr, library, only_key
from patchq.data.files.stores.axes import Arranged, chunks_of, kind_of_axis
from patchq.data.files.stores.changes import Watch, changed_while_read
from patchq.data.files.stores.remote_zarr import METADATA, RemoteArray, metadata_in

_MILLIMETRES = {"picometer": 1e-9, "angstrom": 1e-7, "nanometer": 1e-6, "micrometer": 1e-3, "millimeter": 1}
_MILLIMETRES |= {"centimeter": 10, "decimeter": 100, "inch": 25.4, "meter": 1000}

_may_use_tensorstore = True
"""TensorStore aborts a process that was forked after its threads had started. The slower zarr reads there."""


class _Node(NamedTuple):
    """The metadata of a folder that is an array or a group."""

    is_array: bool
    metadata: dict[str, Any]
    attributes: dict[str, Any]
    multiscale: dict[str, Any] | None
    """OME's description of the image whose levels the group holds."""


def open_zarr(path: Path, key: str | None) -> Any:
    node_at = functools.cache(_node)
    if node_at(path) is None:
        raise SubjectError(f"{path} is a folder without Zarr's zarr.json, .zarray or .zgroup. Copy the store again.")
    folder = path / (key or "").strip("/")
    if (node := node_at(folder)) is None or not (node.is_array or node.multiscale):
        folder = path / only_key(path, key, [one.lstrip("/") or "." for one in _images_in(path, "")])
        node = node_at(folder)
    if node is not None and node.multiscale:
        node = node_at(folder := folder / node.multiscale["datasets"][0]["path"])
    if node is None or not node.is_array:
        raise SubjectError(f"{folder} is listed as the finest level, and is no array. Copy the store again.")
    if "pickle" in json.dumps([node.metadata.get(name) for name in ("codecs", "filters", "compressor")]):
        raise SubjectError(f"{folder} holds pickled objects, which could run any code. Save it as plain numbers.")
    folder = folder.absolute()
    array = RemoteArray(folder, node.metadata, node.attributes) if isinstance(folder, Url) else ZarrArray(folder, node)
    for parent in _parents_of(folder):
        multiscale = above.multiscale if (above := node_at(parent)) else None
        for level in multiscale["datasets"] if multiscale else ():
            if multiscale and parent / level["path"] == folder:
                return _ome_level(array, multiscale, level, folder)
    return array


def _node(folder: Path) -> _Node | None:
    if isinstance(folder, Url):
        files = metadata_in(folder)
    else:
        files = {name: json.loads((folder / name).read_bytes()) for name in METADATA if (folder / name).is_file()}
    if not files.keys() - {".zattrs"}:
        return None
    metadata = files.get("zarr.json") or files.get(".zarray", {})
    attributes = metadata.get("attributes") or files.get(".zattrs", {})
    multiscale = (attributes.get("ome", attributes).get("multiscales") or [None])[0]
    return _Node("shape" in metadata, metadata, attributes, multiscale)


def _parents_of(folder: Path) -> Iterator[Path]:
    """Yield the folders above one. Each of a URL's costs requests, so they end with its store."""
    while folder != (folder := folder.parent) and (not isinstance(folder, Url) or is_remote_zarr(folder)):
        yield folder


def _images_in(folder: Path, name: str) -> Iterator[str]:
    """Yield the names of the arrays below a folder. All the levels of an OME image count as one."""
    if (node := _node(folder)) is None:
        return
    if node.is_array or node.multiscale:
        yield name
    for child in () if node.is_array else names_in(folder):
        if not node.multiscale or child == "labels":
            yield from _images_in(folder / child, f"{name}/{child}")


def _opened(folder: Path, metadata: dict[str, Any]) -> Any:
    if _may_use_tensorstore:
        tensorstore = library("tensorstore", "zarr", folder)
        spec = {
            "driver": "zarr3" if metadata["zarr_format"] == 3 else "zarr",
            "kvstore": {"driver": "file", "path": str(folder)},
            "recheck_cached_data": "open",  # A chunk from an earlier visit is used only if its file is unchanged.
        }
        with contextlib.suppress(ValueError):  # zarr knows more codecs and dtypes.
            return tensorstore.open(spec, read=True, context=_shared_context(tensorstore)).result()
    return library("zarr", "zarr", folder).open_array(str(folder), mode="r")


@functools.cache
def _shared_context(tensorstore: Any) -> Any:
    """Return one pool of unpacked chunks for all visits. A new pool's page faults would cost a quarter of the speed."""
    return tensorstore.Context({"cache_pool": {"total_bytes_limit": KEPT_UNPACKED}})


class ZarrArray:
    """An open Zarr array. A chunk that has no file reads as the fill value, unless it went while the array was open."""

    def __init__(self, folder: Path, node: _Node) -> None:
        self._folder, self._opened_at, metadata = str(folder), time.time_ns(), node.metadata
        is_third = metadata["zarr_format"] == 3
        self._watch = Watch([folder / ("zarr.json" if is_third else ".zarray")])
        self._array = array = _opened(folder, metadata)
        self.shape, self.chunks = tuple(array.shape), chunks_of(array)
        self.dtype = getattr(array.dtype, "numpy_dtype", array.dtype)
        self._hides_empty_shards = bool(getattr(array, "shards", None))  # zarr fills them, and TensorStore raises.
        self.attrs, self.dimension_names = node.attributes, metadata.get("dimension_names")
        self._file_shape = metadata["chunk_grid"]["configuration"]["chunk_shape"] if is_third else metadata["chunks"]
        encoding: Any = metadata["chunk_key_encoding"] if is_third else {"name": "v2"}
        self._prefix = ["c"] if encoding["name"] == "default" else []
        given = encoding.get("configuration", {}).get("separator") or metadata.get("dimension_separator")
        self._separator = given or ("/" if self._prefix else ".")

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_array"), name)

    def __getitem__(self, box: Any) -> Any:
        if not (isinstance(box, tuple) and len(box) == len(self.shape) and all(type(one) is slice for one in box)):
            return self._array[box]  # A subclass of the reader picks a volume, which TensorStore leaves unread.
        values = np.asarray(self._array[box])
        self._watch.require_unchanged()
        spans = [span.indices(size) for span, size in zip(box, self.shape, strict=True)]
        numbers = [range(a // n, -(-b // n)) for (a, b, _), n in zip(spans, self._file_shape, strict=True)]
        # Removing or writing a chunk changes its folder's time. There are far fewer folders than chunks.
        folders = self._files(numbers[:-1]) if self._separator == "/" else [self._folder]
        if any(map(self._is_newer, folders)) and any(map(self._is_newer, self._files(numbers))):
            raise changed_while_read(self._folder)
        for shard in self._files(numbers) if self._hides_empty_shards else ():
            if os.path.isfile(shard) and not os.path.getsize(shard):
                raise ValueError(f"{shard} is empty")
        return values

    def _files(self, numbers: list[range]) -> Iterator[str]:
        keys = (self._separator.join([*self._prefix, *map(str, key)]) for key in itertools.product(*numbers))
        return (f"{self._folder}/{key}" for key in keys)

    def _is_newer(self, name: str) -> bool:
        """Tell whether a file has changed since the array was opened. If it is missing, its folder tells."""
        try:
            return self._opened_at < os.stat(name).st_mtime_ns <= time.time_ns()
        except FileNotFoundError:
            return name == self._folder or self._is_newer(os.path.dirname(name))


def _ome_level(array: Any, multiscale: dict[str, Any], level: dict[str, Any], folder: Path) -> Arranged:
    """Return one level of an OME image, with its affine in millimetres."""
    axes = [{"name": axis} if isinstance(axis, str) else axis for axis in multiscale.get("axes", "tczyx")]
    kinds = [axis.get("type") or kind_of_axis(axis["name"]) for axis in axes]
    space = [number for number, kind in enumerate(kinds) if kind == "space"]
    names, shape = ", ".join(axis["name"] for axis in axes), tuple(array.shape)
    if len(space) != 3 or len(shape) != len(axes):
        raise SubjectError(f"{folder} has the axes {names} and the shape {shape}. It needs three axes of space.")
    if "time" in kinds and (count := shape[kinds.index("time")]) > 1:
        raise SubjectError(
            f"{folder} is a time series of {count} volumes. Save one of them, or pick it in a subclass's open()."
        )
    scale, shift = np.ones(len(axes)), np.zeros(len(axes))
    for step in (*level.get("coordinateTransformations", ()), *multiscale.get("coordinateTransformations", ())):
        scale, shift = scale * step.get("scale", 1), shift * step.get("scale", 1) + step.get("translation", 0)
    if odd := {axes[number].get("unit") for number in space} - {*_MILLIMETRES, None}:
        raise SubjectError(f"{folder} has the unit {odd.pop()!r}. Change it to one of {list(_MILLIMETRES)}.")
    units = [_MILLIMETRES.get(axes[number].get("unit") or "", 1) for number in space]
    affine = np.diag([*scale[space] * units, 1])
    affine[:3, 3] = shift[space] * units
    return Arranged(array, kinds, folder, affine)


def _after_fork() -> None:
    global _may_use_tensorstore
    _may_use_tensorstore = "tensorstore" not in sys.modules


system.at_fork(after_in_child=_after_fork)
