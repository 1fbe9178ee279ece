"""Sums between the workers of one machine, through memory that they share. Gloo's wait for its threads."""

import os
import platform
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

# The others must see a worker's values before they see its count rise. Other CPUs keep no such order by themselves.
IS_POSSIBLE = platform.machine().lower() in ("x86_64", "amd64")
HEADER, SLOT = 128, 2**19  # bytes: a worker's count of its turns, and its values. More take several turns.
# Waking a core that has gone idle takes longer than a sum does, so a worker waits this long before it sleeps.
SECONDS_AWAKE, SECONDS_ASLEEP = 0.01, 0.001


def put_up(path: Path, count: int) -> None:
    path.write_bytes(bytes(count * (HEADER + 2 * SLOT)))


class Board:
    """Each worker has two slots, which it fills by turns. So it never overwrites one that another is still reading."""

    def __init__(self, path: Path, rank: int, check: Callable[[], None]) -> None:
        """`check` raises if the others will never come."""
        rows = np.asarray(np.memmap(path, np.uint8)).reshape(-1, HEADER + 2 * SLOT)
        self._turns, self._slots = rows[:, :8].view(np.int64)[:, 0], np.split(rows[:, HEADER:], 2, axis=1)
        self._rank, self._check = rank, check

    def add_up(self, values: np.ndarray) -> None:
        """In place, and in the order of the ranks, so that all get the same bits."""
        size = SLOT // values.itemsize
        for first in range(0, len(values), size):
            own, turn = values[first : first + size], int(self._turns[self._rank]) + 1
            slots = self._slots[turn % 2][:, : own.nbytes].view(own.dtype)
            slots[self._rank] = own
            self._turns[self._rank], began = turn, time.perf_counter()
            while self._turns.min() < turn:
                if hasattr(os, "sched_yield") and time.perf_counter() < began + SECONDS_AWAKE:
                    os.sched_yield()
                else:
                    self._check()
                    time.sleep(SECONDS_ASLEEP)
            np.add.reduce(slots, out=own)
