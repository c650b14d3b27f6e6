"""Tie a cache entry to the files, the code and the variables that a user's steps have used to make it.

They are known only after the steps have run. So a note under the subject's key lists them, and the entry's name is a
hash of the key, that list, and what each input holds. If one changes, the name changes, and the entry is built again.
"""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import json
import os
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from patchq.core.isolation import tracing
from patchq.core.isolation.modules import imports_in, kind_of_module, nested_code
from patchq.core.isolation.tracing import Trace
from patchq.data.files import watching
from patchq.volumes.cache import notes
from patchq.volumes.cache.keys import code
from patchq.volumes.cache.keys.fingerprint import CannotBeSeen, Fingerprint, HasChanged
from patchq.volumes.cache.keys.sources import MOST_HASHED, MOST_IN_A_NAMED_FOLDER, content_of, stamps_of, tree_of

Input = tuple[str, str]
"""The kind of an input, and its name."""

_VARIABLE, _CODE, _PACKAGE = "variable", "code", "package"


class Inputs:
    """Lists the inputs of entries, and names an entry by their present contents. It looks at code only once."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._code_digests: dict[Input, Any] = {}

    def noted(self, key: str) -> list[Input] | None:
        """Return the inputs that the entry with this key was last built from, or None if there is no such note."""
        with contextlib.suppress(ValueError, TypeError):
            return [(str(kind), str(name)) for kind, name in json.loads(notes.read(self._note(key)) or "")]
        return None

    def note(self, key: str, inputs: list[Input]) -> None:
        notes.write(self._note(key), json.dumps(inputs).encode())

    def name(self, key: str, inputs: list[Input]) -> str:
        """Return the name of the entry that the inputs would give as they are now."""
        return hashlib.sha256(ascii([key, inputs, list(map(self._content, inputs))]).encode()).hexdigest()[:40]

    def _note(self, key: str) -> Path:
        return self._folder / f"{key}.patchq.inputs"

    def _content(self, one: Input) -> Any:
        kind, name = one
        if kind == _VARIABLE:
            return os.environ.get(name)
        if kind in (_CODE, _PACKAGE):
            if one not in self._code_digests:
                self._code_digests[one] = _code_digest(kind, name)
            return self._code_digests[one]
        if kind != tracing.LISTING:
            watching.note(name)
        try:
            return self._path_content(kind, name)
        except (OSError, ValueError):
            return None

    def _path_content(self, kind: str, name: str) -> Any:
        if kind == tracing.EXISTENCE:
            return os.path.isdir(name), os.path.isfile(name)
        if kind == tracing.LISTING:
            return sorted(one for one in os.listdir(name) if ".patchq" not in one)
        tree = tree_of(Path(name), self._folder, is_source=False) if kind == tracing.TREE else b""
        if tree is None:
            raise CannotBeSeen(f"all of {name}, which has over {MOST_IN_A_NAMED_FOLDER} files")
        stamps = stamps_of(Path(name))
        return tree, stamps if sum(size for _, _, size, *_ in stamps) > MOST_HASHED else content_of(
            stamps, self._folder
        )


def inputs_in(trace: Trace, keyed: set[types.CodeType]) -> list[Input]:
    """Return what a trace has used, without the code that is `keyed`, which is in the key already."""
    paths = trace.paths()
    changed = [name for (_, name), is_as_read in paths.items() if not is_as_read]
    changed += [name for name, value in trace.variables.items() if os.environ.get(name) != value]
    if changed:
        raise HasChanged(f"{changed[0]} has changed since its transform or its reader read it")
    variables = ((_VARIABLE, name) for name in trace.variables)
    return sorted({*paths, *variables, *_late_imports(trace), *_other_code(trace, keyed)})


def _late_imports(trace: Trace) -> Iterator[Input]:
    """Yield each module that was imported inside a function. For one of the user's, name what the code may use."""
    modules = trace.imported.union(*(imports_in(one, space.get("__package__")) for one, space in trace.code.items()))
    words = {word for one in trace.code for word in (*one.co_names, *one.co_consts) if isinstance(word, str)}
    for module in filter(sys.modules.__contains__, modules):
        if kind_of_module(module) == "installed":
            yield _PACKAGE, module
        elif kind_of_module(module) == "user":
            values = code.values_in(sys.modules[module])
            yield from ((_CODE, _full(module, name)) for name in values if name in words or words & code.LOOKS_UP_NAMES)


def _other_code(trace: Trace, keyed: set[types.CodeType]) -> Iterator[Input]:
    """Yield the name in its module of each function that has run, and that the key's search has not found."""
    for one, space in trace.code.items():
        module = sys.modules.get(str(space.get("__name__")))
        if one in keyed or module is None or vars(module) is not space:
            continue
        values = code.values_in(module).items()
        names = [name for name, value in values if any(one in nested_code(f.__code__) for f in _functions_in(value))]
        if names:
            yield _CODE, _full(module.__name__, names[0])
        elif os.path.isfile(one.co_filename):
            yield tracing.FILE, one.co_filename


def _functions_in(value: Any) -> list[types.FunctionType]:
    """Return the functions that a value is or wraps, or all those of a class."""
    found = []
    for member in vars(value).values() if isinstance(value, type) else [value]:
        for inner in ("__func__", "fget", "__wrapped__") if callable(member) or isinstance(value, type) else ():
            found.append(member)
            member = getattr(member, inner, member)
        found.append(member)
    return list(dict.fromkeys(one for one in found if type(one) is types.FunctionType))


def _full(module: str, name: str) -> str:
    return f"{module.replace('__mp_main__', '__main__')}:{name}"


def _code_digest(kind: str, name: str) -> Any:
    module, _, attribute = name.partition(":")
    try:
        space = vars(importlib.import_module(module))
    except Exception:  # The steps will meet the same error, or no longer need the module.
        return None
    if kind == _PACKAGE:
        return code.release_of(module)
    fingerprint = Fingerprint(value := space.get(attribute), _functions_in(value), strict=False)
    if fingerprint.seen.opaque:
        raise CannotBeSeen(fingerprint.seen.opaque[0])
    return fingerprint.digest()
