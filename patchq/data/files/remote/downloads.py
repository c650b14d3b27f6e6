"""Copy an image from its storage to a temporary folder, so that it is read and checked as any file is."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import shutil
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextvars import ContextVar
from pathlib import Path
from typing import TypeGuard

from patchq.core.context import holding
from patchq.core.errors import SubjectError, error_like, renaming
from patchq.data.files.members import members
from patchq.data.files.remote import scratch, versions
from patchq.data.files.remote.client import client_of
from patchq.data.files.remote.urls import Url
from patchq.data.files.remote.versions import Look
from patchq.data.files.stores.arrays import is_remote_zarr

_MOST_CHANGES = 3


class Download:
    """One image on its way. Its version is asked for at once, and its bytes after `start`."""

    def __init__(self, url: Url) -> None:
        self.url, self._look, self._process = url, versions.begin_look(url), os.getpid()
        self._copy: tuple[Path, Future[Look]] | None = None

    @property
    def has_failed(self) -> bool:
        steps = [self._look] if self._copy is None else [self._look, self._copy[1]]
        return any(step.done() and (step.cancelled() or step.exception() is not None) for step in steps)

    @property
    def size(self) -> int | None:
        """The bytes to download, or None if they are not known yet, or if it has failed."""
        if not self._look.done() or self.has_failed:
            return None
        return sum(entry.size or 0 for entry in self._look.result().objects.values())

    def look(self) -> Look:
        """Return the objects' versions. After `file`, they are those that it holds."""
        return self._look.result()

    def start(self) -> None:
        if self._copy is None:
            look, folder = self.look(), scratch.new_folder()
            self._copy = folder, client_of(self.url).begin(_unless_given_up(self.url, look, folder))

    def file(self) -> Path:
        """Wait for the whole copy, and return its path. It has the URL's name."""
        self.start()
        assert self._copy is not None
        folder, copied = self._copy
        if copied.result().objects != self.look().objects:
            versions.forget()
        self._look = copied
        return folder / self.url.name

    def close(self, *, waits: bool = True) -> None:
        """Stop the download and remove its copy. Unless it `waits`, another thread removes it."""
        if self._process == os.getpid():
            self._look.cancel()
            if self._copy is not None:
                self._copy[1].cancel()
                remove = functools.partial(shutil.rmtree, self._copy[0], ignore_errors=True)
                remove() if waits else client_of(self.url).soon(remove)


async def _unless_given_up(url: Url, look: Look, top: Path) -> Look:
    try:
        return await _copied(url, look, top)
    except BaseException:  # It may have written another file since `close` removed the folder.
        shutil.rmtree(top, ignore_errors=True)
        raise


async def _copied(url: Url, look: Look, top: Path) -> Look:
    """Download an image's objects until they have the same versions afterwards as before. Return those versions."""
    client, folder = client_of(url), top / url.name if look.folder == url else top
    for _ in range(_MOST_CHANGES):
        folder.mkdir(exist_ok=True)
        tasks = [
            asyncio.ensure_future(client.download(look.folder / name, folder / Path(name).name, entry.size))
            for name, entry in look.objects.items()
        ]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        before, look = look, await versions.look_at(url)
        if look.objects == before.objects:
            return look
        for file in folder.iterdir():
            file.unlink()
    raise SubjectError(f"{url} changed each time that it was downloaded. Run again when nothing writes to it.")


_at_hand: ContextVar[Mapping[Url, Download]] = ContextVar("downloads", default={})  # noqa: B039


def using(downloads: Mapping[Url, Download]) -> contextlib.AbstractContextManager[None]:
    """Take these URLs from these downloads in a block."""
    return holding(_at_hand, {**_at_hand.get(), **downloads})


@contextlib.contextmanager
def _download_of(url: Url) -> Iterator[Download]:
    if url in _at_hand.get():
        yield _at_hand.get()[url]
    else:
        with contextlib.closing(Download(url)) as download, using({url: download}):
            yield download


def is_downloaded(path: Path) -> TypeGuard[Url]:
    """Tell whether a path is read from a copy. A Zarr store stays where it is, since it is read in pieces."""
    return isinstance(path, Url) and not is_remote_zarr(path)


def look_of(url: Url) -> Look:
    with _download_of(url) as download:
        return download.look()


@contextlib.contextmanager
def on_disk(path: Path) -> Iterator[Path]:
    """Yield a path that can be opened. For a URL it is a copy, and messages name the URL in its place."""
    if not is_downloaded(path):
        yield path
        return
    with _download_of(path) as download, renaming(str((file := download.file()).parent), str(path.parent)):
        for member in members(file):  # A header from a storage must not lead to a file of this machine.
            if file.parent not in Path(os.path.abspath(member)).parents or not member.exists():
                message = (
                    f"{path} has its voxels in {member.name}, which was not downloaded. Save the image as one "
                    "file, or as a .mhd or .nhdr beside a .raw of the same name."
                )
                raise error_like(SubjectError, FileNotFoundError, message)
        yield file
