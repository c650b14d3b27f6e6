"""`ArrayReader`, and the voxels that it reads box by box."""

from __future__ import annotations

import contextlib
import itertools
import math
import mmap
import numbers
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from patchq.errors import ArgumentError, PatchqError, SubjectError, described, error_like
from patchq.files.arrays import open_array
from patchq.files.zarr_stores import OmeArray, chunks_of, open_zarr
from patchq.machine import memory_limit, pretty_size
from patchq.voxels import ORIGIN, Array, ArrayVoxels, Box, Triple, Voxels, bits_dtype, copy_box, dimensions, tensor_of

_URL = re.compile(r"(^|[/\\])(s3|gs|gcs|az|abfs|ftp|https?):[/\\]")
WIDENED = {"bool": "uint8", "uint16": "int32", "uint32": "int64", "uint64": "int64"}
_DTYPES = ("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64", "complex64", "complex128")
_PIECE = 1 << 22  # Voxels in a piece, unless one chunk has more.
_ROWS = 64  # An array without chunks is read in pieces of one plane and at least this many rows.


class ArrayReader:
    """A TorchIO `reader` for `.npy`, `.npz`, HDF5, Zarr, OME-Zarr and `.b2nd` arrays.

    TorchIO reads the whole array with it. A queue whose dataset has no transform reads only the boxes that it needs.
    The voxels keep their stored order, and an array of four axes has its channels first.

    Args:
        key: The array's name in the file. By default the only array, or OME's finest level.
        spacing: The voxels' size in mm: one number, or one for each stored axis. By default OME's, or else 1.
        channels_last: Whether the channels are the last of four axes. An OME image names its own axes.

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
        voxels = StoredVoxels(self, [Path(path)])
        voxels.require_room("A Queue reads only its patches if the dataset has no transform. Use patch_transform.")
        return tensor_of(voxels.cut(Box(ORIGIN, voxels.shape[1:]))), voxels.affine

    def open(self, path: Path) -> Any:
        """Return the array, unread: anything with a `shape`, a `dtype` and slicing. Override it for another store.

        It is called for each visit, in the process that reads.

        Args:
            path: The image's path.

        Raises:
            SubjectError: If the path is missing or remote, the key is not there, or the format's library is missing.

        Example:
            >>> import numpy, tempfile
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     numpy.savez(f"{folder}/case.npz", ct=numpy.zeros((9, 9, 9)), mask=numpy.zeros((20, 30, 40), bool))
            ...     ArrayReader("mask").open(f"{folder}/case.npz").shape
            (20, 30, 40)
        """
        if not (path := Path(path)).exists():
            fix = "Restore it, or drop the subject."
            if _URL.search(str(path)):
                fix = "URLs are not read. Copy the store to a disk, or open it in a subclass's open()."
            raise error_like(SubjectError, FileNotFoundError, f"{path} does not exist. {fix}")
        return open_zarr(path, self.key) if path.is_dir() and path.suffix != ".b2nd" else open_array(path, self.key)


class StoredVoxels:
    """The voxels of an image that stay in their stores. Each further path adds channels."""

    def __init__(self, reader: ArrayReader, paths: Sequence[Path]) -> None:
        self.reader, self.paths = reader, paths
        first, *others = self._stores = [_Store(reader, path) for path in paths]
        for other in others:
            if other.shape[1:] != first.shape[1:]:
                sizes = " and ".join(f"{one.path} is {dimensions(one.shape[1:])}" for one in (first, other))
                raise SubjectError(f"{sizes}, so they cannot be channels of one image. Resample them to one grid.")
        self.shape: tuple[Any, ...] = (sum(store.shape[0] for store in self._stores), *first.shape[1:])
        self.dtype, self.affine, self.chunks = first.dtype, first.affine, first.chunks
        for other in others:
            self.dtype = torch.promote_types(self.dtype, other.dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredVoxels, (self.reader, self.paths)  # The other process opens them again.

    def read(self, start: Triple, out: Array) -> None:
        for store in self._stores:
            out[: store.shape[0]] = store.values(Box(start, out.shape[1:]))
            out = out[store.shape[0] :]

    def cut(self, box: Box) -> ArrayVoxels:
        """Return a box in memory of its own. The library's result is not copied if it is in the right form already."""
        if len(self._stores) > 1:
            return copy_box(self, box.start, (self.shape[0], *box.size))
        values = self._stores[0].values(box)
        is_lent = isinstance(values.base, np.ndarray | mmap.mmap) or not values.flags.writeable
        values = values.astype(bits_dtype(self.dtype), order="C", copy=is_lent)
        return ArrayVoxels(values.reshape(self.shape[0], *box.size), self.dtype)

    def require_room(self, fix: str) -> None:
        """Refuse to read the whole image if it cannot fit in memory."""
        if (size := math.prod(self.shape) * self.dtype.itemsize) > memory_limit():
            facts = f"holds {pretty_size(size)} of voxels, more than the {pretty_size(memory_limit())} of memory here"
            raise error_like(SubjectError, MemoryError, f"{self.paths[0]} {facts}. {fix}")


