"""A bonus for unfamiliar observations, for as long as the task's reward tells the agent next to nothing."""

import numpy as np
import torch
from torch import nn

from recall_rl.agents.learners.ppo.rollout import Rollout
from recall_rl.agents.learners.waves import WAVES, Waves, rarity
from recall_rl.base.moments import moments_of
from recall_rl.base.spaces.observations import ObservationSpec

AXES = 32
MOST_COLUMNS = 512  # of a wider observation, as many are read, evenly spaced
RECENT_STEPS = 32
ENOUGH_CLUES = 100
KEPT = 0.98  # the share of the recent counts that each episode's end passes on
SMALLEST_SHARE = 0.02  # not worth its time


class Search(nn.Module):
    """An observation's bonus is how rare it is in the whole run, times how far it lies from the episode's last few.

    The first factor leads to new places. The second keeps the agent from standing at a rare sight, or going in circles.

    A clue is a step with an unusual reward, or one that ends an episode with a reward other than 0. The bonus fades
    over the first clues. Once there has been good news, it returns for the share of episodes that end with no clue.
    """

    clues: torch.Tensor  # all of them, and the good ones
    recent: torch.Tensor  # fading counts of clues and of episodes
    scales: torch.Tensor  # the deviations and the ranges of the observation's values, from the first rollout
    moments: torch.Tensor  # the sum of the outer products of the observations' points on random waves

    def __init__(self, observations: ObservationSpec) -> None:
        super().__init__()
        width = sum(sensor.width for sensor in observations.sensors.values())
        self._observations, self._stride = observations, max(1, -(-width // MOST_COLUMNS))
        columns = -(-width // self._stride)
        self._waves = Waves(columns)
        self.register_buffer("clues", torch.zeros(2, dtype=torch.int64))
        self.register_buffer("recent", torch.zeros(2, dtype=torch.float64))
        self.register_buffer("scales", torch.zeros(2, columns))
        self.register_buffer("moments", torch.eye(WAVES, dtype=torch.float64))

    def share(self, progress_remaining: float) -> float:
        """Of the whole bonus. What has returned fades as the run ends, so that the task alone decides the policy."""
        (clues, good), (recent, episodes) = self.clues.tolist(), self.recent.tolist()
        clueless = 1 - recent / episodes if good and episodes else 0.0
        return max(0.0, 1 - clues / ENOUGH_CLUES, clueless * progress_remaining)

    def call_off(self) -> None:
        """As if the task had given its first clues."""
        self.clues[0].clamp_(min=ENOUGH_CLUES)

    def forward(self, rollout: Rollout, dones: np.ndarray, progress_remaining: float) -> np.ndarray | float:
        """[steps, envs], with a spread of `share`. It is centred, so that it neither rewards nor punishes an ending."""
        ends = np.concatenate([rollout.episode_starts[1:], dones[None]]) > 0
        self._count_clues(rollout, ends)
        if (share := self.share(progress_remaining)) < SMALLEST_SHARE:
            return 0.0
        rows = np.zeros((0, len(self._waves.directions)), np.float32)
        if rollout.active.any():
            rows = self._observations.every_nth_feature(rollout.real(rollout.observations), self._stride)
        if not self.scales.any():
            self._set_scales(rows, rollout)
        bonus = np.zeros((len(ends) + 1, rollout.n_envs), np.float32)
        bonus[:-1][rollout.active] = _novelty(self._rarity(rows, rollout), self._places(rows), rollout)
        return share * bonus[1:] * (rollout.active & ~ends)  # a step earns the bonus of where it leads

    def _count_clues(self, rollout: Rollout, ends: np.ndarray) -> None:
        rewards, usual = rollout.rewards, np.median(rollout.real(rollout.rewards)) if rollout.active.any() else 0
        is_over = ends & (rollout.final_values == 0)
        is_clue = (rewards != usual) | (is_over & (rewards != 0))
        is_good = (rewards > usual) | (is_over & (rewards == usual) & (usual < 0))  # the end of a cost is good too
        clues, good, episodes = rollout.peers.sum(
            np.array([rollout.real(one).sum() for one in (is_clue, is_good, ends)])
        )
        self.clues += torch.tensor([clues, good])
        self.recent.mul_(KEPT**episodes).add_(torch.tensor([clues, episodes]))

    def _set_scales(self, rows: np.ndarray, rollout: Rollout) -> None:
        mean, variance, _ = moments_of(rows, rollout.peers)
        extremes = np.array([(sign * (rows - mean)).max(axis=0, initial=0) for sign in (1, -1)])
        scales = np.array([np.sqrt(variance), np.max(rollout.peers.gather(extremes), axis=0).sum(axis=0)])
        self.scales.copy_(torch.from_numpy(np.where(scales > 1e-6, scales, 1)))

    def _rarity(self, rows: np.ndarray, rollout: Rollout) -> np.ndarray:
        points = self._waves.points(rows / self.scales[0].numpy())
        self.moments += torch.from_numpy(rollout.peers.sum((points.T @ points).astype(np.float64)))
        return rarity(points, self.moments.numpy())

    def _places(self, rows: np.ndarray) -> np.ndarray:
        """On a few random axes, which keep distances. By range, so that a rare category is no further than another."""
        return rows / self.scales[1].numpy() @ self._waves.directions[:, :AXES]


def _novelty(rarities: np.ndarray, places: np.ndarray, rollout: Rollout) -> np.ndarray:
    """For the real steps, with mean 0 and deviation 1."""
    (steps, envs), peers = rollout.active.nonzero(), rollout.peers
    order = np.argsort(envs, kind="stable")  # env after env
    index, places = np.arange(len(order)), places[order]
    begins = (rollout.episode_starts[steps, envs][order] > 0) | (np.diff(envs[order], prepend=-1) > 0)
    ages = np.minimum(index - np.maximum.accumulate(index * begins), RECENT_STEPS)  # the earlier steps at hand
    nearest = np.where(ages, np.inf, 0)
    for lag in range(1, ages.max(initial=0) + 1):
        gaps = places[lag:] - places[:-lag]
        np.minimum(nearest[lag:], np.einsum("ij,ij->i", gaps, gaps), out=nearest[lag:], where=ages[lag:] >= lag)
    novelty = rarities[order] * np.sqrt(nearest)
    # The fewer the earlier steps, the further the nearest. No action changes that, so each age is centred by itself.
    sums, counts = peers.sum(np.array([np.bincount(ages, one, RECENT_STEPS + 1) for one in (novelty, None)], float))
    novelty -= (sums / np.maximum(counts, 1))[ages]
    deviation = np.sqrt(moments_of(novelty, peers)[1]) + 1e-4 * moments_of(rarities, peers)[0]  # more than rounding
    return (novelty / (deviation or 1))[np.argsort(order)]
