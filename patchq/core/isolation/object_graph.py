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

from patchq.core.isolation.modules import imports_in, names_in, root_of

_ATOMS = (type(None), str, bytes, int, float, PurePath, np.ndarray, np.generic, torch.Tensor)
_PLUMBING = frozenset({"logging", "threading", "multiprocessing", "concurrent", "asyncio", "numba", "llvmlite"})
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
        for step, part in parts_of(thing):
            if not issubclass(type(part), closed) and id(part) not in seen:
                seen[id(part)] = part
                waiting.append((path + step, part))


def parts_of(thing: Any) -> Parts:
    """Yield each object that `thing` holds or names, with the step that leads to it."""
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
    elif not issubclass(kind, types.ModuleType) and not is_plumbing(kind):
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
    used, package = names_in(function.__code__), function.__globals__.get("__package__")
    every_name = [name for _, name in used]
    waiting = [
        (
            function.__globals__,
            [name for operation, name in used if "ATTR" not in operation and operation != "LOAD_METHOD"],
        )
    ]
    modules = imports_in(function.__code__, package) if any(one == "IMPORT_NAME" for one, _ in used) else []
    waiting += [(vars(sys.modules[name]), every_name) for name in modules if _may_hold_objects(sys.modules.get(name))]
    for space, names in waiting:
        for name in filter(space.__contains__, names):
            if type(value := space[name]) is not types.ModuleType:
                yield f".{name}", value
            elif _may_hold_objects(value) and all(vars(value) is not other for other, _ in waiting):
                waiting.append((vars(value), every_name))


def _may_hold_objects(module: types.ModuleType | None) -> bool:
    return module is not None and root_of(module.__name__) not in _LIBRARIES


def is_plumbing(kind: type) -> bool:
    """Tell whether a class's objects only serve the program, as loggers, locks and compilers do."""
    return _package_of(kind) in _PLUMBING


def _package_of(code: Any) -> str:
    return str(getattr(code, "__module__", None)).partition(".")[0]
