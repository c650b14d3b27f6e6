"""Digests that change whenever a transform's or a subject's meaning may have."""

from __future__ import annotations

import builtins
import dis
import enum
import functools
import hashlib
import os
import re
import types
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from patchq.adapter import Image, Transform
from patchq.adapter.steps import Vouched, is_fixed, is_random, name_of
from patchq.adapter.subjects import facts_of, own_reader, paths_of
from patchq.errors import ArgumentError, SubjectError, error_like
from patchq.files.members import stamps

_ATOMS = (type(None), bool, int, float, complex, bytes, range, slice, type(...), torch.dtype, torch.device)
_LIBRARIES = frozenset(
    "builtins math operator _operator pathlib numpy scipy torch torchio nibabel SimpleITK".split()  # noqa: SIM905
)
_PLUMBING = ("logging", "threading", "multiprocessing", "patchq")
_DEEPEST = 100
_UNPREDICTABLE = re.compile(
    r"(?i:.*rand.*|.*dropout.*)|(log_)?normal_?|uniform_?|bernoulli_?|poisson|multinomial|exponential_|rvs"
    r"|distributions|default_rng|OneOf|.*NoiseImageFilter|eval|exec|getattr|globals|vars|input|id|hash|__import__"
)
_READS_FILES = re.compile(
    r"open|load.*|from_?file|genfromtxt|memmap|read_.*|Read.*|.*Reader|ScalarImage|LabelMap|Image|Resample"
    r"|exists|is_file|stat|r?glob|iterdir"
)


class Uncertain(Exception):
    """Something may change its behaviour without changing its digest."""


