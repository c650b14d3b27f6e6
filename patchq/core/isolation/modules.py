"""Tell a user's code from a library's, and list the names that a piece of code uses."""

from __future__ import annotations

import dis
import functools
import importlib.util
import itertools
import sys
import sysconfig
import types
from pathlib import Path

LIBRARIES = frozenset("builtins math operator _operator pathlib numpy scipy torch torchio nibabel SimpleITK".split())  # noqa: SIM905
"""The libraries whose code is not hashed, because every cache key holds their versions."""
PLUMBING = ("logging", "threading", "_thread", "multiprocessing", "patchq")


def root_of(module: str) -> str:
    return module.partition(".")[0]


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
    is_pythons = Path(str(file)).is_relative_to(sysconfig.get_path("stdlib"))
    return "known" if is_pythons or (file in (None, "frozen") and root in sys.stdlib_module_names) else "user"


def nested_code(code: types.CodeType) -> list[types.CodeType]:
    """Return a function's code, and the code of every function that is defined inside it."""
    return [code, *(one for value in code.co_consts if isinstance(value, types.CodeType) for one in nested_code(value))]


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> list[tuple[str, str]]:
    """Return the operation and the name of each instruction that uses a name."""
    instructions = itertools.chain.from_iterable(map(dis.get_instructions, nested_code(code)))
    return [(one.opname, one.argval) for one in instructions if one.opcode in dis.hasname]


def imports_in(code: types.CodeType, package: str | None) -> list[str]:
    """Return the full names of the modules that a function of this `package` may import when it is called."""
    steps = [one for inner in nested_code(code) for one in dis.get_instructions(inner) if one.opname != "EXTENDED_ARG"]
    found, module = [], ""
    for place, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            level = steps[place - 2].argval if package else 0
            module = importlib.util.resolve_name("." * level + step.argval, package) if level else step.argval
            found += [module, root_of(module)]
        elif step.opname == "IMPORT_FROM":  # The name may be a module too.
            found.append(f"{module}.{step.argval}")
    return found
