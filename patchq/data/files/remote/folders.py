"""Look for files on a disk or in a storage alike. A storage is asked once for each page of a listing."""

from __future__ import annotations

import contextlib
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path

from patchq.core.context import holding
from patchq.data.files.members import IMAGE_FILE
from patchq.data.files.remote.client import Entry, client_of
from patchq.data.files.remote.urls import Url

_ASKED_SINGLY = 3
"""The names in one folder that are looked up one by one, before the folder is listed."""
_LISTED_SINGLY = 12
"""The folders in one folder that are looked into one by one, before it is listed at all depths."""
_MOST_LISTINGS, _MOST_LISTED = 8, 4000
"""The limits within which repeating the listings in each epoch costs less than asking for each object."""


class Listings:
    """What the storages have told so far, during one call of `load_subjects`."""

    def __init__(self) -> None:
        self._folders: dict[Url, dict[str, Entry] | None] = {}
        """None stands for a folder that the storage does not list."""
        self._sources: dict[Url, tuple[Url, bool]] = {}
        self._sizes: dict[tuple[Url, bool], int] = {}
        self._entries: dict[Url, Entry | None] = {}
        self._asked, self._entered = Counter[Url](), defaultdict[Url, set[str]](set)

    def entry(self, url: Url) -> Entry | None:
        if url not in self._entries:
            self._asked[parent := url.parent] += 1
            self._enter(parent)
            is_listed = url.key and (parent in self._folders or self._asked[parent] > _ASKED_SINGLY)
            with contextlib.suppress(PermissionError):  # A login may allow reading without listing.
                listed = self.listing(parent) if is_listed else None
                may_be_a_folder = url.storage.is_web and not IMAGE_FILE.search(url.name)  # An index need not show it.
                if listed is not None and not (url.name in listed and may_be_a_folder):
                    return listed.get(url.name)
            self._entries[url] = None
            with contextlib.suppress(FileNotFoundError):
                self._entries[url] = (client := client_of(url)).begin(client.entry(url)).result()
        return self._entries[url]

    def listing(self, folder: Url) -> dict[str, Entry] | None:
        self._enter(folder)
        if folder not in self._folders:
            self._list(folder, deep=False)
        return self._folders[folder]

    def keep_for(self, files: Iterable[Path]) -> None:
        """Tell each storage which listings show these files' versions, if they are few and short."""
        sources = defaultdict(set)
        for folder in {file.parent for file in files if isinstance(file, Url)}:
            sources[folder.storage].add(self._sources.get(folder))
        for storage, own in sources.items():
            listed = [source for source in own if source is not None and not storage.is_web]
            if len(own) == len(listed) <= _MOST_LISTINGS and sum(map(self._sizes.__getitem__, listed)) <= _MOST_LISTED:
                storage.listings = sorted((folder.key, deep) for folder, deep in listed)

    def _enter(self, folder: Url) -> None:
        """Note a look into a folder. A dataset may have a folder for each case, which must not each cost a request."""
        while folder.key and folder not in self._folders and not folder.storage.is_web:
            (entered := self._entered[folder.parent]).add(folder.name)
            if len(entered) == _LISTED_SINGLY and (folder.parent, True) not in self._sizes:
                with contextlib.suppress(PermissionError):
                    self._list(folder.parent, deep=True)
            folder = folder.parent

    def _list(self, top: Url, *, deep: bool) -> None:
        self._sizes[top, deep], listed = 0, None
        self._folders.setdefault(top, None)
        with contextlib.suppress(FileNotFoundError):
            listed = (client := client_of(top)).begin(client.listing(top, deep=deep)).result()
        if not listed:
            self._folders[top] = None if top.storage.is_web else {}
            return
        self._sizes[top, deep], folders = len(listed), defaultdict[str, dict[str, Entry]](dict)
        for name, entry in listed.items():
            while name:
                name, _, last = name.rpartition("/")
                folders[name][last], entry = entry, Entry(is_folder=True)
        for name, entries in folders.items():
            self._folders[folder := top / name] = entries
            self._sources[folder] = top, deep


_listings: ContextVar[Listings | None] = ContextVar("listings", default=None)


@contextlib.contextmanager
def remembering() -> Iterator[Listings]:
    """Ask a storage about each folder only once in this block."""
    with holding(_listings, listings := Listings()):
        yield listings


def entry_of(url: Url) -> Entry | None:
    return (_listings.get() or Listings()).entry(url)


def exists(path: Path, *, as_link: bool = False) -> bool:
    """Tell whether a file or a folder exists. With `as_link`, a link to nothing counts too."""
    if isinstance(path, Url):
        return entry_of(path) is not None
    return os.path.lexists(path) if as_link else os.path.exists(path)


def is_folder(path: Path) -> bool:
    return bool((entry := entry_of(path)) and entry.is_folder) if isinstance(path, Url) else os.path.isdir(path)


def is_file(path: Path) -> bool:
    return exists(path) and not is_folder(path)


def size_of(file: Path) -> int:
    """Return a file's bytes, or 0 if its storage does not tell."""
    return ((entry := entry_of(file)) and entry.size) or 0 if isinstance(file, Url) else file.stat().st_size


def names_in(folder: Path) -> list[str]:
    """Return the names in a folder without the hidden ones, in order. A folder that does not exist has none."""
    if not is_folder(folder):
        return []
    names = (_listings.get() or Listings()).listing(folder) or () if isinstance(folder, Url) else os.listdir(folder)
    return sorted(name for name in names if not name.startswith("."))
