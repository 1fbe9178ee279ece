"""Cores and threads."""

import contextlib
import os
from functools import cache

from threadpoolctl import ThreadpoolController


def count_cpus() -> int:
    """Those that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def blas_threads(count: int | None) -> contextlib.AbstractContextManager[object]:
    """Limits NumPy's. After a matrix product they spin for a while, on cores that other processes need."""
    return _thread_pools().limit(limits=count, user_api="blas")


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()
