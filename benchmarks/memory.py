"""The memory of a process and its descendants. Linux only."""

import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple

import psutil


class Memory(NamedTuple):
    total: int
    """PSS, and shared memory that no process maps."""
    private: int
    """The same, less files in the page cache, which the system can drop."""


def family(pid: int) -> list[psutil.Process]:
    process = psutil.Process(pid)
    return [process, *process.children(recursive=True)]


def memory_of(pid: int) -> Memory:
    total = files = 0
    slots: dict[int, int] = {}
    for process in family(pid):
        with contextlib.suppress(OSError, KeyError):
            sizes = dict(re.findall(r"(\w+): +(\d+) kB", Path(f"/proc/{process.pid}/smaps_rollup").read_text()))
            total, files = total + 1024 * int(sizes["Pss"]), files + 1024 * int(sizes["Pss_File"])
    # patchq reads and writes its slots without mapping them, so PSS alone would flatter it.
    for process in family(pid):
        with contextlib.suppress(OSError):
            for link in Path(f"/proc/{process.pid}/fd").iterdir():
                with contextlib.suppress(OSError):
                    if "patchq-slots" in os.readlink(link):
                        slots[link.stat().st_ino] = 512 * link.stat().st_blocks
    return Memory(total + sum(slots.values()), total - files + sum(slots.values()))
