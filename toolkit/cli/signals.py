"""Turn Ctrl-C and a request to terminate into an orderly stop."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

# A launcher such as `uv run` passes on the Ctrl-C that the terminal has sent already.
SECONDS_FOR_AN_ECHO = 0.25


class StopSignals:
    """The first signal asks to stop. A second Ctrl-C raises KeyboardInterrupt, once."""

    def __init__(self) -> None:
        self._first: tuple[int, float] | None = None
        self._has_raised = False

    @property
    def exit_status(self) -> int:
        return 128 + (self._first[0] if self._first else signal.SIGINT)

    @contextlib.contextmanager
    def caught(self) -> Iterator[Callable[[], bool]]:
        numbers = [
            getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)
        ]
        with contextlib.ExitStack() as stack:
            for number in numbers if threading.current_thread() is threading.main_thread() else ():
                if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:  # nohup keeps its meaning
                    stack.callback(signal.signal, number, signal.signal(number, self._handle) or signal.SIG_DFL)
            yield lambda: self._first is not None

    def _handle(self, number: int, frame: Any) -> None:
        if self._first is None:
            self._first = number, time.monotonic()
        elif (
            number == signal.SIGINT and not self._has_raised and time.monotonic() > self._first[1] + SECONDS_FOR_AN_ECHO
        ):
            self._has_raised = True
            raise KeyboardInterrupt
