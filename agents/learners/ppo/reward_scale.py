"""Rewards in units of the discounted return's spread, as under VecNormalize."""

from typing import Any

import numpy as np
import torch
from torch import nn

from recall_rl.agents.learners.ppo.rollout import Rollout
from recall_rl.base.units import AdaptiveMoments, believable, two_largest


class RewardScale(nn.Module):
    moments: torch.Tensor  # of the returns: mean, variance and count
    watch: torch.Tensor  # the rest of their `AdaptiveMoments`, and the two largest rewards

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("moments", torch.tensor([0.0, 1.0, 0.0], dtype=torch.float64))
        self.register_buffer("watch", torch.zeros(7, dtype=torch.float64))

    def forward(self, rewards: np.ndarray, rollout: Rollout, returns: np.ndarray, gamma: float) -> np.ndarray:
        """Scale a rollout's [steps, envs] rewards. `returns` [envs] carries each running episode's on, in place."""
        starts, active, peers = rollout.episode_starts, rollout.active, rollout.peers
        spread, stored = AdaptiveMoments(1), np.array(self.moments.tolist() + self.watch.tolist())
        spread.state[:, 0], largest = stored[:8], two_largest(stored[8:], rewards[active], peers)
        rewards = believable(rewards, largest)
        trace, discounts = np.empty(rewards.shape), np.where(active, gamma, 1) * (1 - starts)
        for step, reward in enumerate(rewards):
            returns[:] = trace[step] = returns * discounts[step] + reward
        spread.add(trace[active][:, None], int(starts[active].sum()), peers)
        self.moments.copy_(torch.from_numpy(spread.state[:3, 0]))
        self.watch.copy_(torch.from_numpy(np.append(spread.state[3:, 0], largest)))
        mean, variance = spread.state[:2, 0]
        # Until returns differ, as with a constant reward in one-step episodes, their size is the only scale there is.
        return (rewards / (np.sqrt(variance + 1e-4 * mean**2) or 1)).astype(np.float32)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        state.setdefault(f"{prefix}watch", torch.zeros_like(self.watch))  # version 0.1 stored the moments alone
        super()._load_from_state_dict(state, prefix, *others)
