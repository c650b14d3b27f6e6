"""The wrapper around TorchIO's reader, which checks each file that a visit reads, and reads NIfTI faster.

A dataset's own `__getitem__` or a transform may load images too, and all of them end in
`Image.read_and_check`. So that method is replaced while a visit runs, and put back afterwards.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchio as tio

from patchq.core import system
from patchq.core.context import holding
from patchq.core.errors import PatchqError, SubjectError, error_like
from patchq.core.visit_log import VisitLog
from patchq.data.files import reading, watching
from patchq.data.files.geometry import as_channel_of
from patchq.data.files.integrity import verify
from patchq.data.files.remote.downloads import on_disk
from patchq.data.files.remote.urls import as_path
from patchq.data.files.stores.array_reader import ArrayReader
from patchq.data.files.streams import verify_checksums
from patchq.data.subjects.access import added_to_files, assemble, fix_for_missing, is_label, own_reader, torchio_release

ReadMethod = Callable[[tio.Image, Path], Any]


@dataclass
class _Reads:
    """The settings and the results of one visit's file reads."""

    log: VisitLog
    thorough: bool
    first_channel: tuple[Path, torch.Size, Any] | None = None
    """The first file of the latest image that has several, with its shape and its affine."""
    stated_grids: dict[torch.Size, Any] = field(default_factory=dict)
    """The affine of each picture or array that states a spacing, by its shape."""
    bare_masks: list[tuple[tio.Image, torch.Size]] = field(default_factory=list)
    """The label maps that are pictures or arrays, and state no spacing."""

    def as_channel(self, files: list[Path], path: Path, data: torch.Tensor, affine: Any) -> tuple[torch.Tensor, Any]:
        """Put one of an image's files on the grid of the first."""
        if path == files[0]:
            self.first_channel = path, data.shape[1:], affine
        elif self.first_channel is not None and self.first_channel[0] == files[0]:
            voxels = as_channel_of(self.first_channel, path, data.numpy(), affine)
            return torch.from_numpy(voxels), self.first_channel[2]
        return data, affine

    def share_spacing(self, image: tio.Image, path: Path, shape: torch.Size, affine: Any) -> Any:
        """Return a file's affine. A mask that states no spacing gets that of its scan, whichever is read first."""
        if (is_stated := _states_spacing(image, path, affine)) is False and is_label(image):
            self.bare_masks.append((image, shape))
            return self.stated_grids.get(shape, affine).copy()
        if is_stated and not is_label(image) and shape not in self.stated_grids:
            self.stated_grids[shape] = affine
            for mask in (mask for mask, mask_shape in self.bare_masks if mask_shape == shape):
                mask.affine = affine.copy()
        return affine


def _states_spacing(image: tio.Image, path: Path, affine: Any) -> bool | None:
    """Tell whether a picture or an array has a spacing. Return None for any other file, and for a user's reader."""
    if isinstance(reader := own_reader(image), ArrayReader):
        return reader.spacing is not None or not np.array_equal(affine, np.eye(4))
    if reader is not None or getattr(added_to_files(image), "spacing", None):
        return None
    return reading.states_spacing(path, affine)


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
        with visit.log.timing("read"), on_disk(path := as_path(path)) as file:
            try:
                data, affine = _read(self.original, image, path, file, visit.thorough)
            except PatchqError:
                raise
            except Exception as error:
                fix = "Restore or convert the file." if os.path.exists(file) else fix_for_missing(image)
                message = f"{path} cannot be read ({type(error).__name__}: {error}). {fix}"
                raise error_like(SubjectError, type(error), message) from error
            affine = visit.share_spacing(image, file, data.shape[1:], affine)
        if isinstance(image.path, list):
            return visit.as_channel(image.path, path, data, affine)
        return data, affine


@contextlib.contextmanager
def checked_reads(log: VisitLog, thorough: bool = False) -> Iterator[None]:
    """Verify and time each file that TorchIO reads in this block, and name the file in any error.

    For an image with a reader of the user's own, the checksums are verified only if `thorough` is set.
    """
    with _CheckedReader.swapping:
        found = tio.Image.read_and_check
        wrapper = tio.Image.read_and_check = found if isinstance(found, _CheckedReader) else _CheckedReader(found)
        wrapper.users += 1
    try:
        with holding(_visit, _Reads(log, thorough)):
            yield
    finally:
        with _CheckedReader.swapping:
            wrapper.users -= 1
            if not wrapper.users and tio.Image.read_and_check is wrapper:
                tio.Image.read_and_check = wrapper.original


def _read(original: ReadMethod, image: tio.Image, path: Path, file: Path, thorough: bool) -> Any:
    """Read one of an image's paths. `file` is the same path, or the copy of a URL."""
    watching.note(path)
    if own_reader(image) is not None:
        if file.is_file():  # To a user's reader, a folder need not be DICOM, nor a path a file.
            verify(file)
            if thorough:
                verify_checksums(file)
        return original(image, file)
    added = added_to_files(image)
    if not reading.is_array(file):
        reading.require_readable(file)
    elif added is None:
        raise SubjectError(
            f"{path} is an array, which TorchIO cannot read. Give its image reader=patchq.ArrayReader()."
        )
    read = functools.partial(reading.read_checked, own_readers=torchio_release() <= (1, 2))  # Ours follows TorchIO 1.2.
    reader = read if added is None else functools.partial(added, read=read)
    return original(
        assemble(type(image), {**image}, {**vars(image), "reader": reader}), file if added is None else path
    )


# Another thread may hold the lock at the moment of a fork.
system.at_fork(after_in_child=lambda: setattr(_CheckedReader, "swapping", threading.Lock()))
