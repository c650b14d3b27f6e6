"""Open an array in a NumPy or Blosc2 file without reading it, and choose among a file's arrays."""

from __future__ import annotations

import contextlib
import importlib
import math
import os
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from patchq.core.errors import SubjectError, error_like, first_few
from patchq.core.voxels import Array
from patchq.data.files.members import extension
from patchq.data.files.remote.urls import Url
from patchq.data.files.stores.changes import changed_while_read

ARRAY_FILE = re.compile(r"\.(npy|npz|h5|hdf5?|he5|b2nd)$|\.zarr($|[/\\])", re.IGNORECASE)
PLAIN_ARRAYS = (".npy", ".npz", ".b2nd")
KEPT_UNPACKED = 128 << 20
"""The most bytes of unpacked chunks that a process keeps of Zarr stores, and of each open HDF5 array."""


def is_array_file(path: Path) -> bool:
    """Tell by its name whether a file holds a plain array. An HDF5 file that ITK wrote is an image for TorchIO."""
    if not ARRAY_FILE.search(str(path)):
        return False
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return not re.match(rb"\x89HDF.*ITKImage", file.read(1024), re.DOTALL)
    return True


def is_zarr(path: Path) -> bool:
    """Tell whether a path is a Zarr folder. A URL is known by its name."""
    return is_remote_zarr(path) or any((path / name).is_file() for name in ("zarr.json", ".zarray", ".zgroup"))


def is_remote_zarr(path: Path) -> bool:
    return isinstance(path, Url) and re.search(r"(?i)\.zarr($|/)", path.key) is not None


def library(name: str, extra: str, path: Path) -> Any:
    """Import an optional library, or raise an error that names its extra."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        message = f'Reading {path} needs {name}. Install it with: pip install "patchq[{extra}]"'
        raise error_like(SubjectError, ImportError, message) from error


def only_key(path: Path, key: str | None, keys: Sequence[str]) -> str:
    """Return the file's only array if there is no `key`. Otherwise raise an error that lists the arrays."""
    if key is None and len(keys) == 1:
        return keys[0]
    if not keys:
        raise SubjectError(f"{path} holds no array. Copy or export it again.")
    shown = first_few(map(repr, keys), 20)
    cause = "holds several arrays" if key is None else f"has no array {key!r}"
    message = f"{path} {cause}. Choose among {shown}, as in reader=patchq.ArrayReader({keys[0]!r})."
    raise error_like(SubjectError, KeyError, message)


def open_array(path: Path, key: str | None) -> Any:
    """Open a file that has one of the `PLAIN_ARRAYS` endings."""
    kind = extension(path)
    if kind == ".npz":
        return ZippedArray(path, key)
    if key is not None:
        raise error_like(SubjectError, KeyError, f"{path} holds one array, which has no name. Leave out key={key!r}.")
    return MappedArray(path) if kind == ".npy" else _open_blosc2(path)


def _npy_header(file: Any, size: int) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Return the shape, whether the order is Fortran's, and the dtype. The file has `size` bytes."""
    is_first = np.lib.format.read_magic(file) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
    shape, is_fortran, dtype = read(file)
    if (needed := file.tell() + math.prod(shape) * dtype.itemsize) > size and not dtype.hasobject:
        raise ValueError(f"it is truncated: its shape {shape} needs {needed:,} bytes, and it has {size:,}")
    return shape, is_fortran, dtype


class MappedArray:
    """The array in a `.npy` file. Each read maps the file anew, so the pages that were read do not add up."""

    def __init__(self, path: Path) -> None:
        with open(path, "rb") as file:
            self.shape, is_fortran, self.dtype = _npy_header(file, os.fstat(file.fileno()).st_size)
        self._path = path
        self.chunks = [n if axis < 2 else 1 for axis, n in enumerate(self.shape)] if is_fortran else None

    def __getitem__(self, box: Any) -> Array:
        array = np.load(self._path, mmap_mode="r", allow_pickle=False)
        if (array.shape, array.dtype) != (self.shape, self.dtype):  # Some file systems keep times in whole seconds.
            raise changed_while_read(self._path)
        return np.asarray(array[box])


class ZippedArray:
    """An array in a `.npz` file. It can only be read whole."""

    def __init__(self, path: Path, key: str | None) -> None:
        with zipfile.ZipFile(path) as archive:
            keys = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
            self._path, self._key = path, key if key in keys else only_key(path, key, keys)
            with archive.open(f"{self._key}.npy") as file:
                self.shape, _, self.dtype = _npy_header(file, archive.getinfo(f"{self._key}.npy").file_size)

    def __getitem__(self, box: Any) -> Array:
        with np.load(self._path, allow_pickle=False) as archive:
            return np.asarray(archive[self._key][box])


def _open_blosc2(path: Path) -> Any:
    import blosc2

    # blosc2.open would also run any expression or function that the file holds. Threads would not survive a fork.
    array = blosc2.blosc2_ext.open(str(path), "r", 0, dparams={"nthreads": 1})
    if not isinstance(array, blosc2.NDArray) or any(
        n in array.schunk.meta for n in ("LazyArray", "proxy-source", "b2o")
    ):
        raise SubjectError(f"{path} holds no stored array. Save its values with blosc2.asarray.")
    return array
