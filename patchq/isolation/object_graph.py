"""Find the objects that a user's object can reach when it is called: its attributes, and what its code names."""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import itertools
import sys
import types
from collections import deque
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

_ATOMS = (type(None), str, bytes, int, float, PurePath, np.ndarray, np.generic, torch.Tensor)
_PLUMBING = frozenset({"logging", "threading", "multiprocessing", "concurrent", "asyncio"})
_PLAIN_LIBRARIES = frozenset({*sys.stdlib_module_names, "numpy", "scipy", "torch", "torchio", "SimpleITK", "patchq"})
"""The libraries whose classes and modules hold no objects of a user."""
_LIBRARIES = _PLAIN_LIBRARIES | {"monai", "lightning", "pytorch_lightning", "nibabel", "pandas", "skimage"}

_ONLY_FOR_CONSTRUCTION = ("__init__", "__annotations__", "__dataclass_fields__")

# An object may lead to the whole program, through a trainer. The nearest parts come first.
_MOST_OBJECTS, _MOST_ITEMS = 10_000, 1_000

Parts = Iterator[tuple[str, Any]]


def reachable(name: str, root: Any, kinds: tuple[type, ...], opaque: tuple[type, ...]) -> Parts:
    """Yield each object of these `kinds` once, with the shortest path to it. `opaque` objects are not entered."""
    waiting, seen, closed = deque([(name, root)]), {id(root): root}, (*_ATOMS, *opaque)
    for _ in range(_MOST_OBJECTS):
        if not waiting:
            return
        path, thing = waiting.popleft()
        if issubclass(type(thing), kinds):  # isinstance would wake a lazy proxy.
            yield path, thing
            continue
        for step, part in _parts_of(thing):
            if not issubclass(type(part), closed) and id(part) not in seen:
                seen[id(part)] = part
                waiting.append((path + step, part))


def _parts_of(thing: Any) -> Parts:
    kind = type(thing)
    if issubclass(kind, type):
        yield from _in_class(thing)
    elif kind is types.FunctionType:
        yield from _in_function(thing)
    elif kind is types.MethodType:
        yield from (("", thing.__self__), ("", thing.__func__))
    elif issubclass(kind, np.random.Generator):
        yield "", thing.bit_generator
    elif kind is types.BuiltinMethodType:
        yield "", thing.__self__
    elif kind is types.GeneratorType:
        yield from ((f".{name}", value) for name, value in inspect.getgeneratorlocals(thing).items())
    elif kind in (functools.partial, staticmethod, classmethod, property):
        yield from (("", part) for part in gc.get_referents(thing))
    elif not issubclass(kind, types.ModuleType) and _package_of(kind) not in _PLUMBING:
        yield from _in_instance(thing, kind)


def _in_instance(thing: Any, kind: type) -> Parts:
    if issubclass(kind, dict):
        for place, (key, value) in enumerate(list(itertools.islice(dict.items(thing), _MOST_ITEMS))):
            yield from ((f"[key {place}]", key), (f"[{key if type(key) is str else place!r}]", value))
    elif issubclass(kind, list | tuple | deque):
        yield from ((f"[{place}]", item) for place, item in enumerate(list(itertools.islice(thing, _MOST_ITEMS))))
    label = "" if _package_of(kind) in _PLAIN_LIBRARIES else f"({kind.__name__})"
    with contextlib.suppress(AttributeError):
        attributes = list(object.__getattribute__(thing, "__dict__").items())
        yield from ((f"{label}.{name}", value) for name, value in attributes)
    if label:
        for owner in kind.__mro__:
            for name in vars(owner) if "__slots__" in vars(owner) else ():
                if type(vars(owner)[name]) is types.MemberDescriptorType:
                    yield f"{label}.{name}", getattr(thing, name, None)
        yield label, kind


def _in_class(kind: type) -> Parts:
    if _package_of(kind) not in _PLAIN_LIBRARIES:
        has_own_code = _package_of(kind) not in _LIBRARIES
        for name, value in list(vars(kind).items()):
            if (has_own_code or not callable(value)) and name not in _ONLY_FOR_CONSTRUCTION:
                yield f".{name}", value
        yield from (("", base) for base in kind.__bases__)


def _in_function(function: types.FunctionType) -> Parts:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        for value in gc.get_referents(cell):  # Nothing, if the cell is empty.
            yield f".{name}", value
    yield from ((".defaults", function.__defaults__), (".keywords", function.__kwdefaults__), ("", vars(function)))
    if _package_of(function) in _LIBRARIES:
        return
    names, spaces = [name for code in nested_code(function.__code__) for name in code.co_names], [function.__globals__]
    for space in spaces:
        for name in filter(space.__contains__, names):
            if type(value := space[name]) is not types.ModuleType:
                yield f".{name}", value
            elif value.__name__.partition(".")[0] not in _LIBRARIES and all(vars(value) is not s for s in spaces):
                spaces.append(vars(value))


def nested_code(code: types.CodeType) -> list[types.CodeType]:
    """Return a function's code, and the code of every function that is defined inside it."""
    return [code, *(one for value in code.co_consts if isinstance(value, types.CodeType) for one in nested_code(value))]


def _package_of(code: Any) -> str:
    return str(getattr(code, "__module__", None)).partition(".")[0]
