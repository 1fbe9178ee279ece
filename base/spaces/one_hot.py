"""One-hot encoding, with two tables from which any framework can repeat it as a gather and a comparison."""

from collections.abc import Sequence

import numpy as np

FEW_COLUMNS = 32


class OneHot:
    """Output column k tells whether input column `columns[k]` equals `values[k]`."""

    def __init__(self, counts: Sequence[int] | np.ndarray, first: np.ndarray | int = 0) -> None:
        sizes = np.asarray(counts, np.int64)
        self.columns = np.repeat(np.arange(len(sizes)), sizes)
        self._offsets = np.cumsum(sizes) - sizes - first
        self.values = np.arange(sizes.sum()) - self._offsets[self.columns]

    def __call__(self, categories: np.ndarray) -> np.ndarray:
        """[n, len(counts)] as float32 [n, sum(counts)]. Each category must lie within its range."""
        count, width = len(categories), len(self.columns)
        if width <= FEW_COLUMNS:  # fewer calls, but a comparison for every column
            return (categories.take(self.columns, axis=1) == self.values).astype(np.float32)
        encoded = np.zeros((count, width), np.float32)
        encoded.put(categories.astype(np.int64) + self._offsets + np.arange(0, count * width, width)[:, None], 1)
        return encoded
