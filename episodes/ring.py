"""A first-in, first-out table whose memory follows what it holds."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

# Arrays with one first axis, by name.
Columns: TypeAlias = dict[str, np.ndarray]

# Spare rows after growing, as a share of the rows held.
SLACK = 1 / 32


class Ring:
    """Rows keep the position that they were pushed at; positions `head` to `tail - 1` are held.

    No view of a column may outlive a method, because columns are resized in place.
    """

    def __init__(self, limit: int | None = None) -> None:
        self.head = 0
        self.tail = 0
        self._limit = limit  # no spare rows are allocated beyond this many
        self._columns: Columns = {}
        self._size = 0
        self._origin = 0  # position p lies in slot (p - origin) % size

    def __len__(self) -> int:
        return self.tail - self.head

    def __contains__(self, name: str) -> bool:
        return name in self._columns

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self._columns.values())

    def layout(self) -> Columns:
        """Each column with no rows: its shape and dtype."""
        return {name: np.array(column[:0]) for name, column in self._columns.items()}

    def add_column(self, name: str, row: np.ndarray) -> None:
        """Give every row this value under a new name."""
        self._columns[name] = np.full((self._size, *row.shape), row)

    def push(self, rows: Columns) -> None:
        """Append rows to every column. The first push sets the columns."""
        if not self._columns:
            self._columns = {name: np.zeros((0, *array.shape[1:]), array.dtype) for name, array in rows.items()}
        count = len(next(iter(rows.values())))
        if not count:
            return
        if len(self) + count > self._size:
            self._grow(len(self) + count)
        slot = (self.tail - self._origin) % self._size
        fits = self._size - slot
        for name, column in self._columns.items():
            if count <= fits:
                column[slot : slot + count] = rows[name]
            else:
                column[slot : self._size], column[: count - fits] = rows[name][:fits], rows[name][fits:]
        self.tail += count

    def slots(self, positions: np.ndarray) -> np.ndarray:
        """Where these positions lie until the next change, for `take`."""
        return (positions - self._origin) % self._size

    def take(self, name: str, slots: np.ndarray) -> np.ndarray:
        return self._columns[name].take(slots, axis=0)

    def put(self, name: str, slots: np.ndarray, rows: np.ndarray) -> None:
        self._columns[name][slots] = rows

    def item(self, name: str, position: int) -> Any:
        return self._columns[name].item((position - self._origin) % self._size)

    def read(self, name: str, start: int | None = None, stop: int | None = None) -> np.ndarray:
        """A copy of consecutive rows; of all by default."""
        start, stop = self.head if start is None else start, self.tail if stop is None else stop
        return np.concatenate(self._segments(name, start, stop))

    def search(self, name: str, values: np.ndarray) -> np.ndarray:
        """For each value, the last position at which an ascending column does not exceed it."""
        first, second = self._segments(name, self.head, self.tail)
        return self.head - 1 + first.searchsorted(values, "right") + second.searchsorted(values, "right")

    def release(self) -> None:
        """Give memory back, if enough rows have gone to pay for the copy."""
        if len(self) * (1 + 3 * SLACK) < self._size:
            self.hold(**self.state_dict())

    def state_dict(self) -> dict[str, Any]:
        return {"head": self.head, "columns": {name: self.read(name) for name in self._columns}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.hold({name: np.array(array, order="C") for name, array in state["columns"].items()}, int(state["head"]))

    def hold(self, columns: Columns, head: int) -> None:
        """Take these very arrays, in place of all else."""
        if len(sizes := {len(column) for column in columns.values()}) > 1:
            raise ValueError(f"The saved columns {list(columns)} differ in length")
        self.head = self._origin = head
        self._columns, self._size = columns, max(sizes, default=0)
        self.tail = self.head + self._size

    def _segments(self, name: str, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        slot = (start - self._origin) % max(self._size, 1)
        column, end = self._columns[name], slot + stop - start
        return column[slot : min(end, self._size)], column[: max(end - self._size, 0)]

    def _grow(self, rows: int) -> None:
        size = rows + int(rows * SLACK)
        if self._limit is not None:
            size = max(rows, min(size, self._limit))
        # Resizing in place lets the allocator remap a large column's pages, where a copy would need its memory twice.
        for name, column in self._columns.items():
            if not column.flags.owndata:  # as after unpickling
                column = self._columns[name] = column.copy()
            column.resize((size, *column.shape[1:]), refcheck=False)
        slot = (self.head - self._origin) % max(self._size, 1)
        if slot + len(self) > self._size:  # the rows wrap round, so the older ones move up to the new end
            moved = slot + size - self._size
            for column in self._columns.values():
                flat, width = column.reshape(-1), column[0].size  # NumPy moves overlaps without a copy only in 1-D
                flat[moved * width :] = flat[slot * width : self._size * width]
            slot = moved
        self._origin, self._size = self.head - slot, size
