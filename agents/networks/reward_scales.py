"""A replay's rewards in units that suit a critic, whatever the task's own."""

import numpy as np
import torch

from recall_rl.base.units import believable


class RewardScale:
    """Rewards over the root mean square of those that were not 0, the largest left out.

    So a sparse task's prize and a dense task's usual reward are both about 1. Give `observe` each reward once, as it
    comes, and scale them when a batch is drawn.
    """

    def __init__(self) -> None:
        self.restart(np.zeros(0))

    def restart(self, rewards: np.ndarray) -> None:
        """Forget all but these."""
        self._second = self._largest = self._squares = self._count = 0.0
        self.observe(rewards)

    def observe(self, rewards: np.ndarray) -> None:
        for size in map(abs, rewards.tolist()):
            if size > self._largest:
                size, self._largest = self._largest, size
            if size:
                self._second = max(self._second, size)
                self._squares, self._count = self._squares + size * size, self._count + 1

    @property
    def unit(self) -> float:
        """What a reward is divided by."""
        return (self._squares / self._count) ** 0.5 if self._count else self._largest or 1.0

    def __call__(self, rewards: np.ndarray) -> np.ndarray:
        return believable(rewards, (self._second, self._largest)) / np.float32(self.unit)

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {"sizes": torch.tensor([self._second, self._largest, self._squares, self._count], dtype=torch.float64)}

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        self._second, self._largest, self._squares, self._count = state["sizes"].tolist()
