"""Keep the imported libraries from slowing the garbage collector and each fork. The tests fork thousands of times."""

import ctypes
import gc
import re
import sys
from pathlib import Path

import psutil

_MADV_COLLAPSE, _HUGE_PAGE = 25, 2 << 20
_GROWTH = 64 << 20
_settled_at = 0


def settle_if_grown():
    """Do nothing unless this process has grown much since the last time, as it does when a library is imported."""
    global _settled_at
    if psutil.Process().memory_info().rss < _settled_at + _GROWTH:
        return
    gc.collect()
    gc.freeze()  # Otherwise each full collection would spend half a second on the libraries.
    if sys.platform == "linux":
        _move_to_huge_pages()
    _settled_at = psutil.Process().memory_info().rss


def _move_to_huge_pages():
    """A fork copies an entry for each page, so this halves its time. A kernel that cannot do it ignores the advice."""
    advise, maps = ctypes.CDLL(None).madvise, Path("/proc/self/maps").read_bytes()
    for start, end in re.findall(rb"^(\w+)-(\w+) rw-p \w+ 00:00 0 *(?:\[heap\])?$", maps, re.MULTILINE):
        for page in range(-(-int(start, 16) // _HUGE_PAGE), int(end, 16) // _HUGE_PAGE):
            advise(ctypes.c_void_p(page * _HUGE_PAGE), ctypes.c_size_t(_HUGE_PAGE), _MADV_COLLAPSE)
