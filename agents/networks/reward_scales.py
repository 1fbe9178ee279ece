"""A replay's rewards in units that suit a critic, whatever the task's own."""

import math
from typing import NamedTuple

import numpy as np
import torch

from recall_rl.base.units import FEWEST_ROWS, LASTING_EPISODES, NARROW, believable


class _Sizes(NamedTuple):
    """Of some rewards that were not 0."""

    second: float = 0.0
    largest: float = 0.0
    squares: float = 0.0  # their sum, the largest left out
    logs: float = 0.0
    number: float = 0.0

    def added(self, size: float) -> "_Sizes":
        other, largest = sorted((size, self.largest))
        sums = self.squares + other * other, self.logs + math.log(size), self.number + 1
        return _Sizes(max(self.second, other), largest, *sums)

    @property
    def unit(self) -> float:
        return (self.squares / (self.number - 1)) ** 0.5 if self.number > 1 else self.largest or 1.0

    def scaled(self, rewards: np.ndarray) -> np.ndarray:
        return believable(rewards, self[:2]) / np.float32(self.unit)


class RewardScale:
    """Rewards over the root mean square of those that were not 0, the largest left out.

    So a sparse task's prize and a dense task's usual reward are both about 1. Where all recent rewards have long been
    far below the geometric mean of those before, the units have changed, and each of the two sets has a scale of its
    own. One reward of the old size undoes that.
    """

    def __init__(self) -> None:
        self.restart(np.zeros(0))

    def restart(self, rewards: np.ndarray) -> None:
        """Forget all but these."""
        self._all = self._before = self._recent = _Sizes()
        self._episodes = 0.0  # among the recent
        self.observe(rewards)

    def observe(self, rewards: np.ndarray, episodes: int = 0) -> None:
        """Each reward once, as it comes, with the number of episodes that end."""
        self._episodes += episodes
        for size in filter(None, map(abs, rewards.tolist())):
            self._all = self._all.added(size)
            if math.log(NARROW * size) * self._before.number < self._before.logs:
                self._recent = self._recent.added(size)
            else:
                self._before, self._recent, self._episodes = self._all, _Sizes(), 0

    def __call__(self, rewards: np.ndarray) -> np.ndarray:
        before, recent = self._before, self._recent
        if min(self._episodes, recent.number) < LASTING_EPISODES and recent.number < max(before.number, FEWEST_ROWS):
            return self._all.scaled(rewards)
        return np.where(np.abs(rewards) > recent.largest, before.scaled(rewards), recent.scaled(rewards))

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {"sizes": torch.tensor([*self._all, *self._before, *self._recent, self._episodes], dtype=torch.float64)}

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        self._all, self._before, self._recent = map(_Sizes._make, state["sizes"][:-1].reshape(3, -1).tolist())
        self._episodes = state["sizes"][-1].item()
