"""Cores and threads."""

import contextlib
import os
from functools import cache

from threadpoolctl import ThreadpoolController


def count_cpus() -> int:
    """Those that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def limit_threads(count: int | None) -> contextlib.AbstractContextManager[object]:
    """NumPy's, and those that torch uses for this thread. After a job they spin, on cores that others need."""
    return _thread_pools().limit(limits=count)


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()
