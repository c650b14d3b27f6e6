"""Compile a kernel with Numba, and keep the code in a cache that many processes can fill at once."""

from __future__ import annotations

import contextlib
import gc
import hashlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.extending import intrinsic

F = TypeVar("F", bound=Callable[..., Any])

# No other fast-math flag: `resolve` relies on comparisons with NaN being false.
_OPTIONS = {"error_model": "numpy", "fastmath": {"contract"}, "no_cfunc_wrapper": True}


def compiled(function: F) -> F:
    """Compile `function` for each signature on first use."""
    kernel = numba.njit(nogil=True, **_OPTIONS)(function)
    kernel.compile = _paused_collector()(kernel.compile)
    with contextlib.suppress(RuntimeError):  # Neither the package's folder nor the user's cache can be written.
        kernel._cache = _SharedCache(function)
    return cast(F, kernel)


def helper(function: F) -> F:
    """Compile a function that only kernels call. It needs no wrapper for Python, and no cache of its own."""
    return cast(F, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


@contextlib.contextmanager
def _paused_collector() -> Iterator[None]:
    """Numba makes many objects, and each full collection would walk through all of torch's too."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _prefetch(_: Any, array_type: Any, index_type: Any) -> tuple[Any, Any]:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        first = context.make_array(array_type)(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(first, [arguments[1]]), ir.IntType(8).as_pointer())
        number = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [address.type, number, number, number])
        to_read, into_every_cache, as_data = number(0), number(3), number(1)
        hint = builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind)
        builder.call(hint, [address, to_read, into_every_cache, as_data])

    return numba.void(array_type, index_type), generate


prefetch: Any = intrinsic(_prefetch)
"""In a kernel, `prefetch(array, index)` asks the processor to fetch that element, without waiting for it."""


class _SharedCache(FunctionCache):  # type: ignore[misc]
    """A Numba cache that gives each signature its own files, and treats any failure as a miss.

    Numba numbers a function's files through one index that has no lock. Two processes that compile for different dtypes
    can take the same number, and one dtype then runs the other's code.
    """

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            self._switch_to(signature, context.codegen())
            return super().load_overload(signature, context)
        except Exception:
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with contextlib.suppress(Exception):
            self._switch_to(signature, result.codegen)
            self._cache_file.flush()  # Saving reads the index first, and it may be the damaged file.
            super().save_overload(signature, result)

    def _switch_to(self, signature: Any, codegen: Any) -> None:
        stamp = self._impl.locator.get_source_stamp()
        digest = hashlib.sha256(repr((self._index_key(signature, codegen), stamp, numba.__version__)).encode())
        name = f"{self._impl.filename_base}.{digest.hexdigest()[:24]}"
        self._cache_file = IndexDataCacheFile(self.cache_path, name, stamp)
