"""Record the files, the code and the environment variables that a user's code uses while it runs.

Python reports each file that it opens and each folder that it lists. It does not report what a C library reads, or a
test for a file's existence. So a path also counts if the user's code passes it to a library, or holds it in a variable.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import itertools
import os
import stat
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import PurePath
from types import CodeType, FrameType
from typing import Any

from patchq.core.isolation.modules import kind_of_module, root_of

FILE, LISTING, TREE, EXISTENCE = "file", "listing", "tree", "existence"
"""The ways to use a path: a file's content, the names in a folder, all that a folder holds, or whether it exists."""

Use = tuple[str, str]
Line = tuple[str, int]
Stamp = tuple[int, ...] | None

_ASKS_FOR_EXISTENCE = frozenset({"exists", "lexists", "isfile", "isdir", "is_file", "is_dir"})
_NOT_DATA = (".pyc", ".nbi", ".nbc")
_OPENS_NO_DATA = ("patchq", "linecache", "tokenize", "numba", "threadpoolctl")
_READS_A_VARIABLE = type(os.environ).__getitem__.__code__
_MOST_IN_A_LIST, _MOST_KEPT = 10_000, 32

_earlier: weakref.WeakKeyDictionary[CodeType, dict[Line, dict[Use, Stamp]]] = weakref.WeakKeyDictionary()
"""For each step's function: the lines that have used files in earlier calls, with those files."""


@dataclass
class _Sight:
    """A path as it was when the code first used it."""

    stamp: Stamp
    was_read: bool = False
    """Whether Python has opened it for reading. Otherwise it may be a path that a library writes to."""
    lines: set[tuple[CodeType, Line]] = field(default_factory=set)
    """The lines of the user's code that have used it, each with the step's function that led there."""


class Trace:
    """What has been used in one traced block."""

    def __init__(self, own_files: Iterable[str], root: FrameType) -> None:
        """`own_files` are the subject's. They are known already, and so are left out."""
        self.code: dict[CodeType, dict[str, Any]] = {}
        """The user's code that has run, with its globals."""
        self.imported: set[str] = set()
        """The modules that were imported through `importlib`."""
        self.variables: dict[str, str | None] = {}
        self._own = set(map(os.path.abspath, own_files))
        self._stems = tuple(os.path.basename(file).partition(".")[0] for file in self._own)
        self._seen: dict[Use, _Sight] = {}
        self._written: set[str] = set()
        self._root: FrameType | None = root

    def __call__(self, frame: FrameType, event: str, _: Any) -> None:
        """Receive each call and return from Python's profiler."""
        if self._root is None:  # A thread that began in the block has outlived it.
            sys.setprofile(None)
        elif event == "call":
            self._hear_call(frame)
        elif event == "return" and frame.f_code in self.code:
            self._hear_paths(frame.f_locals.values(), frame, None)

    def paths(self) -> dict[Use, bool]:
        """Return each use of a path that the result may depend on, and whether the path is still as it was then."""
        uses = {use: _Sight(stamp, was_read=True) for use, stamp in self._kept_from_earlier()} | self._seen
        found = {}
        for (how, name), sight in uses.items():
            now = _stamp(name)
            is_temporary = (how, name) in self._seen and now is None and sight.stamp is not None
            is_unchanged = now == sight.stamp if how == FILE else (now is None) == (sight.stamp is None)
            is_output = not sight.was_read and (not is_unchanged or os.path.abspath(name) in self._written)
            if not (is_temporary or is_output):
                found[how, name] = is_unchanged
        return found

    def hear_file_event(self, event: str, arguments: tuple[Any, ...], frame: FrameType) -> None:
        if root_of(_module_of(frame)) in _OPENS_NO_DATA or isinstance(arguments[0], int):
            return
        name = os.fsdecode("." if arguments[0] is None else arguments[0])
        if event != "open":
            self._note(LISTING, name, frame)
            return
        if not arguments[2] & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL) and not os.path.isdir(name):
            self._note(FILE, name, frame, is_read=True)
        if arguments[2] & (os.O_WRONLY | os.O_RDWR):
            self._written.add(os.path.abspath(name))

    def end(self) -> None:
        """Stop listening, and remember the files that may serve other subjects too."""
        self._root = None
        for how, name in self.paths().keys() & self._seen.keys():
            if (sight := self._seen[how, name]).stamp is None or os.path.basename(name).startswith(self._stems):
                continue
            for step, line in sight.lines:
                kept = _earlier.setdefault(step, {}).setdefault(line, {})
                if len(kept) < _MOST_KEPT or (how, name) in kept:
                    kept[how, name] = sight.stamp

    def _hear_call(self, frame: FrameType) -> None:
        code, module, caller = frame.f_code, _module_of(frame), frame.f_back
        if kind_of_module(module) == "user":
            if code not in self.code and self._users_frames(frame) is not None:
                self.code[code] = frame.f_globals
        elif code is _READS_A_VARIABLE:
            while caller is not None and _module_of(caller) in ("os", "collections.abc", "_collections_abc"):
                caller = caller.f_back
            if caller is not None and caller.f_code in self.code and isinstance(name := frame.f_locals["key"], str):
                self.variables.setdefault(name, os.environ.get(name))
        elif caller is not None and kind_of_module(calling := _module_of(caller)) != "known":
            if code is importlib.import_module.__code__ and self._users_frames(frame) is not None:
                self.imported.add(importlib.util.resolve_name(frame.f_locals["name"], frame.f_locals["package"]))
            elif root_of(calling) != root_of(module):
                is_pythons = root_of(module) in sys.stdlib_module_names
                otherwise = EXISTENCE if code.co_name in _ASKS_FOR_EXISTENCE else None if is_pythons else TREE
                self._hear_paths(frame.f_locals.values(), frame, otherwise)

    def _hear_paths(self, values: Iterable[Any], frame: FrameType, otherwise: str | None) -> None:
        """Note each value that names a file. One that looks like another path is noted as `otherwise`, if given."""
        for value in _texts_in(values):
            name = os.fspath(value)
            if os.path.isfile(name):
                self._note(FILE, name, frame)
            elif otherwise == EXISTENCE or (otherwise and name.strip("./") and (value is not name or os.sep in name)):
                self._note(otherwise if os.path.isdir(name) else EXISTENCE, name, frame)

    def _note(self, how: str, name: str, frame: FrameType, *, is_read: bool = False) -> None:
        path = os.path.abspath(name)
        if path in self._own or path in self._written or name.endswith(_NOT_DATA) or ".patchq" in name:
            return
        if path.startswith(("/proc/", "/sys/")) or (stamp := _stamp(name)) == ():
            return
        if (frames := self._users_frames(frame)) is None:
            return
        sight = self._seen.setdefault((how, name), _Sight(stamp))
        sight.was_read |= is_read and stamp == sight.stamp
        if frames and (is_read or how == LISTING or frames[0] is not frame):  # A variable alone has read nothing.
            sight.lines.add((frames[-1].f_code, (frames[0].f_code.co_filename, frames[0].f_lineno)))

    def _kept_from_earlier(self) -> Iterator[tuple[Use, Stamp]]:
        """Yield what earlier calls have used on lines that did not run now. The code may have kept what it read."""
        lines = {line for sight in self._seen.values() for _, line in sight.lines}
        for code in self.code:
            for line, kept in _earlier.get(code, {}).items():
                yield from () if line in lines else kept.items()

    def _users_frames(self, frame: FrameType | None) -> list[FrameType] | None:
        """Return the frames of the user's code that lead to `frame`, the nearest first, or None during an import."""
        found = []
        while frame is not None and frame is not self._root:
            if (module := _module_of(frame)) in ("importlib._bootstrap", "_frozen_importlib"):
                return None
            found += [frame] if kind_of_module(module) == "user" else []
            frame = frame.f_back
        return found


