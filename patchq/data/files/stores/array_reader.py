"""`ArrayReader`, and the voxels that it reads box by box."""

from __future__ import annotations

import contextlib
import itertools
import math
import mmap
import numbers
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from patchq.core.errors import ArgumentError, PatchqError, SubjectError, described, error_like
from patchq.core.grids import agree
from patchq.core.machine import memory_limit, pretty_size
from patchq.core.refusals import is_allowed, recording, refuse
from patchq.core.voxels import (
    ORIGIN,
    Array,
    ArrayVoxels,
    Box,
    Triple,
    Voxels,
    bits_dtype,
    copy_box,
    dimensions,
    tensor_of,
)
from patchq.data.files import watching
from patchq.data.files.members import extension, has_known_members
from patchq.data.files.remote.downloads import on_disk
from patchq.data.files.remote.urls import as_path, was_a_url
from patchq.data.files.stores import hdf5
from patchq.data.files.stores.arrays import PLAIN_ARRAYS, MappedArray, is_array_file, is_remote_zarr, open_array
from patchq.data.files.stores.axes import Arranged, arranged, channels_seem_last, chunks_of, refuse_channels_last
from patchq.data.files.stores.changes import Watch
from patchq.data.files.stores.remote_zarr import RemoteArray
from patchq.data.files.stores.zarr_stores import ZarrArray, open_zarr
from patchq.data.files.trees import store_stamps

WIDENED = {"bool": "uint8", "uint16": "int32", "uint32": "int64", "uint64": "int64"}
_DTYPES = ("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64", "complex64", "complex128")
_PIECE = 1 << 22  # Voxels in a piece, unless one chunk has more.
_MOST_VOXELS = 1 << 40  # Reading more than this in pieces would take days.
_ROWS = 64  # An array without chunks is read in pieces of one plane and at least this many rows.


