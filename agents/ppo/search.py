"""A bonus for unfamiliar observations, for as long as the task's reward has told the agent next to nothing."""

import numpy as np
import torch
from torch import nn

from recall_rl.agents.ppo.rollout import Rollout
from recall_rl.base.moments import moments_of
from recall_rl.base.spaces.observations import ObservationSpec

WAVES = 128
MOST_COLUMNS = 512  # of a wider observation, as many are read, evenly spaced
ENOUGH_CLUES = 100  # the bonus fades, and is gone for good after so many


class Search(nn.Module):
    """An observation is a point on random waves. Its bonus is how far that lies outside the spread of earlier points:
    one over the root of its count, if observations are categories.

    A clue is a step with an unusual reward, or one that ends an episode with a reward other than 0.
    """

    clues: torch.Tensor
    scales: torch.Tensor  # of the observation's values, from the first rollout
    moments: torch.Tensor  # the sum of the points' outer products

    def __init__(self, observations: ObservationSpec) -> None:
        super().__init__()
        width, rng = sum(sensor.width for sensor in observations.sensors.values()), np.random.default_rng(0)
        self._observations, self._stride = observations, max(1, -(-width // MOST_COLUMNS))
        columns = -(-width // self._stride)
        self._waves = rng.standard_normal((columns, WAVES), np.float32) / np.float32(max(columns, 1) ** 0.5)
        self._phases = rng.uniform(0, 2 * np.pi, WAVES).astype(np.float32)
        self.register_buffer("clues", torch.tensor(0))
        self.register_buffer("scales", torch.zeros(columns))
        self.register_buffer("moments", torch.eye(WAVES, dtype=torch.float64))

    @property
    def share(self) -> float:
        return max(0.0, 1 - int(self.clues) / ENOUGH_CLUES)

    def forward(self, rollout: Rollout, dones: np.ndarray) -> np.ndarray | float:
        """[steps, envs], with a spread of `share`. It is centred, so that it neither rewards nor punishes an ending."""
        rewards, peers = rollout.rewards, rollout.peers
        ends = np.concatenate([rollout.episode_starts[1:], dones[None]]) > 0
        if self.share:
            usual = np.median(rollout.real(rewards)) if rollout.active.any() else 0
            is_clue = (rewards != usual) | (ends & (rollout.final_values == 0) & (rewards != 0))
            self.clues += int(peers.sum(rollout.real(is_clue).sum()))
        if not self.share:
            return 0.0
        rows = np.zeros((0, len(self._waves)), np.float32)
        if rollout.active.any():
            rows = self._observations.every_nth_feature(rollout.real(rollout.observations), self._stride)
        if not self.scales.any():
            deviations = np.sqrt(moments_of(rows, peers)[1])
            self.scales.copy_(torch.from_numpy(np.where(deviations > 1e-6, deviations, 1)))
        points = np.cos(rows / self.scales.numpy() @ self._waves + self._phases) * np.float32((2 / WAVES) ** 0.5)
        self.moments += torch.from_numpy(peers.sum((points.T @ points).astype(np.float64)))
        distances = np.sqrt(((points @ np.linalg.inv(self.moments.numpy())) * points).sum(axis=1).clip(0))
        mean, variance, _ = moments_of(distances, peers)
        bonus = np.zeros((len(rewards) + 1, rewards.shape[1]), np.float32)
        bonus[:-1][rollout.active] = (distances - mean) / (np.sqrt(variance) + 1e-4 * mean + 1e-12)
        return self.share * bonus[1:] * (rollout.active & ~ends)  # a step earns the bonus of where it leads
