"""Cores, threads and deaths of processes."""

import contextlib
import os
import signal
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


def cause_of_death(code: int) -> str:
    """From a `Popen`'s return code, to follow the process's name."""
    if code >= 0:
        return f"died with exit code {code}"
    hint = ". The system sends that signal when memory runs out." if code == -signal.SIGKILL else ""
    return f"died of signal {-code} ({signal.strsignal(-code)}){hint}"


def kill_group(leader: int) -> None:
    if hasattr(os, "killpg"):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, signal.SIGKILL)
