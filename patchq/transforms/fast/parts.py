"""The fast form of a step that builds other steps and calls them, as `Resize` does with `Resample`."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

import torchio as tio

from patchq.transforms.fast import fixed, kspace, resampling, spatial
from patchq.transforms.fast.drawing import happens
from patchq.transforms.fast.lazy_subject import LazySubject
from patchq.transforms.methods import is_patched_class


def from_parts(step: tio.Transform, lazy: LazySubject) -> None:
    """Run a copy of the step's own method, in which each class in `_PARTS` builds a step that runs in its fast form.

    The step itself must read no voxel, since some may not be computed yet.
    """
    method = type(step).apply_transform
    known = ((name, method.__globals__.get(name)) for name in _PARTS)
    builders = {name: functools.partial(_part, kind, lazy) for name, kind in known if kind is not None}
    types.FunctionType(method.__code__, method.__globals__ | builders)(step, lazy.subject)


def _part(kind: Any, lazy: LazySubject, *arguments: Any, **keywords: Any) -> Callable[[tio.Subject], tio.Subject]:
    part = kind(*arguments, **keywords)

    def call(_: tio.Subject) -> tio.Subject:
        if happens(part):
            (fixed.uncopied if is_patched_class(kind) else _PARTS[kind.__name__])(part, lazy)
        return lazy.subject

    return call


_PARTS: dict[str, Callable[[Any, LazySubject], None]] = {
    "AffineElasticDeformation": spatial.affine_and_elastic,
    "Resample": resampling.resample,
    "Spike": kspace.spike,
    **dict.fromkeys(("CropOrPad", "Swap"), fixed.uncopied),
}
