"""One-hot encoding as a gather and a comparison, which any framework can repeat from the same two tables."""

from collections.abc import Sequence

import numpy as np


class OneHot:
    """Output column k tells whether input column `columns[k]` equals `values[k]`."""

    def __init__(self, counts: Sequence[int] | np.ndarray, first: np.ndarray | int = 0) -> None:
        sizes = np.asarray(counts, np.int64)
        self.columns = np.repeat(np.arange(len(sizes)), sizes)
        self.values = np.arange(sizes.sum()) + (first + sizes - np.cumsum(sizes))[self.columns]

    def __call__(self, categories: np.ndarray) -> np.ndarray:
        """[n, len(counts)] as bool [n, sum(counts)]."""
        return categories.take(self.columns, axis=1) == self.values
