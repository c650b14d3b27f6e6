"""The wrapper around TorchIO's reader, which checks each file that a visit reads, and reads NIfTI faster.

A dataset's own `__getitem__` or a transform may load images too, and all of them end in
`Image.read_and_check`. So that method is replaced while a visit runs, and put back afterwards.
"""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torchio as tio
from torchio.data import io

from patchq import system
from patchq.adapter.readers import read_scan
from patchq.adapter.subjects import (
    added_to_files,
    assemble,
    fix_for_missing,
    images_of,
    is_loaded,
    own_reader,
    paths_of,
    torchio_release,
)
from patchq.errors import PatchqError, SubjectError, error_like
from patchq.files import dicom, watching
from patchq.files.arrays import is_array_file
from patchq.files.geometry import channels_apart
from patchq.files.integrity import verify
from patchq.files.members import extension, is_shadowed, members
from patchq.files.nifti import read_nifti, require_readable_scaling
from patchq.files.streams import verify_checksums
from patchq.files.zarr_stores import is_zarr
from patchq.stats import Metrics
from patchq.voxels import dimensions

ReadMethod = Callable[[tio.Image, Path], Any]


@dataclass
class _Reads:
    """The settings and the results of one visit's file reads."""

    metrics: Metrics
    thorough: bool
    first_channel: tuple[Path, Any, torch.Size] | None = None
    """The first file of the latest image that has several, with its affine and its shape."""

    def compare(self, files: list[Path], path: Path, data: torch.Tensor, affine: Any) -> None:
        if path == files[0]:
            self.first_channel = path, affine, data.shape[1:]
        elif self.first_channel is not None and self.first_channel[0] == files[0]:
            if data.shape[1:] != (shape := self.first_channel[2]):
                raise SubjectError(
                    f"{path} is {dimensions(data.shape[1:])} and {files[0]} is {dimensions(shape)}, so they cannot be "
                    "channels of one image. Resample one onto the other's grid, and save it."
                )
            self.metrics.warnings += channels_apart(shape, self.first_channel[:2], (path, affine))


_visit: ContextVar[_Reads | None] = ContextVar("checked_reads", default=None)
"""The reads of the visit that this thread is loading. In other threads, the wrapper does nothing."""


class _CheckedReader:
    """The wrapper that replaces `Image.read_and_check`."""

    swapping = threading.Lock()

    def __init__(self, original: ReadMethod) -> None:
        self.original = original
        self.users = 0

    def __get__(self, image: tio.Image | None, owner: type) -> Any:
        return self if image is None else functools.partial(self, image)

    def __call__(self, image: tio.Image, path: Path) -> Any:
        if (visit := _visit.get()) is None:
            return self.original(image, path)
        try:
            with visit.metrics.timing("read"):
                data, affine = _read(self.original, image, Path(path), visit.metrics, visit.thorough)
        except PatchqError:
            raise
        except Exception as error:
            fix = "Restore or convert the file." if os.path.exists(path) else fix_for_missing(image)
            message = f"{path} cannot be read ({type(error).__name__}: {error}). {fix}"
            raise error_like(SubjectError, type(error), message) from error
        if isinstance(image.path, list):
            visit.compare(image.path, Path(path), data, affine)
        return data, affine


@contextlib.contextmanager
def checked_reads(metrics: Metrics, thorough: bool = False) -> Iterator[None]:
    """Verify and time each file that TorchIO reads in this block, and name the file in any error.

    For an image with a reader of the user's own, the checksums are verified only if `thorough` is set.
    """
    with _CheckedReader.swapping:
        found = tio.Image.read_and_check
        wrapper = tio.Image.read_and_check = found if isinstance(found, _CheckedReader) else _CheckedReader(found)
        wrapper.users += 1
    token = _visit.set(_Reads(metrics, thorough))
    try:
        yield
    finally:
        _visit.reset(token)
        with _CheckedReader.swapping:
            wrapper.users -= 1
            if not wrapper.users and tio.Image.read_and_check is wrapper:
                tio.Image.read_and_check = wrapper.original


def _read(original: ReadMethod, image: tio.Image, path: Path, metrics: Metrics, thorough: bool) -> Any:
    watching.note(path)
    if own_reader(image) is not None:
        if path.is_file():  # To a user's reader, a folder need not be DICOM, nor a path a file.
            metrics.warnings += verify(path)
            if thorough:
                verify_checksums(path)
        return original(image, path)
    added = added_to_files(image)
    if not (is_array_file(path) and (is_zarr(path) or path.is_file())):
        metrics.warnings += [*dicom.require_a_scan(path), *verify(path)]
        require_readable_scaling(path)
    elif added is None:
        raise SubjectError(
            f"{path} is an array, which TorchIO cannot read. Give its image reader=patchq.ArrayReader()."
        )
    reader = _read_stock if added is None else functools.partial(added, read=_read_stock)
    return original(assemble(type(image), {**image}, {**vars(image), "reader": reader}), path)


def _read_stock(path: Path) -> Any:
    """Read a file as TorchIO does, but without its known mistakes. After TorchIO 1.2, TorchIO itself reads NIfTI."""
    if path.is_dir():
        if not (series := dicom.series_in(path)).itk_may_misread:
            return io.read_image(path)
        data, affine = io.sitk_to_nib(dicom.read_series(series), keepdim=True)
        return torch.as_tensor(io.check_uint_to_int(data)), affine
    if is_shadowed(path):
        verify_checksums(path)  # Here, so that an error names the file and not its link.
        with tempfile.TemporaryDirectory(prefix="patchq-") as alone:
            for file in members(path):
                system.link_or_copy(file, Path(alone, file.name))
            return _read_stock(Path(alone, path.name))
    if torchio_release() <= (1, 2) and (found := read_nifti(path)) is not None:
        data, facts = found
        return torch.from_numpy(io.check_uint_to_int(data)), io.get_ras_affine_from_sitk(facts)
    verify_checksums(path)
    return read_scan(path)


def warnings_from_headers(image: tio.Image) -> list[str] | None:
    """Return the warnings that reading an image would give, or None if TorchIO's own reader may misread it."""
    if is_loaded(image) or own_reader(image) is not None:
        return []
    files = paths_of(image)
    if any(file.is_dir() and dicom.series_in(file).itk_may_misread for file in files):
        return None
    doubts = [doubt for file in files if file.is_dir() or extension(file) == ".dcm" for doubt in verify(file)]
    if len(files) > 1 and not any(file.is_dir() for file in files):
        first, *others = ((file, io.read_affine(file)) for file in files)
        doubts += [doubt for other in others for doubt in channels_apart(io.read_shape(files[0])[1:], first, other)]
    return doubts


def later_checks(subject: tio.Subject) -> list[str]:
    """Run the checks of a subject's files that earlier releases lacked, and return their warnings."""
    images = [image for image in images_of(subject).values() if not is_loaded(image) and own_reader(image) is None]
    doubts: list[str] = []
    for file in (file for image in images for file in paths_of(image)):
        require_readable_scaling(file)
        if dicom.has_frames(file):
            doubts += [*dicom.require_a_scan(file), *verify(file)]
    return doubts


# Another thread may hold the lock at the moment of a fork.
system.at_fork(after_in_child=lambda: setattr(_CheckedReader, "swapping", threading.Lock()))
