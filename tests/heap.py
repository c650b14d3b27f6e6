"""Keep the imported libraries from slowing the garbage collector and each fork. The tests fork thousands of times."""

import ctypes
import gc
import re
import sys
from pathlib import Path

_MADV_COLLAPSE, _HUGE_PAGE = 25, 2 << 20
_modules_settled = 0


def settle_after_imports():
    """Do nothing unless a large library has been imported since the last time."""
    global _modules_settled
    if len(sys.modules) < _modules_settled + 200:
        return
    _modules_settled = len(sys.modules)
    gc.collect()
    gc.freeze()  # Otherwise each full collection would spend half a second on the libraries.
    if sys.platform == "linux":
        _move_to_huge_pages()


def _move_to_huge_pages():
    """A fork copies an entry for each page, so this halves its time. A kernel that cannot do it ignores the advice."""
    advise, maps = ctypes.CDLL(None).madvise, Path("/proc/self/maps").read_bytes()
    for start, end in re.findall(rb"^(\w+)-(\w+) rw-p \w+ 00:00 0 *(?:\[heap\])?$", maps, re.MULTILINE):
        for page in range(-(-int(start, 16) // _HUGE_PAGE), int(end, 16) // _HUGE_PAGE):
            advise(ctypes.c_void_p(page * _HUGE_PAGE), ctypes.c_size_t(_HUGE_PAGE), _MADV_COLLAPSE)
