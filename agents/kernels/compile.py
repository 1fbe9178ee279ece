"""Compile kernels with Numba, once per machine."""

import contextlib
import hashlib
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numba
from llvmlite import binding
from numba import types
from numba.core import caching, serialize

Result = TypeVar("Result")
# Numba notices an edit only in a kernel's own file, though kernels call into one another's.
_SOURCES = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))
_OPTIONS = {"error_model": "numpy", "_nrt": False}  # kernels allocate nothing, so they count no references


class _WithChecksum(caching.CompileResultCacheImpl):
    """Numba runs whatever machine code its cache holds, so one bad byte could crash, or change a gradient."""

    def reduce(self, compiled: object) -> tuple[bytes, bytes]:
        content = serialize.dumps(super().reduce(compiled))
        return hashlib.sha256(content).digest(), content

    def rebuild(self, context: object, stored: tuple[bytes, bytes]) -> object:
        digest, content = stored
        return super().rebuild(context, pickle.loads(content)) if hashlib.sha256(content).digest() == digest else None


class _Cache(caching.FunctionCache):
    """It only saves time, so a kernel that cannot be read from it is compiled again."""

    _impl_class = _WithChecksum

    def load_overload(self, signature: object, context: object) -> object:
        try:
            return super().load_overload(signature, context)
        except Exception:  # a damaged pickle can raise anything
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: object, compiled: object) -> None:
        with contextlib.suppress(Exception):  # a full disk, or a damaged index that could not be replaced
            super().save_overload(signature, compiled)


def kernel(function: Callable[..., Result], has_address: bool = False) -> Callable[..., Result]:
    """Compile on first use. The result is cached beside the source or, failing that, in the user's cache folder."""
    function.__qualname__ += f"_{_SOURCES.hexdigest()[:8]}"
    compiled = numba.njit(function, **_OPTIONS, nogil=True, no_cfunc_wrapper=not has_address)
    # Nowhere may be writable, and then each process compiles for itself.
    with contextlib.suppress(RuntimeError):
        compiled._cache = _Cache(function)  # what `enable_caching` does; Numba takes no cache as an argument
    return compiled


def routine(function: Callable[..., Result]) -> Callable[..., Result]:
    """A function that only kernels call. It is compiled and cached as part of them."""
    return numba.njit(function, **_OPTIONS, no_cpython_wrapper=True, no_cfunc_wrapper=True)


class Shared:
    """A large routine of integers. Kernels `call` its one copy, where a `routine` is compiled anew into each of them.

    `link` it before such a kernel first runs.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._kernel: Any = kernel(function, has_address=True)
        self.call = types.ExternalFunction(
            function.__qualname__, types.void(*[types.int64] * function.__code__.co_argcount)
        )

    def link(self) -> None:
        if not binding.address_of_symbol(self.call.symbol):
            compiled = self._kernel.get_compile_result(self.call.sig)
            binding.add_symbol(self.call.symbol, types.CompileResultWAP(compiled).__wrapper_address__())
