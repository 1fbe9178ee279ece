"""Correct the critic's offset in one step.

With a discount near 1, values lie far from 0. A critic that gets there by gradient steps drags the shared layers along
and leaves many of their units dead. Where a time limit ends the episodes, it can also run away.
"""

import numpy as np
import torch
from torch import nn

from recall_rl.agents.learners.ppo.rollout import Rollout

WEAKEST_EFFECT = 0.02  # an offset that moves the advantages by less is hard to measure, and is corrected only in part


def center_values(head: nn.Linear, rollout: Rollout, last_values: np.ndarray, dones: np.ndarray) -> np.ndarray:
    """Shift `head`, and the rollout's values with it, until the mean advantage is 0. Returns the last values."""
    bootstraps = (rollout.gamma * (rollout.final_values != 0)).astype(np.float32)
    ones = np.ones((len(bootstraps) + 1, rollout.n_envs), np.float32)
    effects = rollout.estimate_advantages(bootstraps, ones, dones, rollout.gamma)  # of adding 1 to every value
    sums = [part.sum(dtype=np.float64) for part in (rollout.advantages, effects, rollout.active)]
    excess, effect, rows = rollout.peers.sum(np.array(sums))
    if not (rows and head.bias.requires_grad):
        return last_values
    shift = np.float32(excess / max(-effect, WEAKEST_EFFECT * rows))
    with torch.no_grad():
        head.bias.add_(float(shift))
    rollout.values += shift
    rollout.rewards += shift * bootstraps
    rollout.compute_returns_and_advantage(last_values + shift, dones)
    return last_values + shift
