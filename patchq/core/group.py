"""Leave notes for the other ranks of a live process group, in the group's store. Nothing here waits for a rank."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from patchq.core import system
from patchq.core.launchers import rank_and_size

_inherited: Any = None
"""In a forked process, its parent's group. The connection to that group's store is the parent's too."""


def live_rank_and_size() -> tuple[int, int] | None:
    """Return this process's rank and the number of ranks, if it is in a process group with others."""
    if _group() in (None, _inherited) or dist.get_world_size() == 1:
        return None
    return dist.get_rank(), dist.get_world_size()


def collectives_so_far() -> int | None:
    """Return how many collective operations the group has begun, or None if its backend does not count them.

    Every rank takes part in each of them, so the number is a clock that the ranks share.
    """
    with contextlib.suppress(RuntimeError, AttributeError):
        return int(_group()._get_sequence_number_for_group())
    return None


def first_note(key: str, text: str) -> str:
    """Store `text` unless a rank has stored a text under `key` already. Return the text that was first."""
    with _store() as store:
        return str(store.compare_set(full_key(key), "", text).decode())
    return text


def add_note(key: str, text: str) -> None:
    """Add this rank's text to those under `key`. It replaces an earlier text of this rank."""
    with _store() as store:
        store.append(full_key(key), f"{dist.get_rank()} {text}\n")


def all_notes(key: str) -> list[str] | None:
    """Return each rank's text under `key`, or None if a rank has not added one yet."""
    with _store() as store:
        lines = store.compare_set(full_key(key), "", "\n").decode().splitlines()  # `get` would wait for the key.
        texts = dict(line.split(" ", 1) for line in lines if line)
        if len(texts) == dist.get_world_size():
            return [texts[str(rank)] for rank in range(len(texts))]
    return None


@contextlib.contextmanager
def _store() -> Iterator[Any]:
    """Yield the group's store. If rank 0 held it and has ended, the block ends early."""
    with contextlib.suppress(RuntimeError):
        yield dist.distributed_c10d._get_default_store()


def full_key(key: str) -> str:
    """Return the key in the store, which torchrun may keep from one attempt to the next."""
    return f"patchq/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{rank_and_size()[1]}/{key}"


def _group() -> Any:
    return dist.group.WORLD if dist.is_available() and dist.is_initialized() else None


system.at_fork(after_in_child=lambda: globals().update(_inherited=_group()))
