"""What PPO's update and its `loss` are given, and the two ways to cut a rollout for them."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from recall_rl.base.arrays import Rows
from recall_rl.base.peers import Peers
from recall_rl.base.pieces import Pieces

STAKE = 0.7  # which makes the stakes of standard normal advantages about 1


class Objective(NamedTuple):
    clip_range: float
    clip_range_vf: float | None
    ent_coef: float
    vf_coef: float
    max_grad_norm: float
    target_kl: float | None
    barrier_coef: float = 0.0
    least_stake: float | None = None  # None gives every row a stake of 1

    def has_diverged(self, approx_kl: float) -> bool:
        """If so, this minibatch's step is not taken, and the rollout's updates end."""
        return self.target_kl is not None and approx_kl > 1.5 * self.target_kl


class Minibatch(NamedTuple):
    """Rows are in the order of `pieces`. An update gets arrays, and `loss` tensors."""

    pieces: Pieces
    state: Rows  # [pieces, joint state size], before each piece's first step
    observations: Rows  # [rows, ...]
    actions: Rows  # [rows, action width]
    masks: Rows  # [rows, mask size], or None
    old_values: Rows  # [rows]
    old_log_probs: Rows  # [rows]
    advantages: Rows  # [rows]
    returns: Rows  # [rows]
    objective: Objective
    signals: Rows = None  # [reward providers, 2, rows]: each one's old values and returns
    privileged: Rows = None  # [rows, size]: what only the critic reads
    share: float = 1.0  # of the whole minibatch's rows, if other workers hold the rest

    def whole_kl(self, approx_kl: float, peers: Peers) -> float:
        """From this part's to the whole minibatch's, where that decides whether the step is taken."""
        return approx_kl if self.objective.target_kl is None else float(peers.sum(np.array(self.share * approx_kl)))

    def stakes(self) -> Rows:
        """[rows]: how much each row's exploration counts. Where few steps matter, the rest would drown theirs."""
        sizes, least = abs(self.advantages), self.objective.least_stake
        return 0 * sizes + 1 if least is None else STAKE * (sizes + max(float(sizes.mean()), least))

    def standardized(self) -> "Minibatch":
        """With advantages of mean 0 and deviation 1. One alone has no spread, and is left as it is."""
        count = len(self.advantages)
        if count == 1:
            return self
        centred = self.advantages.astype(np.float64)
        centred -= np.add.reduce(centred) / count
        centred /= math.sqrt(centred.dot(centred) / (count - 1)) + 1e-8
        return self._replace(advantages=centred.astype(np.float32))


class Evaluation(NamedTuple):
    """What the policy, as it is now, makes of a minibatch's rows."""

    values: torch.Tensor
    log_probs: torch.Tensor  # of the actions that were taken
    entropies: torch.Tensor | None  # None for squashed gSDE, which has no formula
    signal_values: list[torch.Tensor]  # one for each reward provider
    memory: torch.Tensor | None  # [rows, width]: what the actor's heads read. None inside a user's own forward pass.
    barriers: torch.Tensor | None = None  # minus the mean log-probability of the allowed choices, if the loss has that


def slices(begins: np.ndarray, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each minibatch's pieces, by first position and length. As in sb3-contrib, rotated at random and cut by `size`."""
    total, offset = len(begins), np.random.randint(len(begins))
    cuts = np.concatenate([begins[offset:], begins[: offset + 1]])  # one more, to end the last piece
    cuts[::size] = cuts[-1] = True
    (positions,) = cuts.nonzero()
    firsts, lengths = (positions[:-1] + offset) % total, positions[1:] - positions[:-1]
    for low, high in pairwise([*positions.searchsorted(np.arange(0, total, size)).tolist(), len(lengths)]):
        yield firsts[low:high], lengths[low:high]


def windows(begins: np.ndarray, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The same for whole windows, shuffled, in minibatches of about `size` steps."""
    total, (positions,) = len(begins), begins.nonzero()
    order = np.random.permutation(len(positions))
    firsts, lengths = positions[order], np.diff(positions, append=total)[order]
    groups = (lengths.cumsum() - lengths / 2) * -(-total // size) // total
    for low, high in pairwise([0, *(np.flatnonzero(np.diff(groups)) + 1).tolist(), len(groups)]):
        yield firsts[low:high], lengths[low:high]