class ArrayReader:
    """A TorchIO `reader` for `.npy`, `.npz`, HDF5, Zarr, OME-Zarr and `.b2nd` arrays.

    TorchIO reads the whole array with it. A queue whose dataset has no transform reads only the boxes that it needs.
    The voxels keep their stored order, and four axes without names have their channels first.

    Args:
        key: The array's name in the file. By default the only array, or OME's finest level.
        spacing: The voxels' size in mm: one number, or one for each stored axis. By default the store's own, or else 1.
        channels_last: Whether the channels are the last of four axes. It is ignored if the store names its axes.

    Raises:
        ArgumentError: If `key` is not text, or `spacing` is not one or three numbers above 0.

    Example:
        >>> import numpy, tempfile, torchio as tio
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     numpy.save(f"{folder}/scan.npy", numpy.zeros((20, 30, 40), numpy.int16))
        ...     image = tio.ScalarImage(f"{folder}/scan.npy", reader=ArrayReader(spacing=0.5))
        ...     image.load()
        >>> image.shape, image.spacing
        ((1, 20, 30, 40), (0.5, 0.5, 0.5))
    """

    # A subclass may have a constructor that does not set these.
    key: str | None = None
    spacing: tuple[float, ...] | None = None
    channels_last = False

    def __init__(
        self, key: str | None = None, *, spacing: float | Sequence[float] | None = None, channels_last: bool = False
    ) -> None:
        if not isinstance(key, str | None):
            raise error_like(ArgumentError, TypeError, f"key must be an array's name, such as '0', not {key!r}.")
        sizes = np.ravel(np.array(1 if spacing is None else spacing, object)).tolist()
        if len(sizes) not in (1, 3) or not all(isinstance(n, numbers.Real) and 0 < float(n) < math.inf for n in sizes):
            raise ArgumentError(f"spacing must be one number above 0 or three, in mm, not {spacing!r}.")
        self.key, self.channels_last = key, bool(channels_last)
        self.spacing = None if spacing is None else tuple(map(float, sizes * (3 // len(sizes))))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.key!r}, spacing={self.spacing}, channels_last={self.channels_last})"

    def __call__(self, path: str | os.PathLike[str]) -> tuple[torch.Tensor, Array]:
        with on_disk(as_path(path)) as file:
            voxels = StoredVoxels(self, [file], keeps_nans=True)
            voxels.require_room(
                "Save a smaller part or a coarser level of it. A Queue reads only its patches if the dataset has no "
                "transform. Use patch_transform there."
            )
            return tensor_of(voxels.cut(Box(ORIGIN, voxels.shape[1:]))), voxels.affine

    def open(self, path: Path) -> Any:
        """Return the array, unread: anything with a `shape`, a `dtype` and slicing. Override it for another store.

        It is called for each visit, in the process that reads.

        Args:
            path: The image's path.

        Raises:
            SubjectError: If the path is missing, the key is not there, or the format's library is missing.

        Example:
            >>> import numpy, tempfile
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     numpy.savez(f"{folder}/case.npz", ct=numpy.zeros((9, 9, 9)), mask=numpy.zeros((20, 30, 40), bool))
            ...     ArrayReader("mask").open(f"{folder}/case.npz").shape
            (20, 30, 40)
        """
        if is_remote_zarr(path := as_path(path)):
            return open_zarr(path, self.key)
        if not path.exists():
            fix = "Restore it, or drop the subject."
            if was_a_url(path):
                fix = "To read a URL, list it with patchq.load_subjects, or open it in a subclass's open()."
            raise error_like(SubjectError, FileNotFoundError, f"{path} does not exist. {fix}")
        if path.is_dir() and path.suffix != ".b2nd":
            return open_zarr(path, self.key)
        return open_array(path, self.key) if extension(path) in PLAIN_ARRAYS else hdf5.open_hdf5(path, self.key)


def further_files(reader: Any, path: Path) -> list[Path]:
    """Return the other files that hold an image's voxels: an HDF5 array's link target, sources or raw files.

    A `reader` of None is the one that `load_subjects` gives.
    """
    if has_known_members(path) or extension(path) in PLAIN_ARRAYS or not isinstance(reader, ArrayReader | None):
        return []
    if (reader is None and not is_array_file(path)) or not path.is_file():
        return []
    try:
        return _others(hdf5.files_of((reader or ArrayReader()).open(path)), path)
    except Exception:  # Reading the image names the cause.
        return []


def _others(files: list[Path], path: Path) -> list[Path]:
    return [file for file in files if os.path.abspath(file) != os.path.abspath(path)]


class StoredVoxels:
    """The voxels of an image that stay in their stores. Each further path adds channels.

    In what is read, NaN becomes 0 and infinity is refused, unless `keeps_nans` is set. By default it is set if the
    kind "NaN" is allowed now, since the boxes are read later.
    """

    def __init__(self, reader: ArrayReader, paths: Sequence[Path], keeps_nans: bool | None = None) -> None:
        self.reader, self.paths = reader, paths
        self.keeps_nans = is_allowed("NaN") if keeps_nans is None else keeps_nans
        first, *others = self._stores = [_Store(reader, path) for path in paths]
        for other in others:
            if other.shape[1:] != first.shape[1:]:
                sizes = " and ".join(f"{one.path} is {dimensions(one.shape[1:])}" for one in (first, other))
                raise SubjectError(f"{sizes}, so they cannot be channels of one image. Resample them to one grid.")
        self.shape: tuple[Any, ...] = (sum(store.shape[0] for store in self._stores), *first.shape[1:])
        self.dtype, self.chunks = first.dtype, first.chunks
        for other in others:
            self.dtype = torch.promote_types(self.dtype, other.dtype)
        stated = {store.path: store.affine for store in self._stores if store.affine is not None}
        self.has_geometry, self.affine = bool(stated), next(iter(stated.values()), np.eye(4))
        for path in (path for path, affine in [*stated.items()][1:] if not agree(first.shape[1:], self.affine, affine)):
            cause = f"{path} and {next(iter(stated))} are channels of one image, and differ in spacing or origin."
            refuse("ambiguous", f"{cause} Resample them to one grid.")
        self.further_files = [file for store in self._stores for file in store.further_files]
        self.is_remote = any(isinstance(store.opened, RemoteArray) for store in self._stores)
        self.allows_threads = all(_allows_threads(store.opened) for store in self._stores)

    def stamps(self) -> list[list[Any]]:
        """Return values for each store that change when it does. They are empty where nothing tells."""
        own = [s.opened.stamps if isinstance(s.opened, RemoteArray) else store_stamps(s.path) for s in self._stores]
        return [*own, *map(store_stamps, self.further_files)]

    def __reduce__(self) -> tuple[Any, ...]:
        return _opened_again, (self.reader, self.paths, self.keeps_nans, [store.watch for store in self._stores])

    def as_stored(self) -> StoredVoxels:
        """Return the same voxels, with their NaNs and infinities."""
        (other := object.__new__(StoredVoxels)).__dict__.update(vars(self), keeps_nans=True)
        return other

    def read(self, start: Triple, out: Array) -> None:
        for store in self._stores:
            out[: store.shape[0]] = store.values(Box(start, out.shape[1:]))
            self._vet(store, out[: store.shape[0]])
            out = out[store.shape[0] :]

    def cut(self, box: Box) -> ArrayVoxels:
        """Return a box in memory of its own. The library's result is not copied if it is in the right form already."""
        if len(self._stores) > 1:
            return copy_box(self, box.start, (self.shape[0], *box.size))
        values = self._stores[0].values(box)
        is_lent = isinstance(values.base, np.ndarray | mmap.mmap) or not values.flags.writeable
        values = values.astype(bits_dtype(self.dtype), order="C", copy=is_lent)
        self._vet(self._stores[0], values)
        return ArrayVoxels(values.reshape(self.shape[0], *box.size), self.dtype)

    def _vet(self, store: _Store, values: Array) -> None:
        """Judge a box that has been copied out of its store, and replace its NaNs."""
        store.watch.require_unchanged()
        if self.keeps_nans or values.dtype.kind not in "fc" or _has_finite_mean(values):
            return
        values[np.isnan(values)] = 0
        if np.isinf(values).any():
            refuse("NaN", f"{store.path} has infinite voxels. Replace them, for example with numpy.nan_to_num.")

    def require_room(self, fix: str) -> None:
        """Refuse to read the whole image if it cannot fit in memory."""
        if (size := math.prod(self.shape) * self.dtype.itemsize) > memory_limit():
            facts = f"holds {pretty_size(size)} of voxels, more than the {pretty_size(memory_limit())} of memory here"
            raise error_like(SubjectError, MemoryError, f"{self.paths[0]} {facts}. {fix}")


def _allows_threads(array: Any) -> bool:
    """Tell whether an array is known to be safe for several threads. A user's own may share a file's position."""
    library = type(array).__module__.partition(".")[0]
    return isinstance(array, RemoteArray | ZarrArray | MappedArray) or library in ("zarr", "tensorstore")


def _has_finite_mean(values: Array) -> bool:
    """This is the quickest way to see that no value is NaN or infinite. torch takes no reversed array."""
    return min(values.strides) >= 0 and math.isfinite(abs(torch.from_numpy(values).mean().item()))


def _opened_again(reader: ArrayReader, paths: Sequence[Path], keeps_nans: bool, watches: list[Watch]) -> StoredVoxels:
    """Open stores that another process has opened and judged."""
    with recording(lets_all_pass=True):
        voxels = StoredVoxels(reader, paths, keeps_nans)
    for store, watch in zip(voxels._stores, watches, strict=True):
        store.watch = watch
    return voxels


class _Store:
    """One open array, seen with its channels first and in a dtype that torch has. Its affine is None if unstated."""

    def __init__(self, reader: ArrayReader, path: Path) -> None:
        self.path, self.watch = path, Watch([])
        with self._naming("opened"):
            array = reader.open(path)
            self.opened = array.array if isinstance(array, Arranged) else array
            self.further_files = _others(hdf5.files_of(array), path)
            self.watch = Watch([path, *self.further_files])  # Only now, since a subclass may fetch the file.
            array, self.affine = arranged(array, path, needs_spacing=reader.spacing is None)
            shape, stored = tuple(map(int, array.shape)), np.dtype(getattr(array.dtype, "numpy_dtype", array.dtype))
            self._array, chunks = array, chunks_of(array)
        for file in self.further_files:
            watching.note(file)
        if len(shape) not in (3, 4) or min(shape) < 1:
            raise SubjectError(
                f"{path} holds an array of shape {shape}, and a volume has three axes, or four with its channels. "
                "Give a picture a third axis of length 1, or pick one volume of a series in a subclass's open()."
            )
        if (name := WIDENED.get(stored.name, stored.name)) not in _DTYPES:
            raise SubjectError(f"{path} holds {stored} values, which torch has no dtype for. Save them as numbers.")
        self.dtype: torch.dtype = getattr(torch, name)
        self._channel = None if len(shape) == 3 else 3 * (reader.channels_last and not isinstance(array, Arranged))
        if self._channel == 0 and not isinstance(array, Arranged) and channels_seem_last(shape):
            refuse_channels_last(path, shape)
        space = slice(1, 4) if self._channel == 0 else slice(3)
        self.shape = (1 if self._channel is None else shape[self._channel], *shape[space])
        has_chunks = isinstance(chunks, Sequence) and all(isinstance(n, numbers.Integral) for n in chunks)
        self.chunks = tuple(map(int, chunks[space])) if has_chunks else (1, _ROWS, self.shape[3])
        if has_chunks and (size := math.prod(chunks) * stored.itemsize) > memory_limit():
            facts = f"has chunks of {pretty_size(size)}, more than the {pretty_size(memory_limit())} of memory here"
            raise error_like(SubjectError, MemoryError, f"{path} {facts}. Save it with smaller chunks.")
        if reader.spacing is not None:
            own = np.eye(4) if self.affine is None else self.affine
            self.affine = np.diag([*reader.spacing, 1]) @ (own / own.diagonal()[:, None])

    def values(self, box: Box) -> Array:
        every, *space = box.slices
        spans = tuple(space) if self._channel is None else (*space, every) if self._channel else box.slices
        self.watch.require_unchanged()  # A library that is misled by a new file may crash.
        with self._naming(f"read at {box.start}"):
            values = np.asarray(self._array[spans])
        if values.dtype.name == "uint64" and values.max() >= 1 << 63:
            raise SubjectError(f"{self.path} holds {values.max()}, which does not fit in int64. Renumber its values.")
        return np.moveaxis(values, 3, 0) if self._channel else values

    @contextlib.contextmanager
    def _naming(self, action: str) -> Iterator[None]:
        try:
            yield
        except PatchqError:
            raise
        except Exception as error:
            self.watch.require_unchanged()
            fix = "If it is damaged or truncated, copy or export it again."
            message = f"{self.path} cannot be {action} ({described(error)}). {fix}"
            raise error_like(SubjectError, type(error), message) from error


def boxes_of(image: Voxels) -> list[Box]:
    """Split a stored image into boxes of whole chunks that take little memory. Any other image is one box."""
    _, width, height, depth = image.shape
    if not isinstance(image, StoredVoxels):
        return [Box(ORIGIN, (width, height, depth))]
    if math.prod(image.shape) > _MOST_VOXELS:
        raise SubjectError(
            f"{image.paths[0]} is {dimensions(image.shape[1:])}, and at most {_MOST_VOXELS:,} voxels can be read "
            "from end to end. Save a smaller part or a coarser level of it."
        )
    shape, size = (width, height, depth), list(map(min, image.chunks, (width, height, depth)))
    for axis in (2, 0, 1):  # Rows come last, since a sampler later reads as many rows as a box has.
        size[axis] = min(shape[axis], size[axis] * max(1, _PIECE // (image.shape[0] * math.prod(size))))
    p, q, r = size
    starts = itertools.product(*map(range, ORIGIN, shape, size))
    return [Box((i, j, k), (min(p, width - i), min(q, height - j), min(r, depth - k))) for i, j, k in starts]


def pieces_of(image: Voxels, boxes: Sequence[Box] | None = None) -> Iterator[torch.Tensor]:
    """Yield an image's voxels in each of `boxes`, which by default are its own `boxes_of`."""
    return (tensor_of(image, start, (image.shape[0], *size)) for start, size in boxes or boxes_of(image))
