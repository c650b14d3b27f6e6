"""Seed the random generators that users' objects hold, as MONAI's transforms do.

Otherwise each worker would have a copy of each generator, and all workers would make the same draws.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import pickle
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from patchq.core.isolation.object_graph import reachable

_KINDS = (np.random.RandomState, np.random.BitGenerator, random.Random, torch.Generator)
_GLOBAL = (np.random.mtrand._rand, random.seed.__self__, torch.default_generator)  # type: ignore[attr-defined]


class Controls(NamedTuple):
    """The functions that save, restore and seed a random generator of any library."""

    get_state: Callable[[], Any]
    set_state: Callable[[Any], Any]
    seed: Callable[[np.random.SeedSequence], Any]


class OwnGenerator(NamedTuple):
    """A user's random generator, and the key that makes its draws differ from those of other generators."""

    controls: Controls
    key: int


def generators_in(name: str, root: Any, opaque: tuple[type, ...] = ()) -> dict[str, Any]:
    """Return the random generators that `root` can reach, except the global ones, by their attribute paths."""
    found = reachable(name, root, _KINDS, opaque)
    return {path: generator for path, generator in found if not any(generator is other for other in _GLOBAL)}


class GeneratorFinder:
    """Finds one object's random generators again for each visit, because the user may replace them."""

    def __init__(self, name: str, root: Any, opaque: tuple[type, ...] = ()) -> None:
        self._name, self._root, self._opaque = name, root, opaque
        self._first_found: set[str] | None = None

    def find(self, warnings: list[str]) -> list[OwnGenerator]:
        """Return the generators that can be seeded. Add a warning about any whose draws do not follow the seed."""
        found = generators_in(self._name, self._root, self._opaque)
        if self._first_found is None:
            self._first_found = set(found)
        own, unseeded = [], []
        keys: dict[bytes, int] = {}
        for path, generator in found.items():
            if (controls := _controls_of(generator)) is None or path not in self._first_found:
                unseeded.append(path)
            if controls is not None:
                # Generators in the same state get the same seed, so an image and its label get the same draws.
                key = int.from_bytes(hashlib.sha256(path.encode(errors="replace")).digest()[:4], "little")
                own.append(OwnGenerator(controls, keys.setdefault(_frozen(controls.get_state()), key)))
        if unseeded:
            warnings.append(
                f"The draws of {', '.join(unseeded)} do not follow the queue's seed, and may repeat across workers and "
                "ranks. Make a CPU generator in the constructor, or draw from that of torch, NumPy or random."
            )
        return own


@contextlib.contextmanager
def seeded(generators: Sequence[OwnGenerator], seeds: np.random.SeedSequence) -> Iterator[None]:
    """Seed each generator for the block, and then restore its state."""
    states = [generator.controls.get_state() for generator in generators]
    try:
        for controls, key in generators:
            controls.seed(np.random.SeedSequence(seeds.entropy, spawn_key=(*seeds.spawn_key, key)))
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.controls.set_state(state)


@contextlib.contextmanager
def noting_draws(name: str, root: Any, opaque: tuple[type, ...] = ()) -> Iterator[list[str]]:
    """Yield a list. After the block, it holds the path of each of `root`'s generators that was used in the block."""
    found = ((path, _controls_of(generator)) for path, generator in generators_in(name, root, opaque).items())
    before = [(path, controls, _frozen(controls.get_state())) for path, controls in found if controls is not None]
    drawn: list[str] = []
    yield drawn
    drawn += [path for path, controls, state in before if _frozen(controls.get_state()) != state]


def state_as_json(generator: Any) -> Any:
    """Return a generator's state as JSON types, or None if it has no state that can be restored."""
    return None if (controls := _controls_of(generator)) is None else _plain(controls.get_state())


def restore_from_json(generator: Any, saved: Any) -> None:
    if saved is not None and (controls := _controls_of(generator)) is not None:
        controls.set_state(_like(controls.get_state(), saved))


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _plain(part) for name, part in state.items()}
    if isinstance(state, tuple):
        return list(map(_plain, state))
    return state.tolist() if hasattr(state, "tolist") else state


def _like(example: Any, plain: Any) -> Any:
    """Undo `_plain`, with the types that the same generator's present state has."""
    if isinstance(example, dict):
        return {name: _like(part, plain[name]) for name, part in example.items()}
    if isinstance(example, tuple):
        return tuple(map(_like, example, plain))
    if isinstance(example, torch.Tensor):
        return example.new_tensor(plain)
    return np.array(plain, example.dtype) if isinstance(example, np.ndarray) else plain


def _controls_of(generator: Any) -> Controls | None:
    """Return a generator's controls, or None if it cannot be seeded or is on a device that the trainer uses."""
    if isinstance(generator, np.random.BitGenerator):
        put = functools.partial(setattr, generator, "state")
        return Controls(lambda: generator.state, put, lambda seeds: put(type(generator)(seeds).state))
    if isinstance(generator, np.random.RandomState):
        if generator.get_state(legacy=False)["bit_generator"] != "MT19937":
            return None
        return Controls(generator.get_state, generator.set_state, lambda seeds: generator.seed(seeds.generate_state(4)))
    if isinstance(generator, torch.Generator):
        if generator.device.type != "cpu":
            return None
        return Controls(generator.get_state, generator.set_state, lambda seeds: generator.manual_seed(_number(seeds)))
    if isinstance(generator, random.SystemRandom):
        return None
    return Controls(generator.getstate, generator.setstate, lambda seeds: generator.seed(_number(seeds)))


def _number(seeds: np.random.SeedSequence) -> int:
    return int(seeds.generate_state(1, np.uint64)[0])


def _frozen(state: Any) -> bytes:
    return state.numpy().tobytes() if isinstance(state, torch.Tensor) else pickle.dumps(state)
