"""The one way to start a worker: for envs, for the runs of a sweep, and for a share of one run.

It is a new interpreter: a fork can deadlock once torch or JAX has started threads, and `multiprocessing`'s spawn would
run the user's script again. Its standard input and output are private pipes, so what it prints goes to standard error.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Iterable
from typing import IO, NoReturn

import psutil

CLOSING_SECONDS = 5.0
# The replies' pipe is set aside before any import can print into it.
_PROGRAM = (
    "import os, pkgutil, sys; main, parent, *sys.path[:] = sys.argv[1:]; replies = os.dup(1); os.dup2(2, 1); "
    f"from {__name__} import Parent; parent = Parent(int(parent), replies); pkgutil.resolve_name(main)(parent)"
)


class WorkerError(RuntimeError):
    """A worker died, or an env in it raised an error while it was built, reset or stepped."""


class Worker:
    """The parent's end. The new process calls `main`, given as "module:function", with a `Parent`.

    :param name: For messages. "{pid}" in it is filled in.
    """

    def __init__(self, main: str, name: str, threads: int | str) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, main, str(os.getpid()), *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"OMP_NUM_THREADS": str(threads), "PYTHONUNBUFFERED": "1"},
            # In a group of its own, Ctrl-C does not reach it, and whatever its envs start can be ended with it.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        self._requests, self._replies, self.pid = self._process.stdin, self._process.stdout, self._process.pid
        self.name, self.is_busy = name.format(pid=self.pid), False
        self._is_sending = False

    def send(self, request: bytes) -> None:
        self.is_busy = self._is_sending = True
        try:
            _write(self._requests, request)
            self._is_sending = False
        except OSError:
            raise WorkerError(self.cause_of_death(2) or f"{self.name} stopped answering") from None

    def receive(self) -> bytes:
        if not (reply := _read(self._replies)):
            raise WorkerError(self.cause_of_death(2) or f"{self.name} stopped answering")
        self.is_busy = False
        return reply

    def cause_of_death(self, seconds: float | None = 0) -> str | None:
        """A sentence on how it ended, if it does within `seconds`."""
        try:
            code = self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        if code >= 0:
            return f"{self.name} died with exit code {code}"
        hint = ". The system sends that signal when memory runs out." if code == -signal.SIGKILL else ""
        return f"{self.name} died of signal {-code} ({signal.strsignal(-code)}){hint}"

    def dismiss(self) -> None:
        """Tell it that no more requests will come. Closing would not do: a fork of this process may hold the pipe."""
        with contextlib.suppress(OSError, ValueError), self._requests:
            if not self._is_sending:  # a full pipe would block
                _write(self._requests, b"")

    def kill(self) -> None:
        """With anything that it has left running."""
        if self._process.poll() is None:
            _kill_descendants(self.pid)
        _kill_group(self.pid)
        self._process.kill()
        self._process.wait()
        for pipe in self._requests, self._replies:
            with contextlib.suppress(OSError):
                pipe.close()


def end_workers(workers: Iterable[Worker], seconds: float | None = CLOSING_SECONDS) -> None:
    """Give them that long to exit by themselves, or with None as long as they take."""
    workers, began = list(workers), time.monotonic()
    try:
        for worker in workers:
            worker.cause_of_death(seconds and max(0, began + seconds - time.monotonic()))
    finally:
        for worker in workers:
            worker.kill()


class Parent:
    """The worker's end."""

    def __init__(self, pid: int, replies: int) -> None:
        self.pid, self._process = pid, psutil.Process(pid)  # on Windows, getppid() never changes
        self._requests, self._replies = os.fdopen(os.dup(0), "rb"), os.fdopen(replies, "wb")
        nothing = os.open(os.devnull, os.O_RDWR)
        os.dup2(nothing, 0)
        if hasattr(os, "register_at_fork"):  # or an env's child would keep the pipe open, and hide this one's death
            os.register_at_fork(after_in_child=lambda: os.dup2(nothing, replies))

    def receive(self) -> bytes:
        """Empty once this worker is dismissed, or its parent has died."""
        return _read(self._requests)

    def send(self, reply: bytes) -> None:
        with contextlib.suppress(OSError):  # `receive` will tell
            _write(self._replies, reply)

    def is_alive(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return self._process.is_running() and self._process.status() != psutil.STATUS_ZOMBIE
        return False


def die() -> NoReturn:
    """End this worker at once, from any thread, with all that it has started."""
    _kill_descendants(os.getpid())
    _kill_group(os.getpid())
    os._exit(1)


def _kill_descendants(pid: int) -> None:
    """A game may have left the group, and Windows has no groups to kill."""
    with contextlib.suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.kill()


def _kill_group(leader: int) -> None:
    if hasattr(os, "killpg"):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, signal.SIGKILL)


def _write(pipe: IO[bytes], message: bytes) -> None:
    pickle.dump(message, pipe)  # which tells the reader its length
    pipe.flush()


def _read(pipe: IO[bytes]) -> bytes:
    try:
        return pickle.load(pipe)
    except (EOFError, OSError, ValueError, pickle.UnpicklingError):
        return b""
