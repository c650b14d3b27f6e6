"""Everything that differs between Linux, macOS and Windows. No other module asks which system it is on."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import platform
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl
    import resource

HAS_WORKERS = sys.platform != "win32"
"""Whether this system can have workers. They need process groups, and sockets that carry open files."""
NO_WORKERS = (
    "patchq cannot start workers on Windows, so num_workers has no effect. The results are the same, and this process "
    "makes them. Pass num_workers=0, or run under WSL to have workers."
)
CAN_PREFETCH_FILES = hasattr(os, "posix_fadvise")

_LOCK_IS_HELD = PermissionError if sys.platform == "win32" else BlockingIOError
_PR_SET_PDEATHSIG = 1
_F_SETSIG = 10
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MFD_CLOEXEC = 1
_RWF_NOWAIT = 8


# The machine


def physical_memory() -> int:
    """Return the machine's memory in bytes."""
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # A MEMORYSTATUSEX: its own size first, and then the total.
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return int(status[1])
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def room_under_ulimit() -> int:
    """Return the bytes that `ulimit -v` and `ulimit -d` leave to this process."""
    room = sys.maxsize
    if sys.platform == "linux":
        for kind, column in ((resource.RLIMIT_AS, 0), (resource.RLIMIT_DATA, 5)):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                used = int(Path("/proc/self/statm").read_text().split()[column]) * resource.getpagesize()
                room = min(room, max(0, limit - used))
    return room


def usable_cores() -> int:
    """Return the number of cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def node_name() -> str:
    """Return a name that processes share if they see each other's locks. Containers on one Linux node share it."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return platform.node()


# Files


def change_time(stat: os.stat_result) -> int:
    """Return when a file last changed, in nanoseconds. On Windows, `st_ctime` is when the file was made."""
    return max(stat.st_mtime_ns, stat.st_ctime_ns) if sys.platform == "win32" else stat.st_ctime_ns


def link_or_copy(file: Path, link: Path) -> None:
    """Make `file` readable at `link`. On Windows only an administrator may make a symbolic link."""
    if sys.platform == "win32":
        shutil.copyfile(file, link)
    else:
        link.symlink_to(file.absolute())


def open_lock(path: Path) -> int:
    """Open a lock file, making it if need be, and return its descriptor."""
    return os.open(path, os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0), 0o600)


def give_to_group(descriptor: int, group: int) -> None:
    """Let a group read and write an open file. On Windows a file has its folder's permissions already."""
    if sys.platform != "win32":
        os.fchown(descriptor, -1, group)
        os.fchmod(descriptor, 0o660)


def try_to_lock(descriptor: int) -> bool:
    """Lock an open file without waiting. Return False if another process has the lock."""
    try:
        if sys.platform == "win32":
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except _LOCK_IS_HELD:
        return False
    return True


def shared_lock(folder: Path) -> int | None:
    """Return a descriptor that holds a shared lock on a folder, or None where a folder cannot be locked."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError), contextlib.ExitStack() as unless_held:
            unless_held.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            unless_held.pop_all()
            return descriptor
    return None


def unlock(descriptor: int, owner: int) -> None:
    """Close a `shared_lock`. In its `owner` process, also take the lock from the forks that have inherited it."""
    if sys.platform != "win32" and os.getpid() == owner:
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


def has_shared_lock(folder: Path) -> bool:
    """Tell whether any process holds a `shared_lock` on a folder."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        return not try_to_lock(descriptor)
    return False


def remove_lock(path: Path, descriptor: int) -> None:
    """Remove and close a lock file. It is removed while it is held, except on Windows, which does not allow that."""
    steps: list[Callable[[], None]] = [path.unlink, lambda: os.close(descriptor)]
    for step in reversed(steps) if sys.platform == "win32" else steps:
        with contextlib.suppress(OSError):
            step()


def is_in_use(error: OSError, path: Path) -> bool:
    """Tell whether a file could not be replaced or removed only because it is mapped, which Windows forbids."""
    return sys.platform == "win32" and isinstance(error, PermissionError) and os.access(path, os.W_OK)


def prefetch_file(descriptor: int, offset: int, length: int) -> None:
    """Ask the system to read a part of a file into memory. Call it only if `CAN_PREFETCH_FILES`."""
    os.posix_fadvise(descriptor, offset, length, os.POSIX_FADV_WILLNEED)


def is_in_memory(descriptor: int, offset: int) -> bool:
    """Tell whether a file's byte is known to be in the page cache."""
    byte = ctypes.c_char()
    into, read = (ctypes.c_size_t * 2)(ctypes.addressof(byte), 1), _from_libc("preadv2")
    return read is not None and read(descriptor, into, 1, ctypes.c_int64(offset), _RWF_NOWAIT) == 1


@functools.cache
def _from_libc(name: str) -> Any:
    """Return a function of the C library, or None. conda's Python is built for old systems, and has fewer in `os`."""
    return getattr(ctypes.CDLL(None), name, None)


def anonymous_file(label: str) -> int:
    """Return the descriptor of a new file that has no name: in memory, or else in the temporary folder."""
    create = _from_libc("memfd_create")
    descriptor: int = -1 if create is None else create(label.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        descriptor, name = tempfile.mkstemp(prefix=label)
        os.unlink(name)
    return descriptor


# Processes


def at_fork(**callbacks: Callable[[], object]) -> None:
    """Call `os.register_at_fork`, on the systems that can fork."""
    if sys.platform != "win32":
        os.register_at_fork(**callbacks)


def end_with_parent() -> None:
    """Have Linux kill this process when its parent ends. That works even while a stuck extension holds the GIL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))


def run_in_background() -> None:
    """Keep this process's share of the cores, but never let it take a core from the trainer by waking up."""
    with contextlib.suppress(OSError):
        if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def lead_a_group() -> None:
    """Put this process and all that it starts in a process group. On Linux the group ends when this process does."""
    os.setpgid(0, 0)
    if sys.platform != "linux":
        return
    # When one end of a pipe closes, the kernel signals the other end's owner. Only this process holds the ends.
    ends = list(os.pipe())
    with contextlib.suppress(OSError):
        for end in ends:
            fcntl.fcntl(end, fcntl.F_SETOWN, -os.getpid())
            fcntl.fcntl(end, _F_SETSIG, int(signal.SIGKILL))
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)

    def close_ends() -> None:
        while ends:
            os.close(ends.pop())

    at_fork(after_in_child=close_ends)


def reuse_freed_memory(up_to: int) -> None:
    """Have glibc keep freed allocations of up to this many bytes for the next ones, and give larger ones back."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(_M_MMAP_THRESHOLD, up_to)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * up_to)
