"""Pillow refuses large pictures by a limit of its own. patchq's limit is the memory."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from patchq.core import system

_lifted = threading.Lock()
system.at_fork(before=_lifted.acquire, after_in_parent=_lifted.release, after_in_child=_lifted.release)


@contextlib.contextmanager
def any_size() -> Iterator[None]:
    """Lift the limit while a header is read. It is one for the whole process, so it is put back at once."""
    from PIL import Image

    with _lifted:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = limit
