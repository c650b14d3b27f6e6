"""Read a Zarr array in a storage chunk by chunk. zarr unpacks the chunks, and patchq makes the requests."""

from __future__ import annotations

import asyncio
import functools
import json
import math
from typing import Any

import numpy as np

from patchq.core.errors import SubjectError, error_like
from patchq.data.files import watching
from patchq.data.files.remote.client import client_of
from patchq.data.files.remote.downloads import look_of
from patchq.data.files.remote.urls import Url
from patchq.data.files.stores.arrays import library
from patchq.data.files.stores.changes import changed_while_read

METADATA = ("zarr.json", ".zarray", ".zgroup", ".zattrs")

_MOST_LISTED = 5000
"""The most chunk files of an array that are listed at a visit, to see whether any has changed."""


def metadata_in(folder: Url) -> dict[str, Any]:
    """Return the contents of those `METADATA` files that a folder has, by their names."""
    client = client_of(folder)
    reads = {name: client.begin(client.read(folder / name)) for name in METADATA}
    found = {name: json.loads(read.result()) for name, read in reads.items() if read.exception() is None}
    for error in filter(None, (read.exception() for read in reads.values())):
        # Without the right to list, S3 refuses a request for a missing file.
        if not (isinstance(error, FileNotFoundError) or (found and isinstance(error, PermissionError))):
            raise error
    return found


class RemoteArray:
    """An open Zarr array in a storage. Several threads may read it at once."""

    def __init__(self, folder: Url, metadata: dict[str, Any], attributes: dict[str, Any]) -> None:
        zarr = library("zarr", "remote,zarr", folder)
        if not hasattr(zarr.storage, "FsspecStore"):
            message = f"Reading {folder} needs zarr 3, which needs Python 3.11. Upgrade, or copy the store to a disk."
            raise error_like(SubjectError, ImportError, message)
        self._folder, self._metadata, self._missing = folder, metadata, list[str]()
        store = zarr.storage.FsspecStore(_file_system()(folder, self._missing), read_only=True, path="")
        self._array = zarr.Array.from_dict(zarr.storage.StorePath(store), dict(metadata))
        self.shape, self.dtype, self.chunks = self._array.shape, self._array.dtype, self._array.chunks
        self.attrs, self.dimension_names = attributes, metadata.get("dimension_names")
        file_shape = self._array.shards or self.chunks
        self._is_small = (
            math.prod(-(-n // size) for n, size in zip(self.shape, file_shape, strict=True)) <= _MOST_LISTED
        )
        if self._is_small:
            watching.note(folder)

    def __getitem__(self, box: Any) -> Any:
        missed = len(self._missing)
        values = np.asarray(self._array[box])
        # A chunk that has no file reads as the fill value. So would all chunks of a store that is being replaced.
        if len(self._missing) > missed and self._metadata not in metadata_in(self._folder).values():
            raise changed_while_read(self._folder)
        return values

    @functools.cached_property
    def stamps(self) -> list[str]:
        """Values that change with any chunk. There are none for a huge array, or if its storage does not tell."""
        digest = look_of(self._folder).digest if self._is_small else None
        return [] if digest is None else [digest]


@functools.cache
def _file_system() -> Any:
    from fsspec.asyn import AsyncFileSystem

    class Chunks(AsyncFileSystem):  # type: ignore[misc]
        """The files of one array, as zarr asks for them. It notes those that are missing."""

        cachable = False

        def __init__(self, folder: Url, missing: list[str]) -> None:
            super().__init__(asynchronous=True)
            self._folder, self._missing = folder, missing

        async def _cat_file(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
            client = client_of(self._folder)
            try:
                return await asyncio.wrap_future(client.begin(client.read(self._folder / path, start, end)))
            except FileNotFoundError:
                self._missing.append(path)
                raise

    return Chunks
