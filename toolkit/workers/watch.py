"""Tell every worker, whatever it is doing, that the run is asked to stop or has lost a worker."""

import contextlib
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import NamedTuple, Self

from recall_rl.runs.console.output import describe_error
from recall_rl.workers.board import Board
from recall_rl.workers.group import Group
from recall_rl.workers.sites import Site

# Once the run has ended, how long a worker that has nothing to save, or that waits for another, may take to notice.
LINGERING_SECONDS = 8.0
EXPLAINING_SECONDS = 15.0


class WorkerLost(RuntimeError):
    """A worker has died or raised an error, which ends the run on all of them."""


class Ending(NamedTuple):
    text: str  # empty if a worker was interrupted
    trace: str = ""

    def error(self) -> BaseException:
        if not self.text:
            return KeyboardInterrupt()
        error = WorkerLost(self.text)
        error.__cause__ = RuntimeError(f"In that worker:\n{self.trace}") if self.trace else None
        return error


def report(text: str) -> None:
    """For a process that is about to end with no caller to tell."""
    with contextlib.suppress(OSError):
        print(f"error: {text.rstrip('.')}. --resume continues the run.", file=sys.stderr, flush=True)


class Watch:
    """Inside it, this process is one of the run's workers. A thread passes news through the store, where the first
    ending to be written is the one that all report.
    """

    def __init__(self, site: Site, is_signalled: Callable[[], bool]) -> None:
        """Waits until all the workers are there."""
        self.site, self._is_signalled = site, is_signalled
        self.ending: Ending | None = None
        self.is_asked = self._is_suspicious = False
        self._ended, self._closed = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        site.rendezvous(self._check_before_start)
        board = Board(site.board, site.rank, self.check) if site.board else None
        self.group = Group(site.store, site.rank, site.count, site.host, self._explain, board)

    def __enter__(self) -> Self:
        self._thread.start()
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            self.group.connect()
            on_failure.pop_all()
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        """Leaves none of the others waiting."""
        try:
            if isinstance(error, KeyboardInterrupt):
                self.check()  # the interruption may only have woken this worker
            if error is not None:
                self.announce(error)
        finally:
            self.group.close()
            self.close()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def should_stop(self) -> bool:
        return self._is_signalled() or self.is_asked or self.ending is not None

    def check(self) -> None:
        if self.ending is not None:
            raise self.ending.error()

    def _check_before_start(self) -> None:
        if self._is_signalled():
            raise KeyboardInterrupt
        if dead := self.site.find_dead(False):
            self.ending = Ending(dead)
            self.check()

    def announce(self, error: BaseException) -> None:
        """This worker is leaving because of it."""
        if isinstance(error, KeyboardInterrupt):
            self._end(Ending(""))
        else:
            text = f"{self.site.name(self.site.rank)} failed: {describe_error(error)}"
            self._end(Ending(text, "".join(traceback.format_exception(error))))

    def _explain(self, error: RuntimeError) -> BaseException:
        """A connection has broken, perhaps to a worker that only left because of another."""
        self._is_suspicious = True
        if not self._closed.is_set() and not self._ended.wait(EXPLAINING_SECONDS):
            advice = "If the machines have several networks, name one in GLOO_SOCKET_IFNAME."
            self._end(Ending(f"{self.site.name(self.site.rank)} lost its connection: {error}. {advice}"))
        return (self.ending or Ending(str(error))).error()

    def _run(self) -> None:
        while self.ending is None:
            if self._closed.wait(self.site.seconds_between_looks):
                return
            try:
                self._look()
            except RuntimeError:  # torch.distributed's errors are all of this kind
                self.ending = self.ending or Ending(f"{self.site.name(0)} is gone: its store does not answer")
                self._ended.set()
        self._see_out()

    def _look(self) -> None:
        store = self.site.store
        self.is_asked = self._spread("stop", self.is_asked, self._is_signalled())
        if dead := self.site.find_dead(self._spread("broken", False, self._is_suspicious)):
            self._end(Ending(dead))
        elif store.check(["ending"]):
            self._end(Ending(""))  # which gives way to the one that is there

    def _spread(self, key: str, is_known: bool, is_seen_here: bool) -> bool:
        if is_seen_here and not is_known:
            self.site.store.set(key, "")
        return is_known or self.site.store.check([key])

    def _end(self, ending: Ending) -> None:
        if self.ending is None:
            with contextlib.suppress(RuntimeError):
                ending = Ending(*json.loads(self.site.store.compare_set("ending", "", json.dumps(ending))))
            self.ending = self.ending or ending
            self._ended.set()

    def _see_out(self) -> None:
        """Nothing interrupts a wait in Gloo but the end of the other side, or of this process."""
        self.site.release()
        since = time.monotonic()
        while not self._closed.wait(self.site.seconds_between_looks):
            if self.site.rank == 0 and not self.group.is_waiting:  # it may be saving
                since = time.monotonic()
            elif time.monotonic() - since > LINGERING_SECONDS:
                if self.ending and self.ending.text and self.site.is_heard():
                    report(self.ending.text)
                self.site.close()
                os._exit(1)
