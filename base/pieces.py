"""Sequences of different lengths, packed with no padding."""

import numpy as np


class Pieces:
    """Rows run step by step: every piece's first step, then the second step of those that have one, and so on.

    Pieces are sorted longest first, so those alive at step t are the first `sizes[t]`.
    """

    def __init__(self, lengths: np.ndarray) -> None:
        self._previous_rows: np.ndarray | None = None
        self.order = np.argsort(-lengths, kind="stable")  # the caller's index of each sorted piece
        self.count, self.longest = len(lengths), int(lengths[self.order[0]])
        self.sizes = self.count - np.bincount(lengths).cumsum()[:-1]
        self.steps = np.repeat(np.arange(self.longest), self.sizes)  # each row's step within its piece
        self.owners = np.arange(len(self.steps)) - (self.sizes.cumsum() - self.sizes)[self.steps]  # and its piece

    def indices(self, firsts: np.ndarray) -> np.ndarray:
        """Where each row lies in an array in which the caller's pieces begin at `firsts`."""
        return firsts[self.order][self.owners] + self.steps

    def previous_rows(self) -> np.ndarray:
        """For each row after the first `count`, the row one step earlier."""
        if self._previous_rows is None:
            self._previous_rows = np.arange(self.count, len(self.steps)) - self.sizes[self.steps[self.count :] - 1]
        return self._previous_rows

    def padded_rows(self) -> np.ndarray:
        """Where each row lies in a flattened [count, longest] array."""
        return self.owners * self.longest + self.steps

    def pad(self, rows: np.ndarray) -> np.ndarray:
        """[rows, ...] as a flattened [count, longest, ...] array, with zeros after each piece."""
        padded = np.zeros((self.count * self.longest, *rows.shape[1:]), rows.dtype)
        padded[self.padded_rows()] = rows
        return padded
