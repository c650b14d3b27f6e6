"""Tell a fault that may pass from one that will not, and put either into words. Each library has its own errors."""

from __future__ import annotations

import errno
import ssl
from collections.abc import Iterator

from patchq.core.errors import PatchqError, SubjectError, causes_of, error_like
from patchq.data.files.remote.storage import Storage
from patchq.data.files.remote.urls import Url

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LASTING = (TypeError, ValueError, LookupError, AttributeError, ImportError, NotImplementedError)


def may_pass(error: BaseException) -> bool:
    return isinstance(error, Exception) and not isinstance(error, PatchqError) and _kind_of(error) is ConnectionError


def failure(url: Url, error: BaseException) -> SubjectError:
    """Return the error for a request that is given up. It holds no secret."""
    kind, cause = _kind_of(error), cause_of(url.storage, error)
    if kind is FileNotFoundError:
        message = f"{url} does not exist. Correct the path, restore it, or drop the subject."
    elif kind is PermissionError:
        message = (
            f"Access to {url} was refused ({cause}). Check the credentials in storage_options or the environment, and "
            'that they have not expired. For a public bucket, pass storage_options={"anon": True}.'
        )
    elif kind is ConnectionError:
        message = f"{url} could not be read in several tries ({cause}). Check the address and the network."
    elif _is_disk_full(error):
        message = f"{url} does not fit in the temporary folder ({cause}). Set TMPDIR to a larger disk."
    else:
        message = f"{url} cannot be read ({cause}). Check the URL and storage_options."
    return error_like(SubjectError, kind, message)


def unusable(storage: Storage, error: BaseException) -> SubjectError:
    return SubjectError(
        f"{storage.origin} cannot be opened ({cause_of(storage, error)}). Check it and storage_options."
    )


def cause_of(storage: Storage, error: BaseException) -> str:
    error = _unwrapped(error)
    return storage.censored(f"{type(error).__name__}: {error}")


def _unwrapped(error: BaseException) -> BaseException:
    """fsspec reports some faults of a web server as a missing file, with the truth as the cause."""
    return error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error


def _kind_of(error: BaseException) -> type[OSError]:
    """Return `ConnectionError` for a fault that may pass, and else the nearest built-in error."""
    if (status := next(_statuses(error), None)) is not None:
        kinds = {401: PermissionError, 403: PermissionError, 404: FileNotFoundError, 410: FileNotFoundError}
        is_passing = status in (408, 429) or (status >= 500 and status != 501) or isinstance(error, TimeoutError)
        otherwise = PermissionError if isinstance(error, PermissionError) else OSError
        return ConnectionError if is_passing else kinds.get(status, otherwise)
    error = _unwrapped(error)
    if isinstance(error, PermissionError) or "Credential" in type(error).__name__:
        return PermissionError
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return FileNotFoundError
    is_untrusted = any(isinstance(one, ssl.SSLCertVerificationError) for one in causes_of(error))
    return OSError if is_untrusted or _is_disk_full(error) or isinstance(error, _LASTING) else ConnectionError


def _is_disk_full(error: BaseException) -> bool:
    return any(getattr(one, "errno", None) in _NO_SPACE for one in causes_of(error))


def _statuses(error: BaseException) -> Iterator[int]:
    """Yield the HTTP statuses of failure in an error and its causes, from aiohttp, botocore, gcsfs or Azure."""
    for one in causes_of(error):
        response = getattr(one, "response", None)
        of_botocore = response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(response, dict) else None
        statuses = (of_botocore, *(vars(one).get(name) for name in ("status", "code", "status_code")))
        yield from (status for status in statuses if isinstance(status, int) and 400 <= status < 600)
