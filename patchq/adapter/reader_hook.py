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
from pathlib import Path
from typing import Any

import torch
import torchio as tio
from torchio.data import io

from patchq.adapter.subjects import assemble, own_reader, torchio_release
from patchq.errors import PatchqError, SubjectError, error_like
from patchq.files import watching
from patchq.files.integrity import verify, verify_checksums
from patchq.files.members import is_shadowed, members
from patchq.files.nifti import read_nifti
from patchq.stats import Metrics

Reader = Callable[[tio.Image, Path], Any]

_visit: ContextVar[tuple[Metrics, bool] | None] = ContextVar("checked_reads", default=None)
"""What the visit in this thread asked for. To other threads the wrapper is transparent."""


class _CheckedReader:
    """Stands in for `Image.read_and_check`."""

    swapping = threading.Lock()

    def __init__(self, original: Reader) -> None:
        self.original = original
        self.users = 0

    def __get__(self, image: tio.Image | None, owner: type) -> Any:
        return self if image is None else functools.partial(self, image)

    def __call__(self, image: tio.Image, path: Path) -> Any:
        if (visit := _visit.get()) is None:
            return self.original(image, path)
        metrics, thorough = visit
        try:
            with metrics.timing("read"):
                return _read(self.original, image, Path(path), metrics, thorough)
        except PatchqError:
            raise
        except Exception as error:
            message = f"{path} cannot be read ({type(error).__name__}: {error}). Restore or convert the file."
            raise error_like(SubjectError, type(error), message) from error


@contextlib.contextmanager
def checked_reads(metrics: Metrics, thorough: bool = False) -> Iterator[None]:
    """Verify and time each file that TorchIO reads in this block, and name it in any error.

    A file that a user's own reader reads has its gzip checksums verified only if this is `thorough`.
    """
    with _CheckedReader.swapping:
        found = tio.Image.read_and_check
        wrapper = tio.Image.read_and_check = found if isinstance(found, _CheckedReader) else _CheckedReader(found)
        wrapper.users += 1
    token = _visit.set((metrics, thorough))
    try:
        yield
    finally:
        _visit.reset(token)
        with _CheckedReader.swapping:
            wrapper.users -= 1
            if not wrapper.users and tio.Image.read_and_check is wrapper:
                tio.Image.read_and_check = wrapper.original


def _read(original: Reader, image: tio.Image, path: Path, metrics: Metrics, thorough: bool) -> Any:
    watching.note(path)
    if own_reader(image) is not None:
        if path.is_file():  # To a user's reader, a folder need not be DICOM, nor a path a file.
            metrics.warnings += verify(path)
            if thorough:
                verify_checksums(path)
        return original(image, path)
    metrics.warnings += verify(path)
    stand_in = assemble(type(image), {**image}, {**vars(image), "reader": _read_stock})
    if not is_shadowed(path):
        return original(stand_in, path)
    verify_checksums(path)  # Here, so that an error names the file and not its link.
    with tempfile.TemporaryDirectory(prefix="patchq-") as alone:
        for file in members(path):
            Path(alone, file.name).symlink_to(file.absolute())
        return original(stand_in, Path(alone, path.name))


def _read_stock(path: Path) -> Any:
    """What TorchIO's own reader gives. A release newer than those known here reads every file itself."""
    if torchio_release() <= (1, 2) and (found := read_nifti(path)) is not None:
        data, facts = found
        return torch.from_numpy(io.check_uint_to_int(data)), io.get_ras_affine_from_sitk(facts)
    verify_checksums(path)
    return io.read_image(path)


# Another thread may hold the lock at the moment of a fork.
os.register_at_fork(after_in_child=lambda: setattr(_CheckedReader, "swapping", threading.Lock()))
