"""A table whose older rows stay in files, so that it can be larger than memory."""

import os
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np

from recall_rl.episodes.ring import Columns, Ring


class MappedRing(Ring):
    """The rows given to `hold`, which are never written, and after them those pushed since. A slot is a position."""

    def hold(self, columns: Columns, head: int) -> None:
        super().hold(columns, head)
        self._pushed = Ring()
        self._pushed.hold(self.layout(), self.tail)

    @property
    def nbytes(self) -> int:
        return super().nbytes + self._pushed.nbytes

    def add_column(self, name: str, row: np.ndarray) -> None:
        self._columns[name] = np.broadcast_to(row, (self._size, *row.shape))
        self._pushed.add_column(name, row)

    def push(self, rows: Columns) -> None:
        self._pushed.head = max(self._pushed.head, self.head)
        self._pushed.push(rows)
        self.tail = self._pushed.tail

    def slots(self, positions: np.ndarray) -> np.ndarray:
        return positions

    def take(self, name: str, slots: np.ndarray) -> np.ndarray:
        rows = np.asarray(self._columns[name])[np.minimum(slots - self._origin, self._size - 1)]
        # As in any Ring, the slot just past the end gives some row.
        if np.count_nonzero(is_pushed := (slots >= self._origin + self._size) & (slots < self.tail)):
            rows[is_pushed] = self._pushed.take(name, self._pushed.slots(slots[is_pushed]))
        return rows

    def item(self, name: str, position: int) -> Any:
        return self.take(name, np.array([position])).item()

    def release(self) -> None:
        self._pushed.release()

    def _segments(self, name: str, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        edge = self._origin + self._size
        stored = np.asarray(self._columns[name])[start - self._origin : stop - self._origin]
        return stored, self._pushed.read(name, max(start, edge), max(stop, edge))


class MappedFile(np.memmap):
    """Another process, such as a DataLoader's worker, is sent its name. An ordinary pickle holds its values."""


def _sent(array: MappedFile) -> Any:
    if array.filename is None or not os.path.exists(array.filename):
        return np.asarray(array).__reduce__()
    return MappedFile, (array.filename, array.dtype, "r", 0, array.shape)


ForkingPickler.register(MappedFile, _sent)
