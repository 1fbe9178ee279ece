"""Turn Ctrl-C and a request to terminate into an orderly stop."""

import contextlib
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from recall_rl.runs.console.output import notice
from recall_rl.runs.watchdog import Watchdog

# A launcher such as `uv run` passes on the Ctrl-C that the terminal has sent already.
SECONDS_FOR_AN_ECHO = 0.25
_NUMBERS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]
_in_forks: list[Callable[[], object]] = []


class StopSignals:
    """The first signal asks to stop. A second Ctrl-C raises KeyboardInterrupt, once."""

    def __init__(self) -> None:
        self.number: int | None = None  # of the first signal
        self._handled_at: float | None = None
        self._has_raised = False

    @property
    def exit_status(self) -> int:
        return 128 + (self.number or signal.SIGINT)

    @contextlib.contextmanager
    def caught(self) -> Iterator[Callable[[], bool]]:
        """Gives a function that says whether to stop, from any thread."""
        if threading.current_thread() is not threading.main_thread():
            yield lambda: False
            return
        # Python runs no handler while the main thread is in compiled code, but it does write to this socket.
        ear, mouth = socket.socketpair()
        ear.setblocking(False)
        mouth.setblocking(False)
        with ear, mouth, contextlib.ExitStack() as stack:
            # nohup keeps its meaning
            numbers = [one for one in _NUMBERS if one == signal.SIGINT or signal.getsignal(one) != signal.SIG_IGN]
            before = {number: signal.signal(number, self._handle) or signal.SIG_DFL for number in numbers}
            for number, handler in before.items():
                stack.callback(signal.signal, number, handler)
            stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(mouth.fileno(), warn_on_full_buffer=False))

            def leave() -> None:
                """A process that an env forks can be terminated as usual, and its signals are not the run's."""
                signal.set_wakeup_fd(-1)
                for number in before.keys() - {signal.SIGINT}:
                    signal.signal(number, before[number])

            def should_stop() -> bool:
                with contextlib.suppress(OSError):
                    heard = [number for number in ear.recv(256) if number in before]
                    self.number = self.number or next(iter(heard), None)
                return self.number is not None

            _in_forks.append(leave)
            stack.callback(_in_forks.remove, leave)
            yield should_stop

    def exit(self) -> None:
        """End the process from any thread."""
        notice("The env does not respond, so this process ends without closing it.")
        os._exit(self.exit_status)

    def _handle(self, number: int, frame: Any) -> None:
        self.number, now = self.number or number, time.monotonic()
        if self._handled_at is None:
            self._handled_at = now
        elif number == signal.SIGINT and not self._has_raised and now > self._handled_at + SECONDS_FOR_AN_ECHO:
            self._has_raised = True
            raise KeyboardInterrupt


@contextlib.contextmanager
def stoppable() -> Iterator[None]:
    """For a command with nothing to save: a signal ends it at once, with its envs closed and its games gone.

    The KeyboardInterrupt holds the exit status.
    """
    signals = StopSignals()
    try:
        with signals.caught() as should_stop, Watchdog(should_stop, signals.exit):
            yield
    except KeyboardInterrupt:
        raise KeyboardInterrupt(signals.exit_status) from None


def _after_fork() -> None:
    while _in_forks:
        _in_forks.pop()()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
