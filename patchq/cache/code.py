"""Look inside a function, a class or an object, and tell a user's code from a library's."""

from __future__ import annotations

import copyreg
import dis
import functools
import importlib.util
import itertools
import re
import sys
import sysconfig
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from patchq.cache.sources import content_of, stamps_of
from patchq.isolation.object_graph import nested_code

LIBRARIES = frozenset("builtins math operator _operator pathlib numpy scipy torch torchio nibabel SimpleITK".split())  # noqa: SIM905
"""The libraries whose code is not hashed, because every cache key holds their versions."""
PLUMBING = ("logging", "threading", "_thread", "multiprocessing", "patchq")

_CHANGES_A_COLLECTION = ("append", "extend", "add", "update", "setdefault")
_MADE_IN_C = (types.MemberDescriptorType, types.GetSetDescriptorType, types.MethodDescriptorType)
_NO_PART_OF_A_CALL = re.compile(r"__(init|post_init|repr|str|eq|hash|[gs]etstate|setattr|delattr|replace|annotate.*)__")


def root_of(module: str) -> str:
    return module.partition(".")[0]


def full_name(value: Any) -> str:
    if isinstance(value, types.ModuleType):
        return value.__name__
    module = getattr(value, "__module__", None) or getattr(value, "__objclass__", type(value)).__module__
    return f"{module}.{getattr(value, '__qualname__', getattr(value, '__name__', ''))}"


def is_named_in_library(value: Any) -> bool:
    """Tell whether a value is a module, class or function of the `LIBRARIES`, so that its name identifies it."""
    named = isinstance(value, types.ModuleType) or (callable(value) and hasattr(value, "__name__"))
    return named and root_of(full_name(value)) in LIBRARIES and "<" not in full_name(value)


@functools.cache
def kind_of_module(module: str) -> str:
    """Return "known" for Python and the `LIBRARIES`, "installed" for other packages, and "user" for the rest."""
    if (root := root_of(module)) in (*LIBRARIES, *PLUMBING, *sys.builtin_module_names):
        return "known"
    if root in sys.modules:
        file = getattr(sys.modules[root], "__file__", None)
    else:
        file = getattr(root and importlib.util.find_spec(root), "origin", None)
    if {"site-packages", "dist-packages"} & set(Path(str(file)).parts):
        return "installed"
    return "known" if Path(str(file)).is_relative_to(sysconfig.get_path("stdlib")) else "user"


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


def names_in(code: types.CodeType) -> Iterator[tuple[str, str]]:
    """Return the operation and the name of each instruction that uses a name."""
    instructions = itertools.chain.from_iterable(map(dis.get_instructions, nested_code(code)))
    return ((one.opname, one.argval) for one in instructions if one.opcode in dis.hasname)


def globals_of(function: types.FunctionType) -> tuple[dict[str, Any], list[str]]:
    """Return the globals that a user's function reads, also in the user's modules, and notes on what cannot be seen."""
    if kind_of_module(str(function.__globals__.get("__name__"))) != "user":
        return {}, []
    used = list(names_in(function.__code__))
    changed = {
        name
        for (operation, name), (_, then) in itertools.pairwise([*used, ("", "")])
        if operation == "STORE_GLOBAL"
        or (then in _CHANGES_A_COLLECTION and isinstance(function.__globals__.get(name), list | set | dict))
    }
    waiting = [(name, function.__globals__) for operation, name in used if operation == "LOAD_GLOBAL"]
    read: dict[str, Any] = {}
    entered = set()
    for name, space in waiting:
        if name not in space or (space is function.__globals__ and name in changed):
            continue
        if not isinstance(value := space[name], types.ModuleType) or kind_of_module(value.__name__) != "user":
            if not _needs_no_digest(name, value):
                read[f"{len(read)} {name}"] = value
        elif value.__name__ not in entered:
            entered.add(value.__name__)
            waiting += [(attribute, vars(value)) for _, attribute in used]
    imported = {name for operation, name in used if operation == "IMPORT_NAME" and kind_of_module(name) == "user"}
    unseen = [f"the global {name}, which it changes" for name in sorted(changed)]
    return read, unseen + [f"the module {name or '.'}, which it imports in a function" for name in sorted(imported)]


def _needs_no_digest(name: str, value: Any) -> bool:
    if isinstance(value, types.ModuleType):
        return kind_of_module(value.__name__) == "known"
    is_itself = (
        callable(value) and getattr(value, "__name__", None) == name and kind_of_module(full_name(value)) == "known"
    )
    return is_itself or root_of(type(value).__module__) in PLUMBING[:-1]
