"""The reader for images that need a spacing from elsewhere or channels of zeros."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchio.data.io import ensure_4d

from patchq.core.pickles import held_in_pickles
from patchq.data.files.pictures.reading import picture_in
from patchq.data.files.pictures.tiffs import STACK
from patchq.data.files.reading import read_scan
from patchq.data.files.remote.downloads import on_disk
from patchq.data.files.remote.urls import as_path
from patchq.data.files.stores.array_reader import ArrayReader
from patchq.data.files.stores.arrays import is_array_file

Spacing = tuple[float, float, float]


def _as_a_stack(path: Path, data: torch.Tensor) -> torch.Tensor:
    """Undo what a TIFF of three axes says about them. nnU-Net takes them for slices, rows and columns."""
    picture = picture_in(Path(path))
    if picture is None or picture.layout.shape[0] > 1 or picture.layout.order[0] == 3:  # The last is for colours.
        return data
    return data.permute(np.argsort(picture.layout.order).tolist()).permute(STACK)


@held_in_pickles
@dataclass(frozen=True)
class Reader:
    """Reads an image or an array, and then adds the spacing or the zeros."""

    parts: tuple[Path | None, ...]
    """The image's files in order, with None for a channel of zeros. If all are None, the path gives only the grid."""
    is_label: bool
    spacing: Spacing | None

    def __call__(self, path: Path, read: Callable[[Path], Any] = read_scan) -> tuple[torch.Tensor, Any]:
        with on_disk(path := as_path(path)) as file:
            data, affine = ArrayReader()(file) if is_array_file(file) else read(file)
            data = ensure_4d(data) if self.spacing is None else _as_a_stack(file, ensure_4d(data))
        if self.spacing is not None:
            affine = affine @ np.diag([*(self.spacing / np.linalg.norm(affine[:3, :3], axis=0)), 1])
        if not self.parts:
            return data, affine
        if not any(self.parts):
            dtype = torch.uint8 if self.is_label else torch.float32
            return torch.zeros((len(self.parts), *data.shape[1:]), dtype=dtype), affine
        # A file brings the zeros that follow it, and the first file those before it too.
        place = self.parts.index(path)
        before = 0 if any(self.parts[:place]) else place
        after = len(list(itertools.takewhile(lambda part: part is None, self.parts[place + 1 :])))
        return torch.nn.functional.pad(data, (0, 0, 0, 0, 0, 0, before, after)), affine

    @property
    def zeros(self) -> tuple[bool, ...]:
        """For each part, whether it is a channel of zeros."""
        return tuple(part is None for part in self.parts)
