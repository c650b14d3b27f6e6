"""Use what a stored array says of its axes: which holds the channels, and how large the voxels are."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np

from patchq.core.context import holding
from patchq.core.errors import SubjectError
from patchq.core.refusals import refuse
from patchq.core.voxels import Array, dimensions

_KINDS = dict.fromkeys(("c", "ch", "chan", "channel", "channels", "band", "bands", "rgb", "modality"), "channel")
_KINDS |= dict.fromkeys(("t", "time"), "time")
_SPACE = frozenset(("x", "y", "z", "i", "j", "k", "depth", "height", "width"))
_NAMING_ATTRIBUTES = ("_ARRAY_DIMENSIONS", "DIMENSION_LABELS", "axistags", "axes")

_a_step_places_channels = ContextVar("a_step_places_channels", default=False)


class Arranged:
    """An array whose axes are known, seen with the axes (channels, and three of space).

    A picture gets a third axis of length 1. Time points count as channels in an array that has no others.
    """

    def __init__(self, array: Any, kinds: Sequence[str], path: Path, affine: Array | None = None) -> None:
        self.array, self.dtype, self.affine = array, array.dtype, affine
        self._space = [number for number, kind in enumerate(kinds) if kind == "space"]
        others = [number for number, kind in enumerate(kinds) if kind != "space" and array.shape[number] != 1]
        if len(others) > 1 or len(self._space) not in (2, 3):
            raise SubjectError(
                f"{path} has axes of {', '.join(kinds)}, and the shape {tuple(array.shape)}. A volume has three axes "
                "of space, and one of channels or of time. Save one volume, or pick it in a subclass's open()."
            )
        self._order = [others[0] if others else None, *self._space, None][:4]
        self.shape, chunks = self._arranged(array.shape), chunks_of(array)
        self.chunks = None if chunks is None else self._arranged(chunks)

    def _arranged(self, sizes: Any) -> tuple[int, ...]:
        return tuple(1 if number is None else sizes[number] for number in self._order)

    def __getitem__(self, box: tuple[slice, ...]) -> Array:
        spans = dict(zip(self._order, box, strict=False))
        values = np.asarray(self.array[tuple(spans.get(axis, slice(None)) for axis in range(len(self.array.shape)))])
        order = sorted(range(values.ndim), key=lambda number: (number in self._space, number == self._order[0]))
        return values.transpose(order).reshape(self._arranged(values.shape))


def chunks_of(array: Any) -> Any:
    """Return the shape of the pieces that an array of any library is packed in, or None."""
    if hasattr(array, "chunk_layout"):
        return array.chunk_layout.read_chunk.shape
    return getattr(array, "chunks", None)


def kind_of_axis(name: str) -> str:
    return _KINDS.get(name.strip().lower(), "space")


def arranged(array: Any, path: Path, *, needs_spacing: bool) -> tuple[Any, Array | None]:
    """Return an array as the names of its axes describe it, and the affine that it states, or None."""
    if isinstance(array, Arranged):
        return array, array.affine
    attributes = getattr(array, "attrs", {})
    stated = {name: attributes[name] for name in attributes if name in (*_NAMING_ATTRIBUTES, "element_size_um")}
    names = _names([getattr(array, "dimension_names", None), *map(stated.get, _NAMING_ATTRIBUTES)], len(array.shape))
    kinds = list(map(kind_of_axis, names))
    if set(kinds) == {"space"} and len(names) == 4 and sum(name in _SPACE for name in names) == 3:
        kinds = ["space" if name in _SPACE else "channel" for name in names]
    is_known = bool(set(kinds) - {"space"})
    affine = None
    if needs_spacing and "element_size_um" in stated:
        affine = _affine(stated["element_size_um"], kinds if is_known else [], path)
    return Arranged(array, kinds, path) if is_known else array, affine


def _names(statements: list[Any], count: int) -> list[str]:
    """Return the first list of names that has one for each axis. ilastik writes it as JSON."""
    for stated in (one for one in statements if one is not None):
        with contextlib.suppress(TypeError, ValueError, KeyError):
            text = _text(stated) if isinstance(stated, str | bytes) else ""
            names = [axis["key"] for axis in json.loads(text)["axes"]] if text.startswith("{") else text or stated
            if len(names) == count and any(names := [_text(name or "").lower() for name in names]):
                return list(names)
    return []


def _text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _affine(stated: Any, kinds: list[str], path: Path) -> Array | None:
    """Return the affine for `element_size_um`, as Fiji and ilastik write it: in the order of the axes of space."""
    with contextlib.suppress(TypeError, ValueError):
        sizes = np.array(stated, float).ravel() / 1000
        if kinds.count("space") == 2 and len(sizes) in (2, 3):  # Fiji gives a picture a size in z too, as the first.
            sizes = np.append(sizes[-2:], sizes[0] if len(sizes) == 3 else 1)
        elif len(sizes) == len(kinds):
            sizes = sizes[[kind == "space" for kind in kinds]]
        if len(sizes) == 3 and np.isfinite(sizes).all() and (sizes > 0).all():
            return np.diag([*sizes, 1])
    cause = f"{path} has the element_size_um {stated}, which is not three numbers above 0."
    refuse("spacing", f"{cause} Correct it, or give its image reader=patchq.ArrayReader(spacing=...).")
    return None


def channels_seem_last(shape: Sequence[int]) -> bool:
    """Tell whether the first of four axes is as long as an axis of space, and the last as short as channels are."""
    first, *middle, last = shape
    if last > 16 or last >= min(first, *middle) or first <= 4:
        return False
    return first >= min(*middle, 17 if last <= 4 else 65)


def leaving_channels_to_a_step() -> contextlib.AbstractContextManager[None]:
    """Read arrays as they are stored in this block, wherever their channels seem to be."""
    return holding(_a_step_places_channels, True)


def refuse_channels_last(path: Path, shape: Sequence[int]) -> None:
    if _a_step_places_channels.get():
        return
    refuse(
        "ambiguous",
        f"{path} is {dimensions(shape)}, so its channels seem to be last, and it would be read as {shape[0]} channels. "
        "Give its image reader=patchq.ArrayReader(channels_last=True), or save it with its channels first.",
        cause="channels last",
    )
