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
from recall_rl.runs.files.progress import SPEED, STEPS, Rows, csv_text, write_table

_protos: Any = event_pb2, summary_pb2  # their classes are made at run time


class RunLog(KVWriter):
    def __init__(self, folder: RunFolder, steps: int, speed: Callable[[], float | None]) -> None:
        """What was logged after `steps` is dropped: that part of the run is about to happen again.

        :param speed: In place of SB3's steps per second, which count the compiling.
        """
        self._path = folder.progress
        self._rows = [row for row in _earlier_rows(folder) if row[STEPS] <= steps] if steps else []
        self._columns = list(dict.fromkeys([STEPS, *(name for row in self._rows for name in row)]))
        self._is_behind = False  # whether progress.csv lacks rows
        self._speed = speed
        self._rewrite()
        # Not through SB3 and torch: they need the tensorboard package, which imports TensorFlow if it finds it.
        folder.tensorboard.mkdir(exist_ok=True)
        sessions = len(list(folder.tensorboard.iterdir()))
        self._events = EventsWriter(str(folder.tensorboard.absolute() / "events"), f".{sessions:04}")
        self._add_event(steps + 1, session_log=_protos[0].SessionLog(status=_protos[0].SessionLog.START))

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        row = {name: float(value) for name, value in key_values.items() if isinstance(value, Real)} | {STEPS: step}
        if speed := self._speed():
            row[SPEED] = round(speed, 1)
        self._rows.append(row)
        new = [name for name in row if name not in self._columns]
        self._columns += new
        if new or self._is_behind or not self._append(row):
            self._rewrite()
        shown = [name for name in row if "tensorboard" not in key_excluded.get(name, ("tensorboard",))]
        values = [_protos[1].Summary.Value(tag=name, simple_value=row[name]) for name in shown]
        self._add_event(step, summary=_protos[1].Summary(value=values))

    def close(self) -> None:
        self._events.close()
        if self._is_behind:
            self._rewrite()

    def _append(self, row: dict[str, float]) -> bool:
        try:
            with open(self._path, "a", encoding="utf-8", newline="") as file:
                file.write(csv_text([[row.get(name) for name in self._columns]]))
        except PermissionError:
            return False
        return True

    def _rewrite(self) -> None:
        self._is_behind = True
        table: list[list[Any]] = [self._columns, *([row.get(name) for name in self._columns] for row in self._rows)]
        with contextlib.suppress(PermissionError):  # the stand-in is open too, and the rows wait here
            self._is_behind = write_table(self._path, table) != self._path

    def _add_event(self, step: int, **content: Any) -> None:
        self._events.write_event(_protos[0].Event(wall_time=time.time(), step=step, **content))
        self._events.flush()


def _earlier_rows(folder: RunFolder) -> Rows:
    try:
        return folder.read_rows()
    except ValueError as error:  # as a power cut or a spreadsheet leaves it
        kept = shutil.copy(folder.progress, f"{folder.progress}.damaged")
        warnings.warn(f"{error}. It is kept as {kept}, and the log starts again.", stacklevel=1)
        return []
