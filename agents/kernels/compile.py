"""Compile kernels with Numba, once per machine."""

import contextlib
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

# Numba notices an edit only in a kernel's own file, though kernels call into one another's.
_SOURCES = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first use. The result is cached beside the source or, failing that, in the user's cache folder."""
    function.__qualname__ += f"_{_SOURCES.hexdigest()[:8]}"
    compiled = numba.njit(function, nogil=True, error_model="numpy", no_cfunc_wrapper=True)
    with contextlib.suppress(RuntimeError):  # nowhere is writable, so each process compiles for itself
        compiled.enable_caching()
    return compiled


def routine(function: Callable[..., Any]) -> Any:
    """A function that only kernels call. It is compiled and cached as part of them."""
    return numba.njit(function, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
