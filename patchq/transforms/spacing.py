"""Refuse to resample a scan whose spacing must be in other units, before the memory is taken."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torchio as tio

from patchq.core.errors import SubjectError, error_like
from patchq.core.machine import memory_for_one_process, pretty_size
from patchq.core.refusals import refuse
from patchq.data.subjects.access import images_of
from patchq.transforms.steps import applies_to, leaf_steps, name_of

OTHER_UNITS = 30
"""The factor between two scans' finest spacings, from which on one header must be in other units."""

_COLLAPSED = 2  # Voxels along each axis.
_MUCH_FINER = 100


def target_spacings(step: Any) -> list[tuple[Any, Any]]:
    """Return each of TorchIO's or MONAI's resamplings to a fixed spacing in a step, with that spacing."""
    found = []
    for part in leaf_steps(step):
        for one in getattr(part, "transforms", ()) if type(part).__module__.startswith("monai.") else ():
            found += target_spacings(one)
        target = (
            part.target if type(part) is tio.Resample else getattr(getattr(part, "spacing_transform", 0), "pixdim", "")
        )
        if isinstance(target, int | float | tuple | list | np.ndarray) and all(map(np.isscalar, _listed(target))):
            found += [(part, np.array(_listed(target), float))] * (len(_listed(target)) in (1, 3))
    return found


def require_sane_spacing(part: Any, target: Any, subject: tio.Subject) -> None:
    for name, image in images_of(subject).items():
        if not (applies_to(vars(part), name) and name in getattr(part, "keys", [name]) and (target > 0).all()):
            continue
        shape, spacing = np.array(image.spatial_shape), np.array(image.spacing)
        new = np.where(shape > 1, np.ceil(shape * spacing / target), 1)
        facts = (
            f"{name!r} has the spacing {' × '.join(f'{one:.4g}' for one in spacing)} mm, so {name_of(part)} would make "
            f"it {'×'.join(f'{one:.0f}' for one in new)} voxels"
        )
        fix = "If its header is in other units than mm, correct the header. Otherwise choose another spacing."
        if (size := 4.0 * image.num_channels * math.prod(new.tolist())) > memory_for_one_process():
            raise error_like(SubjectError, MemoryError, f"{facts}, which is {pretty_size(size)} and cannot fit. {fix}")
        if new.max() <= _COLLAPSED < shape.max() and (target / spacing)[shape > 1].min() >= _MUCH_FINER:
            refuse("spacing", f"{facts}. {fix}")


def _listed(target: Any) -> list[Any]:
    return [target] if np.isscalar(target) else list(target)