class _Store:
    """One open array, seen with its channels first and in a dtype that torch has."""

    def __init__(self, reader: ArrayReader, path: Path) -> None:
        self.path = path
        with self._naming("opened"):
            array = self._array = reader.open(path)
            shape, stored = tuple(map(int, array.shape)), np.dtype(getattr(array.dtype, "numpy_dtype", array.dtype))
            chunks = chunks_of(array)
        if len(shape) not in (3, 4) or not all(shape):
            raise SubjectError(
                f"{path} holds an array of shape {shape}, and a volume has three axes, or four with its channels. "
                "Give a picture a third axis of length 1, or pick one volume of a series in a subclass's open()."
            )
        if (name := WIDENED.get(stored.name, stored.name)) not in _DTYPES:
            raise SubjectError(f"{path} holds {stored} values, which torch has no dtype for. Save them as numbers.")
        self.dtype: torch.dtype = getattr(torch, name)
        self._channel = None if len(shape) == 3 else 3 * (reader.channels_last and not isinstance(array, OmeArray))
        space = slice(1, 4) if self._channel == 0 else slice(3)
        self.shape = (1 if self._channel is None else shape[self._channel], *shape[space])
        has_chunks = isinstance(chunks, Sequence) and all(isinstance(n, numbers.Integral) for n in chunks)
        self.chunks = tuple(map(int, chunks[space])) if has_chunks else (1, _ROWS, self.shape[3])
        self.affine = array.affine if isinstance(array, OmeArray) else np.eye(4)
        if reader.spacing is not None:
            self.affine = np.diag([*reader.spacing, 1]) @ (self.affine / self.affine.diagonal()[:, None])

    def values(self, box: Box) -> Array:
        every, *space = box.slices
        spans = tuple(space) if self._channel is None else (*space, every) if self._channel else box.slices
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
            message = f"{self.path} cannot be {action} ({described(error)}). If it is damaged, copy or export it again."
            raise error_like(SubjectError, type(error), message) from error


def boxes_of(image: Voxels) -> list[Box]:
    """Split a stored image into boxes of whole chunks that take little memory. Any other image is one box."""
    _, width, height, depth = image.shape
    if not isinstance(image, StoredVoxels):
        return [Box(ORIGIN, (width, height, depth))]
    shape, size = (width, height, depth), list(map(min, image.chunks, (width, height, depth)))
    for axis in (2, 0, 1):  # Rows come last, since a sampler later reads as many rows as a box has.
        size[axis] = min(shape[axis], size[axis] * max(1, _PIECE // (image.shape[0] * math.prod(size))))
    p, q, r = size
    starts = itertools.product(*map(range, ORIGIN, shape, size))
    return [Box((i, j, k), (min(p, width - i), min(q, height - j), min(r, depth - k))) for i, j, k in starts]


def pieces_of(image: Voxels, boxes: Sequence[Box] | None = None) -> Iterator[torch.Tensor]:
    """Yield an image's voxels in each of `boxes`, which by default are its own `boxes_of`."""
    return (tensor_of(image, start, (image.shape[0], *size)) for start, size in boxes or boxes_of(image))
