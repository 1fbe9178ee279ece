"""progress.csv and the TensorBoard events. Unlike SB3's writers, these carry on where a resumed run does."""

import time
from numbers import Real
from typing import Any

from stable_baselines3.common.logger import KVWriter
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto import event_pb2, summary_pb2

from recall_rl.runs.folder import RunFolder, write_text
from recall_rl.runs.progress import STEPS, csv_text, read_progress

_protos: Any = event_pb2, summary_pb2  # their classes are made at run time


class RunLog(KVWriter):
    def __init__(self, folder: RunFolder, steps: int) -> None:
        """What was logged after `steps` is dropped: that part of the run is about to happen again."""
        self._path = folder.progress
        rows = (
            [row for row in read_progress(self._path) if row[STEPS] <= steps] if steps and self._path.exists() else []
        )
        self._columns = list(dict.fromkeys([STEPS, *(name for row in rows for name in row)]))
        self._rewrite(rows)
        # Not through SB3 and torch: they need the tensorboard package, which imports TensorFlow if it finds it.
        folder.tensorboard.mkdir(exist_ok=True)
        sessions = len(list(folder.tensorboard.iterdir()))
        self._events = EventsWriter(str(folder.tensorboard.absolute() / "events"), f".{sessions:04}")
        self._add_event(steps + 1, session_log=_protos[0].SessionLog(status=_protos[0].SessionLog.START))

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        row = {name: float(value) for name, value in key_values.items() if isinstance(value, Real)} | {STEPS: step}
        if new := [name for name in row if name not in self._columns]:
            self._columns += new
            self._rewrite(read_progress(self._path))
        with open(self._path, "a", encoding="utf-8", newline="") as file:
            file.write(csv_text([[row.get(name) for name in self._columns]]))
        shown = [name for name in row if "tensorboard" not in key_excluded.get(name, ("tensorboard",))]
        values = [_protos[1].Summary.Value(tag=name, simple_value=row[name]) for name in shown]
        self._add_event(step, summary=_protos[1].Summary(value=values))

    def close(self) -> None:
        self._events.close()

    def _rewrite(self, rows: list[dict[str, float]]) -> None:
        write_text(self._path, csv_text([self._columns, *([row.get(name) for name in self._columns] for row in rows)]))

    def _add_event(self, step: int, **content: Any) -> None:
        self._events.write_event(_protos[0].Event(wall_time=time.time(), step=step, **content))
        self._events.flush()
