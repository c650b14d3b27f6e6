"""Notice which of a user's steps draw random numbers, for `predict`."""

from __future__ import annotations

import contextlib
import pickle
import random
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
import torchio as tio
from torch.overrides import TorchFunctionMode

from patchq.core.context import holding
from patchq.core.isolation.generators import noting_draws
from patchq.transforms.steps import is_deterministic, is_random, is_stock, name_of

_drawing: ContextVar[list[str] | None] = ContextVar("drawing", default=None)


@contextlib.contextmanager
def steps_that_draw() -> Iterator[list[str]]:
    """Yield a list that gets the name of each `watched` step that draws in the block."""
    with holding(_drawing, names := list[str]()):
        yield names


def watched(step: Any) -> contextlib.AbstractContextManager[None]:
    """Return a block for a step's call. Outside `steps_that_draw`, it does nothing."""
    names = _drawing.get()
    return (
        contextlib.nullcontext()
        if names is None or (is_stock(step) and is_deterministic(step))
        else _watching(step, names)
    )


def global_states() -> list[bytes]:
    """Return the states of the global generators of torch's CPU, NumPy and `random`."""
    return [torch.get_rng_state().numpy().tobytes(), pickle.dumps((np.random.get_state(), random.getstate()))]


@contextlib.contextmanager
def _watching(step: Any, names: list[str]) -> Iterator[None]:
    before, made = global_states(), list[str]()
    with (
        noting_draws("", step, (tio.Subject, tio.Image)) as drawn,
        _noting_calls(random, "_urandom", made),  # NumPy seeds a new generator through it.
        _noting_calls(random.Random, "seed", made),
        _WithoutTosses(names),
    ):
        yield
    if drawn or made or global_states() != before:
        names.append(name_of(step))


@contextlib.contextmanager
def _noting_calls(owner: Any, name: str, calls: list[str]) -> Iterator[None]:
    original = getattr(owner, name)

    def noted(*args: Any, **kwargs: Any) -> Any:
        calls.append(name)
        return original(*args, **kwargs)

    setattr(owner, name, noted)
    try:
        yield
    finally:
        setattr(owner, name, original)


class _WithoutTosses(TorchFunctionMode):
    """Every TorchIO transform draws a number to compare with its `p`. This spares the draw if it decides nothing."""

    def __init__(self, names: list[str]) -> None:
        super().__init__()
        self._names = names

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.rand and (caller := sys._getframe(1)).f_globals.get("Transform") is tio.Transform:
            if not is_random(step := caller.f_locals.get("self")):
                return torch.zeros(1)
            self._names.append(name_of(step))
        return func(*args, **(kwargs or {}))
