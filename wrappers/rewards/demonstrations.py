"""Demonstrations as a source of training batches."""

import os
from typing import Any

import numpy as np
from gymnasium import spaces

from recall_rl.base.arrays import map_arrays
from recall_rl.episodes.buffer import EpisodeBuffer
from recall_rl.episodes.demos.fit import Demos, fit_demos
from recall_rl.episodes.demos.read import read_demos
from recall_rl.episodes.sequences import read_sequences, tile

# The most steps of an episode that fill a memory before a window that is learned from.
LONGEST_HISTORY = 256


def as_buffer(demos: Demos) -> EpisodeBuffer:
    """A path is read at once, so that a bad file is reported early and a good one is not needed again."""
    if not isinstance(demos, str | os.PathLike | EpisodeBuffer):
        raise ValueError(f"Demonstrations must be a path or an EpisodeBuffer, not {demos!r:.80}")
    return demos if isinstance(demos, EpisodeBuffer) else read_demos(demos)


class Demonstrations:
    """A private copy that fits the spaces. Every episode is used, whichever split its id falls in."""

    def __init__(self, demos: Demos, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        self.buffer = fit_demos(demos, observation_space, action_space)
        self._store = self.buffer._store
        self.lengths = self._store.lengths(np.arange(len(self.buffer)))
        self.steps = int(self.lengths.sum())

    def windows(self, length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Episode, first step and size of the windows that cover every step once."""
        episodes, starts = tile(self.lengths, length)
        return episodes, starts, np.minimum(self.lengths[episodes] - starts, length)

    def read(self, episodes: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> dict[str, Any]:
        """A batch with `sizes` steps in its rows, each at least 1."""
        return shortened(read_sequences(self._store, episodes, starts, int(sizes.max())), sizes)


def shortened(batch: dict[str, Any], sizes: np.ndarray) -> dict[str, Any]:
    """The batch with only the first `sizes` steps of each row unmasked."""
    return batch | {"mask": batch["mask"] & (np.arange(batch["mask"].shape[1]) < sizes[:, None])}


def rows_of(batch: dict[str, Any], rows: np.ndarray) -> dict[str, Any]:
    return {field: map_arrays(lambda array: array[rows], arrays) for field, arrays in batch.items()}
