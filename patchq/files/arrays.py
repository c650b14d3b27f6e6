"""Open an array in a NumPy, HDF5 or Blosc2 file without reading it, and choose among a file's arrays."""

from __future__ import annotations

import contextlib
import importlib
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from patchq.errors import SubjectError, error_like, first_few
from patchq.files.members import extension
from patchq.voxels import Array

ARRAY_FILE = re.compile(r"\.(npy|npz|h5|hdf5?|he5|b2nd)$|\.zarr($|[/\\])", re.IGNORECASE)
KEPT_UNPACKED = 128 << 20
"""The most bytes of unpacked chunks that a process keeps of Zarr stores, and of each open HDF5 array."""


def is_array_file(path: Path) -> bool:
    """Tell by its name whether a file holds a plain array. An HDF5 file that ITK wrote is an image for TorchIO."""
    if not ARRAY_FILE.search(str(path)):
        return False
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return not re.match(rb"\x89HDF.*ITKImage", file.read(1024), re.DOTALL)
    return True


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
    kind = extension(path)
    if kind == ".npz":
        return ZippedArray(path, key)
    if kind not in (".npy", ".b2nd"):
        return _open_hdf5(path, key)
    if key is not None:
        raise error_like(SubjectError, KeyError, f"{path} holds one array, which has no name. Leave out key={key!r}.")
    return _MappedArray(path) if kind == ".npy" else _open_blosc2(path)


def _npy_header(file: Any) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Return the shape, whether the order is Fortran's, and the dtype."""
    is_first = np.lib.format.read_magic(file) == (1, 0)
    return (np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0)(file)


class _MappedArray:
    """The array in a `.npy` file. Each read maps the file anew, so the pages that were read do not add up."""

    def __init__(self, path: Path) -> None:
        with open(path, "rb") as file:
            self.shape, is_fortran, self.dtype = _npy_header(file)
        self._path = path
        self.chunks = [n if axis < 2 else 1 for axis, n in enumerate(self.shape)] if is_fortran else None

    def __getitem__(self, box: Any) -> Array:
        return np.asarray(np.load(self._path, mmap_mode="r", allow_pickle=False)[box])


class ZippedArray:
    """An array in a `.npz` file. It can only be read whole."""

    def __init__(self, path: Path, key: str | None) -> None:
        with zipfile.ZipFile(path) as archive:
            keys = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
            self._path, self._key = path, key if key in keys else only_key(path, key, keys)
            with archive.open(f"{self._key}.npy") as file:
                self.shape, _, self.dtype = _npy_header(file)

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


def _open_hdf5(path: Path, key: str | None) -> Any:
    h5py = library("h5py", "hdf5", path)
    with contextlib.suppress(ImportError):
        importlib.import_module("hdf5plugin")  # It adds filters such as Blosc to h5py.
    options = {"rdcc_nbytes": KEPT_UNPACKED, "rdcc_nslots": 10007, "rdcc_w0": 0}
    try:
        file = h5py.File(path, "r", locking=False, **options)  # A lock would keep others from rewriting the file.
    except OSError:  # This process may have it open with a lock already.
        file = h5py.File(path, "r", **options)

    if key is None or not isinstance(file.get(key), h5py.Dataset):
        names: list[str] = []
        file.visit(names.append)
        found = [name for name in names if isinstance(file[name], h5py.Dataset)]
        key = only_key(path, key, [name for name in found if file[name].ndim >= 3] or found)
    if (array := file[key]).id.get_create_plist().get_nfilters():
        return array
    # With a cache, HDF5 reads whole chunks even if they are not packed. That is slower than reading only the box.
    del array
    (access := h5py.h5p.create(h5py.h5p.DATASET_ACCESS)).set_chunk_cache(521, 1 << 20, 0.75)
    return h5py.Dataset(h5py.h5d.open(file.id, key.encode(), access), readonly=True)
