"""Find the objects that make up an image, and the version that each has in the present pass."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import os
import re
import time
from concurrent.futures import Future
from typing import NamedTuple

from patchq.core.errors import SubjectError, error_like
from patchq.data.files.members import IMAGE_FILE, extension
from patchq.data.files.remote.client import Entry, client_of
from patchq.data.files.remote.storage import Storage
from patchq.data.files.remote.urls import Url, url_in
from patchq.data.files.stores.arrays import ARRAY_FILE, is_remote_zarr

_PARTNERS = {
    ".hdr": (".img", ".img.gz"),
    ".img": (".hdr", ".hdr.gz"),
    ".mhd": (".raw", ".zraw", ".raw.gz"),
    ".nhdr": (".raw.gz", ".raw"),
}
"""The endings that the other file of a pair may have."""
_TEXTS = (".json", ".csv", ".tsv", ".txt")
_SIGNING = re.compile(
    r"(?i)(x-(amz|goog)-[^=]*|sig|signature|expires|policy|key-pair-id|awsaccesskeyid|googleaccessid|\w*token"
    r"|s[eprstv]|spr|srt|sk[estv]|sk[ot]id)="  # Azure's.
)


class Look(NamedTuple):
    """An image's objects at one time, by their names in `folder`."""

    folder: Url
    objects: dict[str, Entry]
    time: float
    """The monotonic time before the storage was asked."""

    @property
    def digest(self) -> str | None:
        """A text that changes with any of the objects, or None if the storage tells no versions.

        It holds the address too, since a web server's ETag is often only the file's time and size. A query that only
        signs the address is left out, so that a new signature finds the old entries.
        """
        access = self.folder.storage.access
        if access is None or not all(entry.version for entry in self.objects.values()):
            return None
        query = [part for part in access.signatures[self.folder.signature].query.split("&") if not _SIGNING.match(part)]
        facts = str(self.folder), query, sorted((name, *entry[1:]) for name, entry in self.objects.items())
        return hashlib.sha256(ascii(facts).encode()).hexdigest()


class _Sweep(NamedTuple):
    """The result of a storage's `listings`, by key. One request tells the versions of a thousand objects."""

    entries: Future[dict[str, Entry]]
    time: float
    process: int


_sweeps: dict[Storage, _Sweep] = {}


def forget() -> None:
    """Ask the storages again from now on. The trainer calls this before each pass.

    Its workers keep what they know, because the trainer compares the versions that they have used with its own.
    """
    _sweeps.clear()


def begin_look(url: Url) -> Future[Look]:
    sweep = _sweep_of(url)
    if sweep and _is_one_object(url) and _has_worked(sweep) and (entry := sweep.entries.result().get(url.key)):
        (known := Future[Look]()).set_result(Look(url.parent, {url.name: entry}, sweep.time))
        return known
    return client_of(url).begin(look_at(url, sweep))


async def look_at(url: Url, sweep: _Sweep | None = None) -> Look:
    """Ask for an image's objects. Without a `sweep`, each answer is new."""
    client, began = client_of(url), time.monotonic() if sweep is None else sweep.time
    swept: dict[str, Entry] = {}
    with contextlib.suppress(SubjectError):  # Then the object is asked for, so that an error names it.
        swept = {} if sweep is None else await asyncio.shield(asyncio.wrap_future(sweep.entries))

    async def entry(one: Url) -> Entry:
        return swept.get(one.key) or await client.entry(one)

    if is_remote_zarr(url) and url.storage.is_web:  # Each chunk would cost a request, if there is an index at all.
        return Look(url, {"": Entry(is_folder=True)}, began)
    if (is_remote_zarr(url) or not _has_ending(url)) and (objects := await _objects_in(url)):
        return Look(url, objects, began)
    if (own := await entry(url)).is_folder:
        raise error_like(SubjectError, IsADirectoryError, f"{url} is a folder or a web page, with no scan in it.")
    stem, objects = IMAGE_FILE.sub("", url.name), {url.name: own}
    for name in (stem + ending for ending in _PARTNERS.get(extension(url), ())):
        with contextlib.suppress(FileNotFoundError, PermissionError):  # Without the right to list, S3 hides a miss.
            return Look(url.parent, objects | {name: await entry(url.with_name(name))}, began)
    return Look(url.parent, objects, began)


async def _objects_in(folder: Url) -> dict[str, Entry]:
    """Return the objects of a DICOM folder or a Zarr store. Return none for a file, or if there is no listing."""
    client, listed = client_of(folder), dict[str, Entry]()
    with contextlib.suppress(FileNotFoundError):
        listed = await client.listing(folder, deep=is_remote_zarr(folder))
    unsure = [name for name, entry in listed.items() if entry.size is None and not entry.is_folder]
    listed |= zip(unsure, await asyncio.gather(*(client.entry(folder / name) for name in unsure)), strict=True)
    return {name: entry for name, entry in listed.items() if not entry.is_folder}


def _sweep_of(url: Url) -> _Sweep | None:
    if not (storage := url.storage).listings or not _has_ending(url):
        return None
    sweep = _sweeps.get(storage)
    if sweep is None or (sweep.process != os.getpid() and not sweep.entries.done()):  # No thread of a fork awaits it.
        sweep = _sweeps[storage] = _Sweep(client_of(url).begin(_swept(url)), time.monotonic(), os.getpid())
    return sweep


async def _swept(url: Url) -> dict[str, Entry]:
    client, listings = client_of(url), url.storage.listings
    found = await asyncio.gather(*(client.listing(url_in(url.storage, key), deep=deep) for key, deep in listings))
    pairs = zip(listings, found, strict=True)
    return {f"{key}/{name}": entry for (key, _), listed in pairs for name, entry in listed.items()}


def _has_worked(sweep: _Sweep) -> bool:
    return sweep.entries.done() and sweep.entries.exception() is None


def _has_ending(url: Url) -> bool:
    return bool(IMAGE_FILE.search(url.name) or ARRAY_FILE.search(url.name) or extension(url) in _TEXTS)


def _is_one_object(url: Url) -> bool:
    return extension(url) not in _PARTNERS and not is_remote_zarr(url)
