"""Make requests through fsspec, and try again after a fault that may pass.

The requests are coroutines, which run on fsspec's own thread. `begin` starts one from any other thread.
"""

from __future__ import annotations

import asyncio
import functools
import logging
import os
import random
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote

from patchq.core.errors import PatchqError, SubjectError, error_like, without_secrets
from patchq.data.files.remote import faults
from patchq.data.files.remote.storage import Storage
from patchq.data.files.remote.urls import Url

T = TypeVar("T")

STALL = 10.0
"""The seconds without a byte after which a request is made again. Each further try waits twice as long."""
TIME_LIMIT = 60.0
"""The seconds after which no further try begins, once there have been three."""
AT_ONCE = 32
"""The most requests that one process has open to one storage."""

_VERSIONS = ("ETag", "etag", "generation", "Content-MD5", "Digest", "Last-Modified", "mtime", "modify", "created")
_JITTER = random.SystemRandom()  # A draw from the global RNG would change the draws of a transform that is running.


class Entry(NamedTuple):
    """An object or a folder, as its storage describes it. A web server's index tells no size and no version."""

    is_folder: bool
    size: int | None = None
    version: str | None = None

    @classmethod
    def of(cls, info: dict[str, Any]) -> Entry:
        if info["type"] == "directory" or info.get("mimetype") == "text/html":
            return cls(is_folder=True)
        version = next((str(info[name]).strip('"') for name in _VERSIONS if info.get(name)), None)
        return cls(False, info.get("size"), version)


class Client:
    """One process's connection to one storage."""

    def __init__(self, storage: Storage) -> None:
        if (access := storage.access) is None:
            raise SubjectError(
                f"The subjects in {storage.origin} come from a pickle, which never holds storage_options or signed "
                "queries. Call load_subjects again in this process."
            )
        self._storage, self._signatures = storage, access.signatures
        try:
            import fsspec.asyn
            import tenacity

            self._files = _file_system(storage, self._target(storage.origin, 0), dict(access.options))
        except ImportError as error:
            message = f'Reading {storage.origin} needs a library ({error}). Install it: pip install "patchq[remote]"'
            raise error_like(SubjectError, ImportError, message) from None
        except Exception as error:
            raise faults.unusable(storage, error) from None
        self._loop, self._tenacity, self._turns = fsspec.asyn.get_loop(), tenacity, asyncio.Semaphore(AT_ONCE)
        self._has_warned = False

    def begin(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def soon(self, work: Callable[[], object]) -> None:
        self._loop.call_soon_threadsafe(work)

    async def entry(self, url: Url) -> Entry:
        return Entry.of(await self._retried(url, lambda: self._files._info(self._sent(url))))

    async def listing(self, folder: Url, *, deep: bool = False) -> dict[str, Entry]:
        """Return what a folder holds, by the names below it. A `deep` listing has the objects at all depths."""
        sent = self._sent(folder)

        async def infos() -> Any:
            if deep:
                return (await self._files._find(sent, detail=True)).values()
            return await self._files._ls(sent, detail=True)

        # fsspec shows no progress between a listing's pages. The storages' own libraries limit each page's time.
        found, prefix = await self._retried(folder, infos, is_timed=self._storage.is_web), self._stripped(sent)
        listed = {}
        for info in found:
            if (name := info["name"].strip("/")).startswith(prefix) and (name := name[len(prefix) :]):
                is_a_link = self._storage.is_web and ("?" in name or "#" in name or name.startswith("."))
                if not is_a_link and (deep or "/" not in name):
                    listed[unquote(name) if self._storage.is_web else name] = Entry.of(info)
        return listed

    async def read(self, url: Url, start: int | None = None, end: int | None = None) -> bytes:
        """Return a small object, or the bytes of a slice of an object."""
        data: bytes = await self._retried(url, lambda: self._files._cat_file(self._sent(url), start=start, end=end))
        wanted = -start if start is not None and start < 0 else None if end is None else end - (start or 0)
        return data if wanted is None or len(data) <= wanted else data[start:end]  # A web server may send it all.

    async def download(self, url: Url, file: Path, size: int | None) -> None:
        """Write an object to a file. If it does not have this `size`, it may have been cut or replaced."""

        async def get() -> None:
            await self._files._get_file(self._sent(url), str(file))
            if size not in (None, held := os.path.getsize(file)) and (await self.entry(url)).size == size:
                raise ConnectionError(f"{held:,} of its {size:,} bytes arrived")

        await self._retried(url, get, progress=lambda: os.path.exists(file) and os.path.getsize(file))

    async def _retried(
        self,
        url: Url,
        request: Callable[[], Awaitable[T]],
        *,
        is_timed: bool = True,
        progress: Callable[[], object] = bool,
    ) -> T:
        tenacity = self._tenacity
        tries = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(faults.may_pass),
            stop=tenacity.stop_after_delay(TIME_LIMIT) & tenacity.stop_after_attempt(3),
            wait=lambda state: min(0.1 * 2**state.attempt_number, TIME_LIMIT / 6) * _JITTER.uniform(0.5, 1),
            before_sleep=lambda state: self._warn(url, state.outcome.exception()),
            reraise=True,
        )
        try:
            async for one in tries:
                with one:
                    patience = STALL * 2 ** min(2, one.retry_state.attempt_number - 1)
                    async with self._turns:
                        return await (_unless_stalled(request(), progress, patience) if is_timed else request())
        except PatchqError:
            raise
        except Exception as error:
            failure = faults.failure(url, error)
        raise failure  # Outside the handler, so that a traceback does not show the library's error and its secrets.

    def _warn(self, url: Url, error: BaseException) -> None:
        if not self._has_warned:
            self._has_warned = True
            cause = faults.cause_of(self._storage, error)
            logging.getLogger("patchq").warning("A request for %s failed (%s). Trying again.", url, cause)

    def _sent(self, url: Url) -> str:
        return self._target(str(url), url.signature)

    def _target(self, address: str, signature: int) -> str:
        login, query = self._signatures[signature]
        return address.replace("://", f"://{login}", 1) + (f"?{query}" if query else "")

    def _stripped(self, sent: str) -> str:
        """Return the text that begins the names in a folder's listing."""
        return f"{self._files._strip_protocol(sent).strip('/')}/"


