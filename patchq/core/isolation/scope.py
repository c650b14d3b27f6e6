"""The block that users' code runs in: seeded, on one thread, and independent of the trainer's settings."""

from __future__ import annotations

import contextlib
import functools
import random
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from threadpoolctl import ThreadpoolController

from patchq.core import system
from patchq.core.isolation.generators import OwnGenerator, seeded

_seeding_lock = threading.RLock()
"""The lock that makes threads take turns, because seeding affects the whole process."""
_thread = threading.local()


@contextlib.contextmanager
def isolated(seeds: np.random.SeedSequence, own: Sequence[OwnGenerator] = ()) -> Iterator[None]:
    """Run users' code as in a new worker, with the global generators and its `own` seeded. Then restore them."""
    with reproducible_arithmetic(), _seeding_only_the_cpu(), seeded(own, seeds):
        states = torch.get_rng_state(), np.random.get_state(), random.getstate()
        try:
            reseed(seeds)
            yield
        finally:
            torch.set_rng_state(states[0])
            np.random.set_state(states[1])
            random.setstate(states[2])


@contextlib.contextmanager
def reproducible_arithmetic() -> Iterator[None]:
    """Make arithmetic round as it does in a new worker. Code that draws no random numbers needs only this."""
    with _seeding_lock, _one_thread(), _plain_arithmetic():
        yield


def on_the_cpu() -> contextlib.AbstractContextManager[Any]:
    """Undo a default device in a block. It is a torch function mode, and such a mode slows each call."""
    return torch.device("cpu") if torch.overrides.has_torch_function((None,)) else contextlib.nullcontext()


def reseed(seeds: np.random.SeedSequence) -> None:
    """Seed the global generators of torch's CPU, NumPy and `random`. The CUDA generators belong to the trainer."""
    words = seeds.generate_state(8)
    torch.default_generator.manual_seed(int(words[0]) | int(words[1]) << 32)
    np.random.seed(words[2:5])
    random.seed(words[5:].tobytes())


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """Run a block on one thread, because a parallel sum rounds differently for each number of threads."""
    threads = torch.get_num_threads()
    try:
        if threads > 1:
            torch.set_num_threads(1)
        # In a fork, setting any limit starts OpenBLAS's threads again, and they spin.
        is_limited = all(library.get_num_threads() == 1 for library in _blas().lib_controllers)
        with contextlib.nullcontext() if is_limited else _blas().limit(limits=1):
            yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)


@functools.cache
def _blas() -> Any:
    """Return the BLAS libraries of this process. Finding them is slow, so it is done once."""
    return ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def _plain_arithmetic() -> Iterator[None]:
    """Undo autocast, a lowered float32 precision and a default device. A forked worker inherits them too."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.autocast("cpu", enabled=False))
        stack.enter_context(on_the_cpu())
        if hasattr(torch.backends, "fp32_precision"):
            for operation in (getattr(torch.backends.mkldnn, name) for name in ("matmul", "conv")):
                if (precision := operation.fp32_precision) not in ("none", "ieee"):
                    stack.callback(_restore_precision, operation, precision)
                    operation.fp32_precision = "ieee"
        elif (precision := torch.get_float32_matmul_precision()) != "highest":
            stack.callback(torch.set_float32_matmul_precision, precision)
            torch.set_float32_matmul_precision("highest")
        yield


def _restore_precision(operation: Any, precision: str) -> None:
    """Restore an operation's precision. If it was inherited from a wider setting, it is inherited again."""
    operation.fp32_precision = "none"
    if operation.fp32_precision != precision:
        operation.fp32_precision = precision


@contextlib.contextmanager
def _seeding_only_the_cpu() -> Iterator[None]:
    """Make `torch.manual_seed` seed only the CPU. `tio.RandomNoise` calls it, and would reseed the trainer's GPUs."""
    original, was_isolated = torch.manual_seed, getattr(_thread, "is_isolated", False)

    def manual_seed(seed: Any) -> torch.Generator:
        is_isolated = getattr(_thread, "is_isolated", False)
        return torch.default_generator.manual_seed(int(seed)) if is_isolated else original(seed)

    in_module = torch.random.manual_seed
    torch.manual_seed = torch.random.manual_seed = manual_seed
    _thread.is_isolated = True
    try:
        yield
    finally:
        torch.manual_seed, torch.random.manual_seed, _thread.is_isolated = original, in_module, was_isolated


# Another thread may hold the lock at the moment of a fork.
system.at_fork(after_in_child=lambda: globals().update(_seeding_lock=threading.RLock()))
