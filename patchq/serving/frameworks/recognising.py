"""Find out which framework is using a queue. A new framework is added here."""

from __future__ import annotations

from typing import Any

from patchq.serving.frameworks import accelerate, fabric, lightning
from patchq.serving.frameworks.base import Framework
from patchq.serving.frameworks.callers import caller


def asking_for_length(queue: Any, present: Framework | None) -> Framework | None:
    """Return the framework of a queue whose length is being asked. Without a new one, that is the `present` one."""
    return lightning.calling_trainer(queue, present)


def asking_for_sampler(present: Framework | None) -> Framework | None:
    """Return the framework of a queue whose loader is being asked for its `sampler`."""
    return fabric.calling_fabric() or present


def is_counting_its_own_passes() -> bool:
    """Tell whether Fabric or Accelerate is setting the epoch. Their counts mistake peeks, and restart from 0."""
    return any(caller(module, "__iter__", depth=6) for module in ("fabric.wrappers", "accelerate.data_loader"))


def refuse_stock_loaders(*, is_split: bool, could_be_split: bool) -> None:
    """Refuse a `DataLoader` that a framework has split wrongly, or not at all."""
    accelerate.refuse_stock_loader(is_split=is_split)
    if could_be_split:
        fabric.refuse_stock_loader()
