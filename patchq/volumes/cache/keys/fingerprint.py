"""Digests that change whenever a transform or a subject may give another result."""

from __future__ import annotations

import builtins
import copy
import enum
import functools
import hashlib
import io
import os
import re
import types
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
import xxhash

from patchq.core.errors import SubjectError, error_like
from patchq.core.isolation.modules import LIBRARIES, PLUMBING, kind_of_module, names_in, root_of
from patchq.data.files.members import extension
from patchq.data.files.remote.downloads import look_of
from patchq.data.files.remote.urls import Url
from patchq.data.files.stores.array_reader import ArrayReader, further_files
from patchq.data.subjects import Image, Transform
from patchq.data.subjects.access import ImageFacts, facts_of, fix_for_missing, own_reader, paths_of
from patchq.transforms.steps import MarkedDeterministic, is_deterministic
from patchq.volumes.cache.keys import code
from patchq.volumes.cache.keys.code import full_name
from patchq.volumes.cache.keys.sources import MOST_HASHED, content_of, stamps_of

_ATOMS = (type(None), bool, int, float, complex, bytes, range, slice, type(...), torch.dtype, torch.device)
_DEEPEST = 100
_UNPREDICTABLE = re.compile(
    r"(?i:.*rand.*|.*dropout.*)|(log_)?normal_?|uniform_?|bernoulli_?|poisson|multinomial|exponential_|rvs"
    r"|distributions|default_rng|OneOf|.*NoiseImageFilter|eval|exec|getattr|globals|vars|input|id|hash|__import__"
)
_READS_FILES = re.compile(
    r"open|load.*|from_?file|genfromtxt|memmap|read_.*|Read.*|.*Reader|ScalarImage|LabelMap|Image|Resample"
    r"|exists|is_file|stat|r?glob|iterdir"
)


class NotCacheable(Exception):
    """A step or a subject may change its behaviour without changing its digest, so it cannot be cached."""

    fix = "If that code is deterministic, wrap it in patchq.cacheable()."


class IsRandom(NotCacheable):
    """A transform that its user has marked as deterministic makes random draws."""

    fix = "Move the random part out of cacheable()."


class CannotBeSeen(NotCacheable):
    """A part of a transform that its user has marked as deterministic cannot be hashed."""

    fix = "Make that object inside the call, from plain values, or name only the files that are read."

    def __str__(self) -> str:
        return f"the cache cannot see {self.args[0]}, and would not notice a change"


class HasChanged(NotCacheable):
    """Something that a subject is made from has changed while it was being made."""

    fix = "It is cached once that stays as it is. If the code keeps what it has read, start the job again."


class HasNoVersion(NotCacheable):
    """Nothing would show that a file on a web server has changed."""

    fix = "Let the server send ETag or Last-Modified. Keep a Zarr store in a bucket or on a disk."


@dataclass
class Encountered:
    """The things that a fingerprint has met while it read its values."""

    objects: dict[int, Any] = field(default_factory=dict)
    """The functions and images, which a history may mention."""
    words: set[str] = field(default_factory=set)
    """The names and strings in users' code."""
    opaque: list[str] = field(default_factory=list)
    """A description of each part that is not in the digest."""
    folders: list[Path] = field(default_factory=list)
    """The folders that the values name. The digest covers only the files directly inside them."""
    has_marked_step: bool = False
    hashed: int = 0


