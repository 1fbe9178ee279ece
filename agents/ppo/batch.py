"""What a PPO optimiser is given, in NumPy alone."""

from typing import NamedTuple

import numpy as np

from recall_rl.base.arrays import Arrays
from recall_rl.base.pieces import Pieces


class Objective(NamedTuple):
    clip_range: float
    clip_range_vf: float | None
    ent_coef: float
    vf_coef: float
    max_grad_norm: float
    target_kl: float | None

    def has_diverged(self, approx_kl: float) -> bool:
        """If so, this minibatch's step is not taken, and the rollout's updates end."""
        return self.target_kl is not None and approx_kl > 1.5 * self.target_kl


class Minibatch(NamedTuple):
    """Rows are in the order of `pieces`."""

    pieces: Pieces
    state: np.ndarray  # [pieces, joint state size], before each piece's first step
    observations: Arrays  # [rows, ...]
    actions: np.ndarray  # [rows, action width]
    masks: np.ndarray | None  # [rows, mask size]
    old_values: np.ndarray  # [rows]
    old_log_probs: np.ndarray  # [rows]
    advantages: np.ndarray  # [rows]
    returns: np.ndarray  # [rows]
    objective: Objective
    signals: np.ndarray | None = None  # [reward providers, 2, rows]: each one's old values and returns