def client_of(url: Url) -> Client:
    return _client(url.storage, os.getpid())


@functools.cache
def _client(storage: Storage, _process: int) -> Client:
    """A fork makes its own client. It keeps its parent's too, since freeing that would close the parent's sockets."""
    return Client(storage)


def _file_system(storage: Storage, origin: str, options: dict[str, Any]) -> Any:
    from fsspec import get_filesystem_class, url_to_fs
    from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper

    if not get_filesystem_class(storage.protocol).async_impl:
        files = url_to_fs(origin, **options)[0]
        return AsyncFileSystemWrapper(files, asynchronous=True, max_concurrent_tasks=1)
    if storage.is_web:
        logging.getLogger("fsspec.http").addFilter(_censor)
        options = {"encoded": True} | options
    elif storage.protocol in ("s3", "s3a"):
        # botocore's own retries would draw from the global RNG. A download in parts would show no progress.
        settings = {"max_pool_connections": AT_ONCE, "retries": {"total_max_attempts": 1}}
        options = {"max_concurrency": 1} | options | {"config_kwargs": settings | options.get("config_kwargs", {})}
        if not options.keys() & {"session", "profile"}:
            options["session"] = _s3_session()
    return url_to_fs(origin, **options | {"use_listings_cache": False})[0]


def _s3_session() -> Any:
    from aiobotocore.session import AioSession

    (session := AioSession()).register_component("data_loader", _s3_descriptions())
    return session


@functools.cache
def _s3_descriptions() -> Any:
    """botocore takes 0.2 s to read its description of S3. This way, a fork finds it read."""
    from botocore.loaders import create_loader

    return create_loader()


def _censor(record: logging.LogRecord) -> bool:
    record.msg, record.args, record.exc_info = without_secrets(record.getMessage()), (), None
    return True


async def _unless_stalled(request: Awaitable[T], progress: Callable[[], object], patience: float) -> T:
    """Await a request, unless its `progress` stays the same for so many seconds."""
    task, before = asyncio.ensure_future(request), progress()
    try:
        while not (await asyncio.wait([task], timeout=patience))[0]:
            if before == (before := progress()):
                raise TimeoutError(f"nothing arrived for {patience:g} s")
        return task.result()
    finally:
        task.cancel()
