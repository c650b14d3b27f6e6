"""The memory of a process and its descendants. Linux only."""

import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple

import psutil


class Memory(NamedTuple):
    total: int
    """The private memory, and the mapped files of the process that maps most."""
    private: int
    """PSS without the files in the page cache, which the system can drop, and shared memory that no process maps."""


def family(pid: int) -> list[psutil.Process]:
    process = psutil.Process(pid)
    return [process, *process.children(recursive=True)]


def memory_of(pid: int) -> Memory:
    private = files = 0
    slots: dict[int, int] = {}
    for process in family(pid):
        with contextlib.suppress(OSError, LookupError):
            sizes = dict(re.findall(r"(\w+): +(\d+) kB", Path(f"/proc/{process.pid}/smaps_rollup").read_text()))
            private += 1024 * (int(sizes["Pss"]) - int(sizes["Pss_File"]))
            # Not their PSS, which would shrink with every other contestant that has the same libraries.
            files = max(
                files, 1024 * int(re.findall(r"RssFile:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0])
            )
    # patchq reads and writes its slots without mapping them, so PSS alone would flatter it.
    for process in family(pid):
        with contextlib.suppress(OSError):
            for link in Path(f"/proc/{process.pid}/fd").iterdir():
                with contextlib.suppress(OSError):
                    if "patchq-slots" in os.readlink(link):
                        slots[link.stat().st_ino] = 512 * link.stat().st_blocks
    private += sum(slots.values())
    return Memory(private + files, private)
