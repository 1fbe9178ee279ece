"""Carry out a request to stop even while the env hangs."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable
from typing import Any, Self

import psutil

# How long an env may keep a run waiting once that is asked to stop: a little over the grace that a rollout gets.
HUNG_SECONDS = 6.0
CLOSING_SECONDS = 3.0
# Compiled code can sit out an interruption, and Python code can swallow it.
DEAF_SECONDS = 4.0
SECONDS_BETWEEN_LOOKS = 0.1


class Stopped(Exception):
    """Leaves `learn` between two rollouts, or a play, when the run is asked to stop."""


class Watchdog:
    """Once `should_stop` says so, it raises KeyboardInterrupt in the main thread: at once, or after `protect` only if
    the wait lasts. The processes that were started under it then end with it.

    :param give_up: Called from another thread if the interruption has no effect, after the work is saved.
    """

    def __init__(self, should_stop: Callable[[], bool], give_up: Callable[[], None]) -> None:
        self.should_stop, self._give_up = should_stop, give_up
        self.has_fired = self._is_firing = False
        self._patience = 0.0
        self._save: Callable[[], None] = lambda: None
        self._waiting_since: float | None = time.monotonic()
        self._done, self._exits = threading.Event(), contextlib.ExitStack()
        self._others: set[psutil.Process] = set()
        self._started: set[psutil.Process] = set()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other receives signals
            self._others = _descendants()
            self._handler = signal.signal(signal.SIGINT, self._handle) or signal.SIG_DFL
            self._exits.callback(signal.signal, signal.SIGINT, self._handler)
            thread = threading.Thread(target=self._watch, daemon=True)
            thread.start()
            self._exits.callback(thread.join)
        return self

    def __exit__(self, *_: object) -> None:
        self.pause()
        self._done.set()
        self._exits.close()
        if self.has_fired:
            self._end_processes()

    def protect(self, save: Callable[[], None]) -> None:
        """There is work to lose from now on. `save` must not call the env."""
        self._patience, self._save = HUNG_SECONDS, save

    def pause(self) -> None:
        """For work that ends by itself, such as an update or a save."""
        self._waiting_since = None

    def resume(self) -> None:
        self._waiting_since = time.monotonic()

    def _watch(self) -> None:
        while not self.should_stop():
            if self._done.wait(SECONDS_BETWEEN_LOOKS):
                return
        asked_at, interrupted, fired_at = time.monotonic(), None, 0.0
        while not self._done.wait(SECONDS_BETWEEN_LOOKS):
            since, now = self._waiting_since, time.monotonic()
            if since is None:
                continue
            if since != interrupted and now - max(since, asked_at) > self._patience:
                interrupted, fired_at, self._patience = since, now, CLOSING_SECONDS
                self._interrupt()
            elif since == interrupted and now - fired_at > DEAF_SECONDS:
                try:
                    self._save()
                finally:
                    self._end_processes()
                    self._give_up()
                return

    def _interrupt(self) -> None:
        self._started |= _descendants() - self._others  # now, as closing an env may orphan its children's children
        self.has_fired = self._is_firing = True
        if hasattr(signal, "pthread_kill"):  # it also ends a system call that is under way
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        else:
            signal.raise_signal(signal.SIGINT)

    def _handle(self, number: int, frame: Any) -> None:
        is_own, self._is_firing = self._is_firing, False
        if is_own and self._waiting_since is not None:
            raise KeyboardInterrupt
        if not is_own and callable(self._handler):
            self._handler(number, frame)

    def _end_processes(self) -> None:
        for process in self._started | (_descendants() - self._others):
            with contextlib.suppress(psutil.Error):
                process.kill()


def _descendants() -> set[psutil.Process]:
    return set(psutil.Process().children(recursive=True))
