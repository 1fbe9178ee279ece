"""Sums through shared memory."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from recall_rl.workers.board import SLOT, Board, put_up


def test_all_workers_get_the_same_sums_of_any_size_and_type(tmp_path):
    put_up(tmp_path / "board", 3)
    rng = np.random.default_rng(0)
    shapes = [(1, "i8"), (0, "f4"), (SLOT // 4, "f4"), (SLOT // 4 + 1, "f8"), (7, "f4")] * 3
    messages = [(100 * rng.standard_normal((3, size))).astype(kind) for size, kind in shapes]
    expected = [rows[0] + rows[1] + rows[2] for rows in messages]

    def work(rank):
        board = Board(tmp_path / "board", rank, lambda: None)
        for rows in messages:
            board.add_up(rows[rank])

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(work, range(3)))
    for rows, total in zip(messages, expected, strict=True):
        np.testing.assert_array_equal(rows, [total] * 3)


def test_a_worker_does_not_wait_for_one_that_is_lost(tmp_path):
    def check():
        raise RuntimeError("Worker 1 died")

    put_up(tmp_path / "board", 2)
    with pytest.raises(RuntimeError, match="died"):
        Board(tmp_path / "board", 0, check).add_up(np.ones(3))
