"""Rewards in units that suit a critic, whatever the task's own."""

from typing import Any

import numpy as np
import torch
from torch import nn

from recall_rl.base.peers import ALONE, Peers
from recall_rl.base.units import AdaptiveMoments, believable, two_largest


class ReturnScale(nn.Module):
    """For a learner of rollouts: rewards over the running spread of the discounted return, as under VecNormalize."""

    moments: torch.Tensor  # of the returns: mean, variance and count
    watch: torch.Tensor  # the rest of their `AdaptiveMoments`, and the two largest rewards

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("moments", torch.tensor([0.0, 1.0, 0.0], dtype=torch.float64))
        self.register_buffer("watch", torch.zeros(7, dtype=torch.float64))

    def forward(
        self,
        rewards: np.ndarray,
        starts: np.ndarray,
        active: np.ndarray,
        returns: np.ndarray,
        gamma: float,
        peers: Peers = ALONE,
    ) -> np.ndarray:
        """The first three are [steps, envs]. `returns` [envs] carries each running episode's on, in place."""
        spread, stored = AdaptiveMoments(1), np.array(self.moments.tolist() + self.watch.tolist())
        spread.state[:, 0], largest = stored[:8], two_largest(stored[8:], rewards[active], peers)
        rewards = believable(rewards, largest)
        trace, discounts = np.empty(rewards.shape), np.where(active, gamma, 1) * (1 - starts)
        for step, reward in enumerate(rewards):
            returns[:] = trace[step] = returns * discounts[step] + reward
        spread.add(trace[active][:, None], np.count_nonzero(starts[active]), peers)
        self.moments.copy_(torch.from_numpy(spread.state[:3, 0]))
        self.watch.copy_(torch.from_numpy(np.append(spread.state[3:, 0], largest)))
        mean, variance = spread.state[:2, 0]
        # Until returns differ, as with a constant reward in one-step episodes, their size is the only scale there is.
        return (rewards / (np.sqrt(variance + 1e-4 * mean**2) or 1)).astype(np.float32)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        state.setdefault(f"{prefix}watch", torch.zeros_like(self.watch))  # version 0.1 stored the moments alone
        super()._load_from_state_dict(state, prefix, *others)


class RewardScale:
    """For a learner with a replay: rewards over the root mean square of those that were not 0, the largest left out.

    So a sparse task's prize and a dense task's usual reward are both about 1. Give `observe` each reward once, as it
    comes, and scale them when a batch is drawn.
    """

    def __init__(self) -> None:
        self._second = self._largest = self._squares = self._count = 0.0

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
