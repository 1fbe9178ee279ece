"""progress.csv and the TensorBoard events. Unlike SB3's writers, these carry on where a resumed run does."""

import contextlib
import shutil
import time
import warnings
from collections.abc import Callable
from numbers import Real
from typing import Any

from stable_baselines3.common.logger import KVWriter
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto import event_pb2, summary_pb2

from recall_rl.runs.files.folder import RunFolder
from recall_rl.runs.files.progress import SPEED, STEPS, column_name, csv_text, read_notes, write_table

_protos: Any = event_pb2, summary_pb2  # their classes are made at run time


class RunLog(KVWriter):
    def __init__(self, folder: RunFolder, steps: int, speed: Callable[[], float | None]) -> None:
        """What was logged after `steps` is dropped: that part of the run is about to happen again.

        :param speed: In place of SB3's steps per second, which count the compiling.
        """
        self._folder, self._steps, self._speed = folder, steps, speed
        self._rows: list[dict[str, Any]] = []
        self._columns = [STEPS]
        self._written: tuple[int, int] | None = None  # the file's time and size, while it has all the rows
        self._events: Any = None

    def open(self) -> None:
        """Once the folder is this run's. Another call does nothing."""
        if self._events is not None:
            return
        folder = self._folder
        self._rows = [row for row in _earlier_rows(folder) if row[STEPS] <= self._steps] if self._steps else []
        self._rewrite()
        # Not through SB3 and torch: they need the tensorboard package, which imports TensorFlow if it finds it.
        folder.tensorboard.mkdir(exist_ok=True)
        self._events = EventsWriter(
            str(folder.tensorboard / "events"), f".{len(list(folder.tensorboard.iterdir())):04}"
        )
        self._add_event(self._steps + 1, session_log=_protos[0].SessionLog(status=_protos[0].SessionLog.START))

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        if self._events is None:
            return
        row = {column_name(name): float(value) for name, value in key_values.items() if isinstance(value, Real)}
        row |= {STEPS: step} | ({SPEED: round(speed, 1)} if (speed := self._speed()) else {})
        self._rows.append(row)
        if row.keys() - self._columns or not self._append(row):
            self._rewrite()
        hidden = {column_name(name) for name, outputs in key_excluded.items() if "tensorboard" in outputs}
        values = [_protos[1].Summary.Value(tag=name, simple_value=row[name]) for name in row if name not in hidden]
        self._add_event(step, summary=_protos[1].Summary(value=[one for one in values if one.tag != STEPS]))

    def close(self) -> None:
        if self._events is not None:
            self._events.close()
            if self._written is None:
                self._rewrite()

    def _append(self, row: dict[str, float]) -> bool:
        """Not to a file that somebody else has saved since, perhaps with other columns."""
        with contextlib.suppress(OSError):
            if self._written == self._stamp():
                with open(self._folder.progress, "a", encoding="utf-8", newline="") as file:
                    file.write(csv_text([[row.get(name) for name in self._columns]]))
                self._written = self._stamp()
                return True
        return False

    def _rewrite(self) -> None:
        """With the columns that a user has added to the file."""
        path, self._written = self._folder.progress, None
        with contextlib.suppress(OSError, ValueError):
            notes = read_notes(path)
            self._rows = [row | notes.get(row[STEPS], {}) for row in self._rows]
        self._columns = list(dict.fromkeys([*self._columns, *(name for row in self._rows for name in row)]))
        table: list[list[Any]] = [self._columns, *([row.get(name) for name in self._columns] for row in self._rows)]
        with contextlib.suppress(PermissionError):  # the stand-in is open too, and the rows wait here
            if write_table(path, table) == path:
                self._written = self._stamp()

    def _stamp(self) -> tuple[int, int]:
        status = self._folder.progress.stat()
        return status.st_mtime_ns, status.st_size

    def _add_event(self, step: int, **content: Any) -> None:
        self._events.write_event(_protos[0].Event(wall_time=time.time(), step=step, **content))
        self._events.flush()


def _earlier_rows(folder: RunFolder) -> list[dict[str, Any]]:
    try:
        return folder.read_rows()
    except ValueError as error:  # as a power cut or a spreadsheet leaves it
        kept = shutil.copy(folder.progress, f"{folder.progress}.damaged")
        warnings.warn(f"{error}. It is kept as {kept}, and the log starts again.", stacklevel=1)
        return []
