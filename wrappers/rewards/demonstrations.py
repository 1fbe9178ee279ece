"""Demonstrations as a source of training batches."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from recall_rl.episodes.buffer import EpisodeBuffer
from recall_rl.episodes.demos.fit import fit_demos
from recall_rl.episodes.demos.read import Demos
from recall_rl.episodes.sequences import Sequences, read_sequences, tile

# The most steps of an episode that fill a memory before a window that is learned from.
LONGEST_HISTORY = 256


class WithheldDemos(EpisodeBuffer):
    """Stands for the demonstrations in a file that is meant to be shared."""


@contextlib.contextmanager
def withheld(users: Sequence[Any]) -> Iterator[None]:
    """Meanwhile, a checkpoint gets none of these objects' `demos`."""
    with contextlib.ExitStack() as undo:
        for user in users:
            undo.callback(setattr, user, "demos", user.demos)
            user.demos = WithheldDemos()
        yield


class Demonstrations:
    """A private copy that fits the spaces. Every episode is used, whichever split its id falls in."""

    def __init__(self, demos: Demos, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        self.buffer = demos if isinstance(demos, WithheldDemos) else fit_demos(demos, observation_space, action_space)
        self.lengths = self.buffer.store.lengths(np.arange(len(self.buffer))) if len(self.buffer) else np.zeros(0, int)
        self.steps = int(self.lengths.sum())
        self._tiles: dict[int, tuple[np.ndarray, np.ndarray]] = {}  # by length

    def draw(self, length: int, steps: int) -> tuple[np.ndarray, ...]:
        """Episode, first step and size of windows with about so many steps in all. Every step is as likely."""
        if isinstance(self.buffer, WithheldDemos):
            raise ValueError(
                "A run's model.zip leaves out the demonstrations, so it cannot go on learning from them. Resume the "
                "run, load the last file in its checkpoints folder, or pass load() a new cloning= or reward_providers=."
            )
        episodes, starts = self._tiles.get(length) or self._tiles.setdefault(length, tile(self.lengths, length))
        picks = np.random.randint(len(starts), size=-(-steps * len(starts) // self.steps))
        return episodes[picks], starts[picks], np.minimum(self.lengths[episodes[picks]] - starts[picks], length)

    def read(self, episodes: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> Sequences:
        """A batch with `sizes` steps in its rows, each at least 1."""
        return read_sequences(self.buffer.store, episodes, starts, sizes)
