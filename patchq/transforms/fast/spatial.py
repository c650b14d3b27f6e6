"""The fast forms of the random spatial transforms, one step at a time."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
import torchio as tio

from patchq.core.voxels import contiguous
from patchq.transforms.fast.drawing import images_for, spatial_step, stands_still
from patchq.transforms.fast.fixed import uncopied
from patchq.transforms.fast.lazy_subject import LazySubject
from patchq.transforms.fast.mappings import FAST_IN_WARPS, interpolation_of, mapping_of, pad_value
from patchq.transforms.kernels.deferred import Deferred, Warp
from patchq.transforms.kernels.intensity import spline_coefficients


def flip(step: tio.RandomFlip, lazy: LazySubject) -> None:
    if not all(isinstance(axis, int) for axis in step.axes):
        if not all(isinstance(axis, str) for axis in step.axes):
            return uncopied(step, lazy)
        lazy.subject.check_consistent_orientation()
    if (drawn := spatial_step(step, lazy.subject.get_first_image())) is not None:
        for name in images_for(drawn, lazy.subject):
            lazy[name] = lazy[name].flip(step.name, drawn.axes)
        lazy.record(drawn)


def warp(step: tio.RandomAffine | tio.RandomElasticDeformation, lazy: LazySubject) -> None:
    if type(step) is tio.RandomElasticDeformation or step.check_shape:
        lazy.subject.check_consistent_spatial_shape()
    drawn: Any = spatial_step(step, lazy.subject.get_first_image())
    if stands_still(drawn):
        return uncopied(drawn, lazy)
    _defer(step.name, drawn, [drawn], drawn, lazy)


def affine_and_elastic(step: tio.AffineElasticDeformation, lazy: LazySubject) -> None:
    if not step.affine_first:  # Points then leave the spline's grid, where ITK's displacement jumps to 0.
        return uncopied(step, lazy)
    if step._affine.check_shape:
        lazy.subject.check_consistent_spatial_shape()
    _defer(f"Random{step.name}", step, [step._affine, step._elastic], step._affine, lazy)


def _defer(name_in_stats: str, drawn: Any, moves: list[Any], settings: Any, lazy: LazySubject) -> None:
    """Record one resampling for all the `moves` of a step. It interpolates and pads as `settings` says."""
    images = images_for(drawn, lazy.subject)
    kinds = {name: interpolation_of([settings], image) for name, image in images.items()}
    if not set(kinds.values()) <= set(FAST_IN_WARPS):
        return uncopied(drawn, lazy)
    lazy.compute([name for name in images if lazy[name].only_flips() is None or kinds[name] == "bspline"])
    sources = {name: contiguous(lazy[name].source) for name in images}
    bounds = {name: [tuple(map(float, torch.aminmax(channel))) for channel in data] for name, data in sources.items()}
    largest = torch.finfo(torch.float32).max
    if not all(abs(low) + abs(high) < largest for channels in bounds.values() for low, high in channels):
        return uncopied(drawn, lazy)  # ITK spreads a NaN or an infinity in its own way.
    grids = defaultdict(list)
    for name, image in images.items():
        grids[sources[name].shape[1:], image["affine"].tobytes()].append(name)
    for names in grids.values():
        mapping = mapping_of(moves, images[names[0]])
        for name in names:
            image, source, flips = images[name], sources[name], lazy[name].only_flips() or ()
            pads = [pad_value(settings, image, one, low) for one, (low, _) in zip(source, bounds[name], strict=True)]
            how = Warp(name_in_stats, mapping, kinds[name], pads, flips)
            source = spline_coefficients(source) if kinds[name] == "bspline" else source
            lazy[name] = Deferred(source, tuple(source.shape), torch.float32, how)
    lazy.record(drawn)
