"""Find how much memory this process may use."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

import humanize

from patchq.core import system


def pretty_size(size: float) -> str:
    return humanize.naturalsize(size, binary=True)


@functools.cache
def memory_limit(root: Path = Path("/")) -> int:
    """Return the machine's memory in bytes, or the tightest limit of a control group above this process."""
    limits = [system.physical_memory()]
    with contextlib.suppress(OSError):
        for file in _limit_files(root):
            with contextlib.suppress(OSError, ValueError):  # Absent, or "max".
                limits.append(int(file.read_text()))
    return min(limits)


def memory_for_one_process() -> int:
    """Return the most bytes that this process can still take: `memory_limit`, or what its own `ulimit` leaves."""
    return min(memory_limit(), system.room_under_ulimit())


def _limit_files(root: Path) -> Iterator[Path]:
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            mount, name = root / "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):
            mount, name = root / "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        own = Path(group.lstrip("/"))
        yield from (mount / level / name for level in (own, *own.parents))
