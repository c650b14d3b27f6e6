"""Cut boxes out of a subject, into what TorchIO's samplers would give.

A patch made here is *borrowed*: its voxels are a view, and it shares its attributes with its volume. It is
copied once, on the way to the caller.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torchio as tio

from patchq.adapter import subjects
from patchq.adapter.subjects import HISTORY, assemble, extras_of, images_of, voxels
from patchq.errors import SubjectError
from patchq.sampling.centres import Triple, dimensions


def common_shape(subject: tio.Subject) -> Triple:
    """The spatial shape of a loaded subject, whose images must lie in one space by TorchIO's tolerances."""
    (first_name, first), *others = images_of(subject).items()
    shape: Triple = tuple(voxels(first).shape[1:])
    for name, image in others:
        if (own := voxels(image).shape[1:]) != shape:
            raise SubjectError(
                f"{first_name!r} is {dimensions(shape)} and {name!r} is {dimensions(own)}. "
                f"Add tio.Resample({first_name!r}) to the transform."
            )
        if image["affine"].tobytes() == first["affine"].tobytes():
            continue
        try:
            tio.Subject(first=first, other=image).check_consistent_space()
        except RuntimeError:
            gap = np.abs(image["affine"] - first["affine"])
            origins = np.linalg.norm(gap[:3, 3])
            axes = f", and their axes differ by {gap[:3, :3].max():.3g} mm a voxel" * bool(gap[:3, :3].any())
            raise SubjectError(
                f"The origins of {first_name!r} and {name!r} are {origins:.2g} mm apart{axes}. If that is only "
                f"rounding, add tio.CopyAffine({first_name!r}) to the transform, or else "
                f"tio.Resample({first_name!r})."
            ) from None
    return shape


def padding_for(shape: Sequence[int], size: Sequence[int]) -> list[tuple[int, int]]:
    """The voxels to add before and after each axis, so that a patch fits."""
    lacks = [max(0, p - n) for n, p in zip(shape, size, strict=True)]
    return [(lack // 2, lack - lack // 2) for lack in lacks]


def padded(data: torch.Tensor, padding: Sequence[tuple[int, int]]) -> torch.Tensor:
    return torch.nn.functional.pad(data, [n for pair in reversed(padding) for n in pair])


class Cropper:
    """Cuts patches of one size from one subject."""

    def __init__(self, subject: tio.Subject, size: Triple) -> None:
        self._kind, self._items, self._extras = type(subject), dict(subject.items()), extras_of(subject)
        self._images = [
            (name, type(image), voxels(image), image["affine"], *subjects.patch_template(image))
            for name, image in images_of(subject).items()
        ]
        self._size, self._shape = size, self._images[0][2].shape[1:]
        self._padding = padding_for(self._shape, size)
        self._pads = any(after for _, after in self._padding)
        if self._pads:
            pad = tio.Pad(tuple(n for pair in self._padding for n in pair))
            self._extras[HISTORY] = [*self._extras[HISTORY], subjects.history_entry(pad)]

    def __call__(self, start: Triple) -> tio.Subject:
        (i, j, k), (di, dj, dk) = start, self._size
        box = np.s_[:, max(i, 0) : i + di, max(j, 0) : j + dj, max(k, 0) : k + dk]
        items = dict(self._items)
        for name, kind, data, affine, fields, attributes in self._images:
            moved = affine.copy()
            moved[:3, 3] += affine[:3, :3].dot(start)
            view = padded(data[box], self._padding) if self._pads else data[box]
            items[name] = assemble(kind, {**fields, "data": view, "affine": moved}, attributes)
        items[tio.LOCATION] = torch.from_numpy(np.array((i, j, k, i + di, j + dj, k + dk), dtype=np.int64))
        ni, nj, nk = self._shape
        cropping = (i, ni - i - di, j, nj - j - dj, k, nk - k - dk)
        record = subjects.crop_record(tuple(max(n, 0) for n in cropping) if self._pads else cropping)
        return assemble(self._kind, items, {**self._extras, HISTORY: [*self._extras[HISTORY], record]})


def copy_into(out: torch.Tensor, data: Any) -> torch.Tensor:
    """`data` is a tensor, or lies somewhere else and can `copy_into` one."""
    if isinstance(data, torch.Tensor):
        return out.copy_(data.detach())
    data.copy_into(out)
    return out


def copied(data: Any) -> torch.Tensor:
    return copy_into(torch.empty(data.shape, dtype=data.dtype), data)


def owned(patch: tio.Subject) -> tio.Subject:
    """A copy that shares nothing."""
    return subjects.detached(patch, copied)


def size_in_bytes(patch: tio.Subject, least_width: int = 1) -> int:
    datas = map(voxels, images_of(patch).values())
    return sum(data.shape.numel() * max(data.dtype.itemsize, least_width) for data in datas)
