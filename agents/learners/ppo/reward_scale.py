"""Rewards in units of the discounted return's spread."""

import numpy as np

from recall_rl.agents.learners.ppo.rollout import Rollout
from recall_rl.agents.networks.reward_scales import ReturnScale


class RewardScale(ReturnScale):
    def forward(self, rewards: np.ndarray, rollout: Rollout, returns: np.ndarray, gamma: float) -> np.ndarray:  # type: ignore[override]
        return super().forward(rewards, rollout.episode_starts, rollout.active, returns, gamma, rollout.peers)
