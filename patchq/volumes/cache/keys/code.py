"""List the parts of a function, a class or an object that can change what it does."""

from __future__ import annotations

import copyreg
import itertools
import re
import sys
import types
from pathlib import Path
from typing import Any

from patchq.core.isolation.modules import LIBRARIES, PLUMBING, kind_of_module, names_in, nested_code, root_of
from patchq.volumes.cache.keys.sources import content_of, stamps_of

LOOKS_UP_NAMES = frozenset({"getattr", "vars", "__dict__"})
"""Code with one of these names may use any value of a module."""

_IN_STORED_KEYS = {"patchq.nnunet.Preprocess": "patchq.nnunet.preprocess.Preprocess"}
_ADDS_TO_A_COLLECTION = ("append", "extend", "add", "update")
_MADE_IN_C = (types.MemberDescriptorType, types.GetSetDescriptorType, types.MethodDescriptorType)
_NO_PART_OF_A_CALL = re.compile(r"__(init|post_init|repr|str|eq|hash|[gs]etstate|setattr|delattr|replace|annotate.*)__")


def full_name(value: Any) -> str:
    if isinstance(value, types.ModuleType):
        return value.__name__
    module = getattr(value, "__module__", None) or getattr(value, "__objclass__", type(value)).__module__
    name = f"{module}.{getattr(value, '__qualname__', getattr(value, '__name__', ''))}"
    return _IN_STORED_KEYS.get(name, name)


def is_named_in_library(value: Any) -> bool:
    """Tell whether a value is a module, class or function of the `LIBRARIES`, so that its name identifies it."""
    named = isinstance(value, types.ModuleType) or (callable(value) and hasattr(value, "__name__"))
    return named and root_of(full_name(value)) in LIBRARIES and "<" not in full_name(value)


def release_of(module: str) -> dict[str, Any]:
    """Return what identifies an installed module's code: its package's version and its file's digest."""
    if kind_of_module(module) != "installed":
        return {}
    package, own = (getattr(sys.modules.get(name), "__dict__", {}) for name in (root_of(module), module))
    content = own.get("__file__") and content_of(stamps_of(Path(own["__file__"])), None)
    return {module: f"{package.get('__version__')} {content}".encode()}


def class_members(kind: Any) -> dict[str, Any]:
    """Return the methods and values that a user gave a class and its bases. For a package, return its release."""
    if isinstance(kind, types.ModuleType):
        return release_of(kind.__name__)
    parts: dict[str, Any] = {}
    for owner in kind.__mro__:
        parts |= release_of(module := str(owner.__module__))
        for name, member in list(vars(owner).items()) if kind_of_module(module) == "user" else ():
            for inner in ("__func__", "fget", "func") if hasattr(type(member), "__get__") else ():
                member = getattr(member, inner, member)
            is_special = name.startswith(("__", "_abc_")) and not isinstance(member, types.FunctionType)
            if not (is_special or _NO_PART_OF_A_CALL.fullmatch(name) or isinstance(member, _MADE_IN_C)):
                parts[f"{owner.__qualname__}.{name}" if name in parts else name] = member
    return parts


def state_of(value: Any) -> dict[str, Any]:
    """Return what pickling would save of an object. Parts that are not attributes get names with a space in them."""
    reduce = copyreg.dispatch_table.get(type(value))
    reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return {"its name": reduced.encode(), **getattr(value, "__dict__", {})}
    make, arguments = reduced[:2]
    state, items, pairs = (*reduced[2:], None, None, None)[:3]
    parts = dict(state) if type(state) is dict else {} if state is None else {"its state": state}
    if len(arguments) != 1 or arguments[0] is not type(value):
        parts["its making"] = make, arguments
    return parts | ({"its items": [*(items or ()), *(pairs or ())]} if items or pairs else {})


def words_in(function: types.FunctionType) -> set[str]:
    """Return the names and the strings in a function, unless it belongs to Python or to a known library."""
    if kind_of_module(str(function.__globals__.get("__name__"))) == "known":
        return set()
    words = (word for code in nested_code(function.__code__) for word in (*code.co_names, *code.co_consts))
    return {word for word in words if isinstance(word, str)}


def values_in(module: types.ModuleType) -> dict[str, Any]:
    """Return what a module defines or has imported from another, without Python's own names and without modules."""
    values = vars(module).items()
    return {name: one for name, one in values if not (name.startswith("__") or isinstance(one, types.ModuleType))}


def globals_of(function: types.FunctionType) -> dict[str, Any]:
    """Return the globals that a user's function reads, also in the user's modules."""
    if kind_of_module(str(function.__globals__.get("__name__"))) != "user":
        return {}
    used = names_in(function.__code__)
    every_name = [name for _, name in used]
    read_here = (
        name
        for (operation, name), then in itertools.pairwise([*used, ("", "")])
        if operation == "LOAD_GLOBAL" and not _only_records(function, name, then)
    )
    waiting = [(name, function.__globals__) for name in read_here]
    read: dict[str, Any] = {}
    entered = set()
    for name, space in waiting:
        if name not in space:
            continue
        if not isinstance(value := space[name], types.ModuleType) or kind_of_module(value.__name__) != "user":
            if not _needs_no_digest(name, value):
                read[f"{len(read)} {name}"] = value
        elif value.__name__ not in entered:
            entered.add(value.__name__)
            more = () if LOOKS_UP_NAMES.isdisjoint(every_name) else values_in(value)
            waiting += [(attribute, vars(value)) for attribute in (*every_name, *more)]
    return read


def _only_records(function: types.FunctionType, name: str, then: tuple[str, str]) -> bool:
    """Tell whether this use of a global only adds to it, as in a count or a list of calls. `then` is the next name."""
    value = function.__globals__.get(name)
    if isinstance(value, list | set | dict):
        return then[1] in _ADDS_TO_A_COLLECTION
    return isinstance(value, int) and then == ("STORE_GLOBAL", name)


def _needs_no_digest(name: str, value: Any) -> bool:
    if isinstance(value, types.ModuleType):
        return kind_of_module(value.__name__) == "known"
    is_itself = (
        callable(value) and getattr(value, "__name__", None) == name and kind_of_module(full_name(value)) == "known"
    )
    return is_itself or root_of(type(value).__module__) in PLUMBING[:-1]
