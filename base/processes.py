"""What all kinds of worker process have in common."""

import contextlib
import os
import signal


def count_cpus() -> int:
    """Those that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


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
