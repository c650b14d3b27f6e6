"""Checks around TorchIO's reader, wherever a visit calls it.

A dataset's own `__getitem__` or a transform may load images too, and all of them end in
`Image.read_and_check`. So that method is wrapped, by a wrapper that does nothing outside `checked_reads`.
"""

from __future__ import annotations

import contextlib
import functools
import tempfile
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torchio as tio
from torchio.data.io import read_image

from patchq.errors import PatchqError, SubjectError, error_like
from patchq.files.integrity import verify
from patchq.files.members import is_shadowed, members
from patchq.stats import Metrics

_active: ContextVar[tuple[Metrics, bool] | None] = ContextVar("checked_reads", default=None)


@contextlib.contextmanager
def checked_reads(metrics: Metrics, thorough: bool = False) -> Iterator[None]:
    """Verify and time each file that TorchIO reads in this block, and name it in any error."""
    _install()
    token = _active.set((metrics, thorough))
    try:
        yield
    finally:
        _active.reset(token)


@functools.cache
def _install() -> None:
    original = tio.Image.read_and_check

    @functools.wraps(original)
    def read_and_check(image: tio.Image, path: Path) -> Any:
        if (active := _active.get()) is None:
            return original(image, path)
        metrics, thorough = active
        path, stock = Path(path), image.reader is read_image
        try:
            with metrics.timing("read"):
                # To a user's reader, a folder need not be DICOM, nor a path a file.
                if stock or path.is_file():
                    metrics.warnings += verify(path, thorough)
                if not (stock and is_shadowed(path)):
                    return original(image, path)
                with tempfile.TemporaryDirectory(prefix="patchq-") as alone:
                    for file in members(path):
                        Path(alone, file.name).symlink_to(file.absolute())
                    return original(image, Path(alone, path.name))
        except PatchqError:
            raise
        except Exception as error:
            message = f"{path} cannot be read ({type(error).__name__}: {error}). Restore or convert the file."
            raise error_like(SubjectError, type(error), message) from error

    tio.Image.read_and_check = read_and_check
