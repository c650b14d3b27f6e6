"""Undo what TorchIO's transforms write into themselves.

`tio.Resize((8, 8, -1))` replaces the -1 with the size of the first subject that it sees. Each process would see
another subject first, so the patches would depend on the workers.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torchio as tio

from patchq.core.isolation.object_graph import reachable

_SMALL = 64  # Elements. A larger array is a map or a template, which TorchIO only reads.


def transforms_in(root: Any) -> list[tio.Transform]:
    """Return every TorchIO transform that a call of `root` can reach."""
    found: dict[int, tio.Transform] = {}
    waiting = [root]
    while waiting:
        for _, step in reachable("", waiting.pop(), (tio.Transform,), opaque=(tio.Subject, tio.Image)):
            if id(step) not in found:
                found[id(step)] = step
                waiting.append(vars(step))
    return list(found.values())


@contextlib.contextmanager
def restored_afterwards(steps: list[tio.Transform]) -> Iterator[None]:
    """Give each step its attributes back after the block. In the block it has copies of its small arrays."""
    saved = [(vars(step), _torchios_attributes(step)) for step in steps]
    try:
        for attributes, before in saved:
            arrays = ((name, value) for name, value in before.items() if type(value) is np.ndarray)
            attributes.update({name: array.copy() for name, array in arrays if array.size <= _SMALL})
        yield
    finally:
        for attributes, before in saved:
            attributes.update(before)


def _torchios_attributes(step: tio.Transform) -> dict[str, Any]:
    """Return the attributes to restore. A user's class may keep state on purpose, so only its array arguments count."""
    if type(step).__module__.startswith("torchio."):
        return dict(vars(step))
    arguments = vars(step).get("args_names", ())
    return {name: value for name, value in vars(step).items() if name in arguments and type(value) is np.ndarray}
