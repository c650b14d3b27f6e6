"""The cache of compiled kernels, which all ranks and workers of a job fill at once."""

import os
import runpy

import numpy as np
import pytest
from numba.core.caching import IndexDataCacheFile

SOURCE = """
from patchq.transforms.kernels.compiling import compiled

@compiled
def total(values):
    return values[0] + values[1]
"""
DTYPES = (np.int16, np.float32)


@pytest.fixture
def new_kernel(tmp_path):
    """Each call gives the kernel as a new process would find it."""
    (tmp_path / "kernels.py").write_text(SOURCE)
    return lambda: runpy.run_path(str(tmp_path / "kernels.py"), run_name=__name__)["total"]


def results(kernel):
    return [kernel(np.array([3, 4], dtype)) for dtype in DTYPES]


def test_dtypes_that_are_saved_at_once_keep_their_own_code(new_kernel, monkeypatch):
    with monkeypatch.context() as patch:  # Each finds no index, as when the other has yet to write it.
        patch.setattr(IndexDataCacheFile, "_load_index", lambda self: {})
        assert results(new_kernel()) == [7, 7]
    assert results(kernel := new_kernel()) == [7, 7] and sum(kernel.stats.cache_hits.values()) == 2


def test_a_failed_save_only_costs_compiling_again(new_kernel, monkeypatch):
    def full(*paths):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    assert results(new_kernel()) == results(kernel := new_kernel()) == [7, 7] and not kernel.stats.cache_hits


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_damaged_files_are_replaced(new_kernel, tmp_path, pattern):
    results(new_kernel())
    files = list(tmp_path.rglob(pattern))
    assert len(files) == 2
    for file in files:
        file.write_bytes(file.read_bytes()[:40])
    assert results(new_kernel()) == results(kernel := new_kernel()) == [7, 7]
    assert sum(kernel.stats.cache_hits.values()) == 2
