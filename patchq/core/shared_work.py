"""Let the ranks of a job begin a piece of work together, and end it together. It needs no process group."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from patchq.core.errors import ArgumentError
from patchq.core.group import full_key, live_rank_and_size
from patchq.core.launchers import rank_and_size

_TO_BEGIN, _TO_END = timedelta(minutes=10), timedelta(days=20)

_calls = itertools.count()


@contextlib.contextmanager
def sharing_work(description: str, caller: str) -> Iterator[None]:
    """Refuse ranks whose work differs, since a part of it would be left undone. After the block, wait for all ranks.

    Without the wait, a rank that reports a failure would make torchrun end the others in the middle of their work.
    """
    rank, size = rank_and_size()
    if size == 1 or (store := _store()) is None:
        yield
        return
    call, digest = next(_calls), hashlib.sha256(description.encode(errors="replace")).hexdigest()
    began, ended = ([full_key(f"work/{call}/{what}/{one}") for one in range(size)] for what in ("began", "ended"))
    store.set(began[rank], digest)
    try:
        store.wait(began, _TO_BEGIN)
    except RuntimeError as error:
        raise ArgumentError(f"The ranks share the cases, and one has not called {caller}. Call it on all.") from error
    if any(store.get(key).decode() != digest for key in began):
        raise ArgumentError(f"The ranks gave {caller} different cases. Give each rank the same lists, to be shared.")
    yield
    with contextlib.suppress(RuntimeError):  # If rank 0 holds the store, it may have seen all end, and left.
        store.set(ended[rank], "")
        store.wait(ended, _TO_END)


def _store() -> Any:
    """Return the store of the process group, or else torchrun's own. Other launchers have none."""
    if live_rank_and_size() is not None:
        return dist.distributed_c10d._get_default_store()
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))  # type: ignore[attr-defined]
    return None