class Fingerprint:
    """Feeds values into one digest.

    A `strict` one raises `Uncertain` at what it cannot see through. A lenient one is for code that its author
    vouches for: it takes the code and the parameters, and passes over the rest.
    """

    def __init__(self, *values: Any, strict: bool = True) -> None:
        self.objects: list[Any] = []
        """The functions and images met on the way, which a history may mention."""
        self.vouched = False
        self._strict, self._in_reader = strict, False
        self._hash = hashlib.sha256()
        self._open: list[int] = []
        self._visited: dict[int, Any] = {}
        for value in values:
            self.add(value)

    def digest(self) -> str:
        return self._hash.hexdigest()[:40]

    def add(self, value: Any) -> None:
        if isinstance(value, str | PurePath):
            # Transforms take names of files, such as a Resample's target.
            named = os.path.isfile(value) or (isinstance(value, PurePath) and os.path.isdir(value))
            self._note(type(value).__name__, str(value), named and self._strict and stamps(Path(value)))
        elif isinstance(value, (*_ATOMS, enum.Enum, np.generic, np.dtype)):
            self._note(type(value).__name__, value)
        elif id(value) in self._open:
            self._note("cycle", self._open.index(id(value)))
        else:
            self._open.append(id(value))
            self._add_compound(value)
            self._open.pop()

    def add_image(self, image: Image) -> None:
        facts, reader = facts_of(image), own_reader(image)
        self._note(_name(type(image)), *facts.settings)
        if facts.contents is not None:
            self.add(facts.contents)
        else:
            try:
                self._note([stamps(path) for path in paths_of(image)])
            except (FileNotFoundError, NotADirectoryError) as error:
                if reader is None and self._strict:
                    message = f"{error.filename} does not exist. Restore it, or drop the subject."
                    raise error_like(SubjectError, FileNotFoundError, message) from error
                self._doubt("its reader is given a path that is not a file")
            if reader is not None:
                self._in_reader = True
                self.add(reader)
                self._in_reader = False
        if facts.extras:
            self.add(facts.extras)

    def _note(self, *facts: Any) -> None:
        self._hash.update(repr(facts).encode(errors="backslashreplace"))

    def _doubt(self, reason: str) -> None:
        if self._strict:
            raise Uncertain(reason)

    def _add_compound(self, value: Any) -> None:
        if callable(value) or isinstance(value, Image):
            self.objects.append(value)
        if isinstance(value, Image):
            self.add_image(value)
        elif isinstance(value, torch.Tensor):
            self._note("tensor", value.dtype, value.shape)
            self._hash.update(value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self._note("array", value.dtype, value.shape)
            self._hash.update(value.tobytes())
        elif isinstance(value, list | tuple | dict):
            self._note(type(value).__name__, len(value))
            for item in value.items() if isinstance(value, dict) else value:
                self.add(item)
        elif isinstance(value, set | frozenset):
            self._note("set", sorted(Fingerprint(item, strict=self._strict).digest() for item in value))
        elif isinstance(value, Cacheable):
            self.vouched = True
            self._note("vouched", value.version, value.parameters())
            self.objects += Fingerprint(value.transform, strict=False).objects
        elif isinstance(value, functools.partial):
            self.add([value.func, value.args, value.keywords])
        elif isinstance(value, types.MethodType):
            self.add([value.__func__, value.__self__])
        elif isinstance(value, types.CodeType):
            self._note(value.co_code, value.co_names, value.co_varnames, value.co_argcount)
            self.add(value.co_consts)
        elif _from_library(value):
            self._add_library(value)
        elif isinstance(value, types.FunctionType):
            self._add_function(value)
        else:
            self._add_object(value)

    def _add_library(self, value: Any) -> None:
        self._note(_name(value))
        self._check_names(_name(value).split(".")[-1:] if self._in_reader else _name(value).split("."))
        owner = getattr(value, "__self__", None)
        if not isinstance(owner, types.ModuleType | type | None):
            self.add(owner)

    def _add_object(self, value: Any) -> None:
        kind = value if isinstance(value, type | types.ModuleType) else type(value)
        self._note(_name(kind))
        if not (isinstance(value, Transform) and is_fixed(value)):
            self._doubt(f"it depends on {_name(kind)}, whose behaviour cannot be told from its values")
            # A user's object may reach the whole program, through a logger or a trainer. Take each part once.
            aside = _root(_name(kind)) in _PLUMBING or len(self._open) > _DEEPEST
            if kind is value or aside or id(value) in self._visited:
                return
            self._visited[id(value)] = value
            methods = ("__call__", "apply_transform")
            self.add([getattr(kind, name) for name in methods if name in dir(kind)])
        self.add(getattr(value, "__dict__", None))

    def _add_function(self, function: types.FunctionType) -> None:
        captured = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
        self.add([function.__code__, function.__defaults__, function.__kwdefaults__, captured, vars(function)])
        if not self._strict:
            return
        for operation, name in _names_used(function.__code__):
            self._check_names([name])
            if operation == "STORE_GLOBAL" or (operation == "IMPORT_NAME" and _root(name) not in _LIBRARIES):
                self._doubt(f"{function.__qualname__} imports or changes {name}")
            if operation == "LOAD_GLOBAL":
                self.add(function.__globals__.get(name, getattr(builtins, name, None)))

    def _check_names(self, names: list[str]) -> None:
        for name in names:
            if _UNPREDICTABLE.fullmatch(name) or (_READS_FILES.fullmatch(name) and not self._in_reader):
                self._doubt(f"it uses {name}, whose result may differ from call to call")


class Cacheable(Vouched):
    """A transform that its user has vouched for, with the version that they gave it."""

    def __init__(self, transform: Callable[..., Any], version: str | int) -> None:
        self.transform, self.version = transform, version
        self._parameters = self._after_call = ""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.parameters()
        try:
            return self.transform(*args, **kwargs)
        finally:
            self._after_call = Fingerprint(self.transform, strict=False).digest()

    def __repr__(self) -> str:
        return f"cacheable({self.transform!r}, version={self.version!r})"

    def parameters(self) -> str:
        """A digest that follows the user's changes, but not the transform's own bookkeeping."""
        now = Fingerprint(self.transform, strict=False).digest()
        if now != self._after_call:
            self._parameters = self._after_call = now
        return self._parameters


def cacheable(transform: Callable[..., Any], version: str | int) -> Callable[..., Any]:
    """Vouch that `transform` always gives the same result for the same subject, so that it can be cached.

    Its own code, attributes and captured values are part of the cache key. Change `version` when anything
    else that it depends on changes: a helper, a global, a file. It also wraps readers and masking methods.

    Args:
        transform: Any callable, a TorchIO transform of your own included.
        version: A string or a number, which is part of the key.

    Raises:
        ArgumentError: If `transform` is not callable or is one of TorchIO's random ones, or `version` is of
            another type.

    Example:
        >>> import torchio as tio
        >>> halve = cacheable(tio.Lambda(lambda voxels: voxels / 2), version=1)
        >>> transform = tio.Compose([halve, tio.ZNormalization(), tio.RandomFlip()])  # The first two are cached.
        >>> halve.version
        1
    """
    if not callable(transform):
        raise ArgumentError(f"cacheable() needs a callable, not {transform!r}.")
    if not isinstance(version, str | int | float):
        raise ArgumentError(f"The version must be a string or a number, not {version!r}.")
    if is_random(transform):
        raise ArgumentError(f"{name_of(transform)} is random: caching it would repeat one draw in every epoch.")
    return Cacheable(transform, version)


def _root(module: str) -> str:
    return module.partition(".")[0]


def _name(value: Any) -> str:
    if isinstance(value, types.ModuleType):
        return value.__name__
    module = getattr(value, "__module__", None) or getattr(value, "__objclass__", type(value)).__module__
    return f"{module}.{getattr(value, '__qualname__', getattr(value, '__name__', ''))}"


def _from_library(value: Any) -> bool:
    named = isinstance(value, types.ModuleType) or (callable(value) and hasattr(value, "__name__"))
    return named and _root(_name(value)) in _LIBRARIES and "<" not in _name(value)


def _names_used(code: types.CodeType) -> Iterator[tuple[str, str]]:
    for instruction in dis.get_instructions(code):
        if instruction.opcode in dis.hasname:
            yield instruction.opname, instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_used(constant)