class Fingerprint:
    """Adds values to one digest.

    A `strict` fingerprint raises `NotCacheable` at any value whose behaviour it cannot see. The other kind is for code
    that its user has marked as deterministic, and only lists such values in `seen.opaque`.
    """

    def __init__(self, *values: Any, strict: bool = True, notes: Path | None = None) -> None:
        """Add the `values`. `notes` is the folder where the digests of files are remembered."""
        self.seen = Encountered()
        self._strict, self._notes, self._in_reader = strict, notes, False
        self._hash = hashlib.sha256()
        self._open: list[int] = []
        self._visited: dict[int, tuple[int, Any]] = {}
        self._named: list[Path] = []
        for value in values:
            self.add(value)
        self._add_named_files()

    def digest(self) -> str:
        return self._hash.hexdigest()[:40]

    def add(self, value: Any) -> None:
        if isinstance(value, str | PurePath):
            self._add_text(value)
        elif isinstance(value, (*_ATOMS, enum.Enum, np.generic, np.dtype)):
            self._note(type(value).__name__, value)
        elif id(value) in self._open:
            self._note("cycle", self._open.index(id(value)))
        else:
            self._open.append(id(value))
            self._add_compound(value)
            self._open.pop()

    def add_image(self, image: Image, *, is_source: bool = False) -> None:
        facts, reader = facts_of(image), own_reader(image)
        self._note(full_name(type(image)), facts.keys, *self._settings_of(facts))
        if facts.contents is not None:
            self.add(facts.contents)
        else:
            try:
                self._note([self._file(path, is_source) for path in paths_of(image)])
                if further := [file for path in paths_of(image) for file in further_files(reader, path)]:
                    self._note([self._file(file, is_source) for file in further])
            except SubjectError:
                raise
            except (FileNotFoundError, NotADirectoryError) as error:
                if reader is None and self._strict:
                    message = f"{error.filename} does not exist. {fix_for_missing(image)}"
                    raise error_like(SubjectError, FileNotFoundError, message) from error
                self._refuse_if_strict("its reader is given a path that is not a file")
            if reader is not None:
                self.seen.folders += [] if is_source else filter(Path.is_dir, paths_of(image))
                self._in_reader = True
                self.add(reader)
                self._in_reader = False
        if facts.extras:
            self.add(facts.extras)

    def _note(self, *facts: Any) -> None:
        self._hash.update(repr(facts).encode(errors="backslashreplace"))

    def _refuse_if_strict(self, reason: str) -> None:
        if self._strict:
            raise NotCacheable(reason)

    def _add_parts(self, parts: dict[str, Any]) -> None:
        for name, part in parts.items():
            self._note(name)
            self.add(part)

    def _add_text(self, text: str | PurePath) -> None:
        """Add a string or a path, and any file that it names, such as the target of a `Resample`."""
        is_file = os.path.isfile(text)
        is_folder = not is_file and isinstance(text, PurePath) and os.path.isdir(text)
        self._note(type(text).__name__, str(text), (is_file or is_folder) and self._strict and self._file(Path(text)))
        if self._strict:
            self.seen.folders += [Path(text)] if is_folder else []
            return
        self._named += [Path(text)] if is_file else []

    def _add_named_files(self) -> None:
        """Add the files that the code names, unless it may write them. A log would change the key at every call.

        The files that it reads are traced too, but this also sees a path that goes straight to a function in C.
        """
        words = self.seen.words
        writes = any(re.fullmatch(r"write.*|save.*|dump|to_csv|touch", word) for word in words)
        writes |= "open" in words and not words.isdisjoint(("a", "ab", "w", "wb"))
        for path in () if writes else dict.fromkeys(self._named):
            if os.access(path, os.R_OK):
                self._add_parts({"file": ascii(self._file(path)).encode()})

    def _file(self, path: Path, is_source: bool = False) -> Any:
        if isinstance(path, Url):
            if (digest := look_of(path).digest) is None:
                raise HasNoVersion(f"{path.storage.origin} does not tell when its files change")
            return digest
        found = stamps_of(path)
        self.seen.hashed += 0 if is_source else sum(size for _, _, size, *_ in found)
        if not is_source and self.seen.hashed > MOST_HASHED:
            return found
        return [extension(name) for name, *_ in found[:1]], content_of(found, self._notes)

    def _add_bytes(self, raw: Any) -> None:
        self._hash.update(xxhash.xxh3_128_digest(raw))

    def _add_compound(self, value: Any) -> None:
        if callable(value) or isinstance(value, Image):
            self.seen.objects[id(value)] = value
        if isinstance(value, Image):
            self.add_image(value)
        elif isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_meta:
            self._note("tensor", value.dtype, value.shape)
            self._add_bytes(value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self._note("array", value.dtype, value.shape)
            self._add_bytes(value.tobytes())
        elif isinstance(value, list | tuple | dict):
            self._note(type(value).__name__, len(value))
            for item in value.items() if isinstance(value, dict) else value:
                self.add(item)
            if not self._strict and kind_of_module(str(type(value).__module__)) == "user":
                self._add_parts(code.class_members(type(value)) | getattr(value, "__dict__", {}))
        elif isinstance(value, set | frozenset):
            self._note("set", sorted(map(self._apart, value)))
        elif isinstance(value, MarkedDeterministic):
            self._add_marked(value)
        elif type(value) is ArrayReader:
            self._note(repr(value))
        elif isinstance(value, functools.partial):
            self.add([value.func, value.args, value.keywords])
        elif isinstance(value, types.MethodType):
            self.add([value.__func__, value.__self__])
        elif isinstance(value, types.CodeType):
            self._note(value.co_code, value.co_names, value.co_varnames, value.co_argcount)
            self.add(value.co_consts)
        elif code.is_named_in_library(value):
            self._note(full_name(value))
            self._check_names(full_name(value).split(".")[-1 if self._in_reader else 0 :])
            if not isinstance(owner := getattr(value, "__self__", None), types.ModuleType | type | None):
                self.add(owner)
        elif isinstance(value, types.FunctionType):
            self._add_function(value)
        else:
            self._add_object(value)

    def _apart(self, value: Any) -> str:
        other = copy.copy(self)
        other._hash, other._visited = hashlib.sha256(), dict(self._visited)
        other.add(value)
        return other.digest()

    def _add_marked(self, value: Any) -> None:
        if self._strict and (part := value.random_part()):
            raise IsRandom(f"{part} is random, and the cache would repeat one draw in every epoch")
        parameters, seen = value.parameters(), self.seen
        if self._strict and parameters.opaque:
            raise CannotBeSeen(parameters.opaque[0])
        self._note("marked", value.version, parameters.digest)
        seen.has_marked_step = True
        seen.words |= parameters.words
        seen.opaque += parameters.opaque
        seen.objects |= type(self)(value.transform, strict=False).seen.objects

    def _is_first_visit(self, value: Any) -> bool:
        """Tell whether a value is new. An object may refer to the whole program, so each part is added only once."""
        if len(self._open) > _DEEPEST:
            self.seen.opaque.append(f"what lies over {_DEEPEST} references deep")
            return False
        if is_first := id(value) not in self._visited:
            self._visited[id(value)] = len(self._visited), value
        else:
            self._note("again", self._visited[id(value)][0])
        return is_first

    def _add_object(self, value: Any) -> None:
        kind = value if isinstance(value, type | types.ModuleType) else type(value)
        self._note((name := full_name(kind)).replace("__mp_main__", "__main__"))
        if isinstance(value, Transform) and is_deterministic(value):
            self.add(vars(value))
            return
        self._refuse_if_strict(f"it depends on {name}, whose behaviour cannot be told from its values")
        is_a_log = kind is not value and isinstance(value, io.IOBase) and (value.closed or not value.readable())
        if root_of(name) in PLUMBING or is_a_log or not self._is_first_visit(value):
            return
        if kind is value:
            if isinstance(value, types.ModuleType) and kind_of_module(name) == "user":
                self._add_parts(code.values_in(value))
            self._add_parts(code.class_members(kind))
            return
        attributes = getattr(value, "__dict__", None)
        try:
            state = code.state_of(value)
        except Exception:
            holders = [type(self._visited[key][1]).__name__ for key in self._open if key in self._visited]
            self.seen.opaque.append(f"the state of its {' > '.join(holders[-3:])}")
            state = {}
        self._add_parts({"its class": kind, **(state or attributes or {})})

    def _add_function(self, function: types.FunctionType) -> None:
        if not (self._strict or self._is_first_visit(function)):
            return
        captured = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
        self.add([function.__code__, function.__defaults__, function.__kwdefaults__, captured, vars(function)])
        self.seen.words.update(code.words_in(function))
        if not self._strict:
            self._add_parts(code.globals_of(function) | code.release_of(str(function.__globals__.get("__name__"))))
            return
        for operation, name in names_in(function.__code__):
            self._check_names([name])
            if operation == "STORE_GLOBAL" or (operation == "IMPORT_NAME" and root_of(name) not in LIBRARIES):
                self._refuse_if_strict(f"{function.__qualname__} imports or changes {name}")
            if operation == "LOAD_GLOBAL":
                self.add(function.__globals__.get(name, getattr(builtins, name, None)))

    def _check_names(self, names: list[str]) -> None:
        for name in names:
            if _UNPREDICTABLE.fullmatch(name) or (_READS_FILES.fullmatch(name) and not self._in_reader):
                self._refuse_if_strict(f"it uses {name}, whose result may differ from call to call")

    def _settings_of(self, facts: ImageFacts) -> tuple[Any, ...]:
        """Format version 1 differs in this method, and in `_file` and `_add_bytes`."""
        return facts.settings
