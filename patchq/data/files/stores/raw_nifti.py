"""Read boxes of an uncompressed NIfTI file, without the rest of it."""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
import weakref
from pathlib import Path

import numpy as np
import torch

from patchq.core.errors import SubjectError, retried
from patchq.core.voxels import ORIGIN, Array, ArrayVoxels, Triple
from patchq.data.files.members import extension, is_shadowed
from patchq.data.files.nifti import HEADER, NiftiLayout, layout_of
from patchq.data.files.stores.array_reader import WIDENED


def raw_nifti(path: Path) -> NiftiVoxels | None:
    """Open a whole, uncompressed NIfTI file of an ordinary kind. Return None for any other path."""
    if extension(path) != ".nii" or path.suffix.lower() == ".gz" or not path.is_file() or is_shadowed(path):
        return None
    with contextlib.suppress(PermissionError):  # Reading the whole file reports it.
        layout = layout_of(path, (file := _OpenFile(path)).stream.read(HEADER))
        return NiftiVoxels(file, layout) if layout is not None and layout.end <= file.version()[0] else None
    return None


class _OpenFile:
    """A file that stays open for as long as this object exists. So a new file may take its name meanwhile."""

    def __init__(self, path: Path) -> None:
        self.path, self.stream = path, open(path, "rb")  # noqa: SIM115
        weakref.finalize(self, self.stream.close)

    def version(self) -> tuple[int, int]:
        return (status := os.fstat(self.stream.fileno())).st_size, status.st_mtime_ns


class NiftiVoxels:
    """The voxels in such a file, as ITK reads them."""

    has_geometry = True

    def __init__(self, file: _OpenFile, layout: NiftiLayout) -> None:
        self.paths, self.layout, self.affine = [file.path], layout, layout.affine
        self.shape: tuple[int, ...] = (layout.size[3], *layout.size[:3])
        self.dtype: torch.dtype = getattr(torch, WIDENED.get(layout.dtype.name, layout.dtype.name))
        self._file: _OpenFile | None = file
        self._version, self._lock = file.version(), threading.Lock()

    def read(self, start: Triple, out: Array) -> None:
        (i, j, k), (channels, width, height, depth) = start, out.shape
        rows = np.empty((channels, depth, height, self.shape[1]), self.layout.stored)  # Each is read from end to end.
        with self._lock:
            self._fill(rows, j, k)
        values = self.layout.values_of(rows[..., i : i + width]).transpose(0, 3, 2, 1)
        if self.layout.stored.kind == "f" and not np.isfinite(values).all():
            np.nan_to_num(values, copy=False, posinf=0, neginf=0)
        ArrayVoxels(values.astype(out.dtype, copy=False), self.dtype).read(ORIGIN, out)

    @retried
    def _fill(self, rows: Array, first_row: int, first_plane: int) -> None:
        file, self._file = self._file or _OpenFile(self.paths[0]), None  # After a failure, it is opened again.
        (_, _, height, depth), filled = self.shape, 0
        for channel, plane in itertools.product(*map(range, rows.shape[:2])):
            row = (channel * depth + first_plane + plane) * height + first_row
            file.stream.seek(self.layout.offset + row * rows.strides[2])
            filled += file.stream.readinto(rows[channel, plane].view(np.uint8).data)
        if filled < rows.nbytes or file.version() != self._version:
            raise SubjectError(
                f"{file.path} was written to while its patches were being read. Change it only between epochs, or "
                "save it under another name and then rename it."
            )
        self._file = file
