"""What games print: kept for error messages and the run folder, and watched for errors in their scripts."""

import contextlib
import logging
import os
import re
import threading
import time
from collections import deque
from pathlib import Path

QUOTED_LINES, QUOTED_CHARACTERS = 20, 800
KEPT_LINES = 5000  # a log file holds at most twice as many
# Godot plays on after either.
_ERROR = re.compile(r"SCRIPT ERROR|ERROR: .*non-existent resource at: .*\.(gd|t?scn)\b")
_CONTROLS = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0a-\x1f\x7f-\x9f]")


class GameLog:
    """The last lines of all of an env's games. They also go to the logger `recall_rl.ENGINE` at the DEBUG level."""

    def __init__(self, engine: str, warns: bool = True) -> None:
        self._warns = warns
        self._logger = logging.getLogger(f"recall_rl.{engine}")
        self._lines: deque[str] = deque(maxlen=KEPT_LINES)
        self._path: Path | None = None
        self._room = 0  # lines that the file still takes
        self._lock = threading.Lock()
        self.errors = 0

    def keep_in(self, path: str | os.PathLike[str]) -> None:
        """Write what has been printed to this file, and go on doing so."""
        with self._lock:
            self._path, self._room = Path(path).absolute(), 0
            self._write()

    def add(self, line: str) -> None:
        self._logger.debug("%s", line)
        with self._lock:
            self._lines.append(line)
            self._write()

    def add_error(self, error: str) -> None:
        with self._lock:
            self.errors = count = self.errors + 1
        if count == 1 and self._warns:
            self._logger.warning("The game has an error: %s", error)

    def report(self) -> None:
        """When the games have stopped."""
        if self.errors > 1:
            where = f" The end of its output is in {self._path}." if self._path else ""
            self._logger.warning("The game had %s more script errors after the first.%s", f"{self.errors - 1:,}", where)
        self.errors = 0

    def _write(self) -> None:
        if self._path is None:
            return
        mode, lines = ("a", [self._lines[-1]]) if self._room else ("w", self._lines)
        self._room = self._room - 1 if self._room else KEPT_LINES
        # A full disk must not stop the reading, or the game would block.
        with contextlib.suppress(OSError), open(self._path, mode, encoding="utf-8") as file:
            file.writelines(f"{line}\n" for line in lines)


class GameOutput:
    """One game's. Godot prints "SCRIPT ERROR: what" and then "at: function (file:line)", and plays on."""

    def __init__(self, log: GameLog, pid: int) -> None:
        self._log, self._pid = log, pid
        self._last: deque[str] = deque(maxlen=QUOTED_LINES)
        self._unplaced = ""  # an error whose place is still to come
        self.first_error = ""
        self.failing_since: float | None = None  # the time of the first error since this was cleared

    def add(self, data: bytes) -> None:
        if not (line := _CONTROLS.sub("", data.decode(errors="replace")).rstrip()):
            return
        self._last.append(line)
        self._log.add(f"[{self._pid}] {line}")
        if self._unplaced:
            error = f"{self._unplaced} {line.strip()}" if line.lstrip().startswith("at:") else self._unplaced
            self.first_error, self.failing_since = self.first_error or error, self.failing_since or time.monotonic()
            self._log.add_error(error)
        self._unplaced = line if _ERROR.match(line) else ""

    def quote(self) -> str:
        """For the end of an error message."""
        last = "\n".join(self._last.copy())[-QUOTED_CHARACTERS:]
        first = f" Its first error: {self.first_error:.300}." if self.first_error else ""
        return f"{first} Its last output:\n{last}" if last else ""