@contextlib.contextmanager
def tracing(own_files: Iterable[str]) -> Iterator[Trace]:
    """Trace this thread in a block, and the threads that start in it. A profiler that is running pauses meanwhile."""
    _listen_to_file_events()
    trace, before, before_in_threads = Trace(own_files, sys._getframe(2)), sys.getprofile(), threading.getprofile()
    threading.setprofile(trace)
    sys.setprofile(trace)
    try:
        yield trace
    finally:
        sys.setprofile(before if callable(before) else None)
        if hasattr(before, "enable"):  # This is cProfile, whose function is in C.
            before.enable()  # type: ignore[union-attr]
        threading.setprofile(before_in_threads)
        trace.end()


def is_tracing() -> bool:
    return isinstance(sys.getprofile(), Trace)


@functools.cache
def _listen_to_file_events() -> None:
    def hear(event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("open", "os.listdir", "os.scandir") and isinstance(trace := sys.getprofile(), Trace):
            trace.hear_file_event(event, arguments, sys._getframe(1))

    sys.addaudithook(hear)


def _texts_in(values: Iterable[Any]) -> Iterator[str | PurePath]:
    """Yield the strings and the paths among these values, and in the lists and the dicts among them."""
    for value in list(values):
        inner = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
        for one in itertools.islice(inner, _MOST_IN_A_LIST):
            if type(one) is str or (issubclass(type(one), PurePath) and _is_built(one)):
                yield one


def _is_built(path: PurePath) -> bool:
    try:
        return bool(os.fspath(path))
    except AttributeError:  # It is the `self` of its own constructor.
        return False


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _stamp(name: str) -> Stamp:
    """Return values that change when a file does. They are None if it is missing, and empty for a device or a pipe."""
    try:
        status = os.stat(name)
    except (OSError, ValueError):
        return None
    is_data = stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)
    return (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns) if is_data else ()
