"""Rewards in units of the discounted return's spread, as under VecNormalize."""

import numpy as np
import torch
from torch import nn

from recall_rl.agents.learners.ppo.rollout import Rollout
from recall_rl.base.moments import merge_moments


class RewardScale(nn.Module):
    moments: torch.Tensor  # mean, variance, count

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("moments", torch.tensor([0.0, 1.0, 0.0], dtype=torch.float64))

    def forward(self, rewards: np.ndarray, rollout: Rollout, returns: np.ndarray, gamma: float) -> np.ndarray:
        """Scale a rollout's [steps, envs] rewards. `returns` [envs] carries each running episode's on, in place."""
        trace, discounts = np.empty(rewards.shape), np.where(rollout.active, gamma, 1) * (1 - rollout.episode_starts)
        for step, reward in enumerate(rewards):
            returns[:] = trace[step] = returns * discounts[step] + reward
        mean, variance, count = self.moments.tolist()
        mean, variance, count = merge_moments(mean, variance, count, rollout.real(trace), rollout.peers)
        self.moments.copy_(torch.tensor([mean, variance, count], dtype=torch.float64))
        # Until returns differ, as with a constant reward in one-step episodes, their size is the only scale there is.
        return (rewards / (np.sqrt(variance + 1e-4 * mean**2) or 1)).astype(np.float32)
