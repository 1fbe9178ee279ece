"""A split of an EpisodeBuffer as a torch Dataset."""

from collections.abc import Callable, Sequence
from operator import itemgetter

import numpy as np
from torch.utils.data import Dataset

from recall_rl.base.arrays import map_arrays
from recall_rl.episodes.sequences import Sequences, to_torch


class SequenceDataset(Dataset[Sequences]):
    """`read` gives the batch for some of `windows` [count, 2], each an episode's handle and a first step."""

    def __init__(self, read: Callable[[np.ndarray], Sequences], windows: np.ndarray) -> None:
        self._read, self._windows = read, windows

    def __len__(self) -> int:
        return len(self._windows)

    def __getitem__(self, index: int) -> Sequences:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Sequences]:
        batch = to_torch(self._read(self._windows[list(indices)]), None)
        return [{key: map_arrays(itemgetter(row), part) for key, part in batch.items()} for row in range(len(indices))]
