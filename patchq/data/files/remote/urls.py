"""`Url`, the path of an image that is not on a disk."""

from __future__ import annotations

import functools
import os
import posixpath
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote

import torchio as tio

from patchq.core.errors import ArgumentError, error_like
from patchq.core.pickles import held_in_pickles
from patchq.data.files.remote.storage import Access, Signature, Storage

_URL = re.compile(r"(?i)(?P<protocol>[a-z][a-z0-9+]+)://(?P<login>[^/?#]*@)?(?P<host>[^/?#]*)(?P<key>.*)", re.DOTALL)
_AFTER_PATHLIB = re.compile(r"^(s3a?|gc?s|az|abfss?|https?):[/\\](?![/\\])")  # It makes one slash of two.

if TYPE_CHECKING:
    _SystemsPath = Path
else:
    _SystemsPath = type(Path())


class Url(_SystemsPath):
    """A URL that TorchIO takes for a path. Its text has no login and no query, and no method of it makes a request."""

    storage: Storage
    key: str = ""
    """The text after the storage's origin, as it is sent. It is empty, or begins with a slash."""
    signature: int

    def __str__(self) -> str:
        return self.storage.origin + self.key if hasattr(self, "storage") else super().__str__()

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return url_in, (self.storage, self.key, self.signature)

    def __deepcopy__(self, memo: Any) -> Url:
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Url) and self.__reduce__() == other.__reduce__()

    def __hash__(self) -> int:
        return hash(self.key)

    def __truediv__(self, name: Any) -> Url:
        name = quote(os.fspath(name), errors="surrogateescape") if self.storage.is_web else os.fspath(name)
        return url_in(self.storage, posixpath.normpath(f"{self.key}/{name}").rstrip("/"), self.signature)

    @property
    def parent(self) -> Url:
        return url_in(self.storage, self.key.rpartition("/")[0], self.signature)

    def with_name(self, name: str) -> Url:
        return self.parent / name

    def with_suffix(self, suffix: str) -> Url:
        return self.with_name(Path(self.name).with_suffix(suffix).name)

    def absolute(self) -> Url:
        return self

    expanduser = absolute


@held_in_pickles
def url_in(storage: Storage, key: str, signature: int = 0) -> Url:
    _let_torchio_keep_urls()
    url = Url(storage.origin + (unquote(key, errors="surrogateescape") if storage.is_web else key))
    url.storage, url.key, url.signature = storage, key, signature
    return url


def is_url(text: str) -> bool:
    return "://" in text and _URL.match(text) is not None


def was_a_url(path: Path) -> bool:
    """Tell whether a plain path was made from a URL's text."""
    return _AFTER_PATHLIB.match(str(path)) is not None


def absolute_name(path: Path | str) -> str:
    """Return a file's name in a form that does not depend on the working folder."""
    return str(path) if is_url(str(path)) else os.path.abspath(path)


def as_path(path: str | os.PathLike[str]) -> Path:
    """Return `Path(path)`, but keep a `Url`."""
    return path if isinstance(path, Path) else Path(path)


class Places:
    """Turns the paths and URLs of one dataset into `Path` objects."""

    def __init__(self, options: Any = None) -> None:
        """`options` go to each storage of the first kind that is met. S3's would mean nothing to a web server."""
        if not isinstance(options, Mapping | None):
            message = f"storage_options must be a dict of fsspec's options, not a {type(options).__name__}."
            raise error_like(ArgumentError, TypeError, message)
        self._options = dict(options or {})
        self.storages: dict[str, Storage] = {}
        self._numbers: dict[tuple[str, Signature], int] = {}

    def at(self, root: Path, name: str | os.PathLike[str]) -> Path:
        """Return what a URL or a path names. A relative path starts at `root`."""
        if isinstance(name, Url):
            return name
        text = _AFTER_PATHLIB.sub(r"\1://", os.fspath(name))
        if is_url(text):
            return Path(text[7:]) if text.startswith("file://") else self._url(text)
        return Path(text) if isinstance(root, Url) and os.path.isabs(text) else root / text

    def _url(self, text: str) -> Url:
        match = _URL.match(text)
        assert match is not None
        protocol, login, key, query = match["protocol"].lower(), match["login"] or "", match["key"], ""
        if is_web := protocol in ("http", "https"):
            key, _, query = key.partition("#")[0].partition("?")
            key, query = (quote(part, safe="%/:=&?@!$'()*+,;[]") for part in (key, query))
        is_secret = is_web or ":" in login  # Azure has its container's name there.
        origin = f"{protocol}://{'' if is_secret else login}{match['host']}"
        if origin not in self.storages:
            first = next(iter(self.storages.values()), None)
            has_options = first is None or first.protocol == protocol or (first.is_web and is_web)
            self.storages[origin] = Storage(origin, Access(self._options if has_options else {}))
        storage, signature = self.storages[origin], Signature(login * is_secret, query)
        assert storage.access is not None
        if any(signature) and (origin, signature) not in self._numbers:
            self._numbers[origin, signature] = len(storage.access.signatures)
            storage.access.signatures.append(signature)
        return url_in(storage, key.rstrip("/"), self._numbers.get((origin, signature), 0))


@functools.cache
def _let_torchio_keep_urls() -> None:
    """When TorchIO copies or crops an image, it makes a plain `Path` of its path, and looks for that on the disk."""
    parse = vars(tio.Image)["_parse_single_path"]  # It is a static method in TorchIO 0.20.

    def parse_unless_url(image: tio.Image, path: Any, **options: Any) -> Any:
        return path if isinstance(path, Url) else parse.__get__(image)(path, **options)

    tio.Image._parse_single_path = parse_unless_url
