"""How far an actor's choices lie from demonstrated ones."""

from typing import NamedTuple

import numpy as np
import torch

from recall_rl.agents.networks.distribution import ActionDistribution
from recall_rl.agents.networks.network import Network
from recall_rl.agents.networks.timelines import Packed
from recall_rl.agents.networks.trunk import as_tensors
from recall_rl.base.arrays import Arrays, map_arrays
from recall_rl.base.pieces import Pieces


class Lesson(NamedTuple):
    """Rows are in the order of `pieces`, each of which begins with an empty memory."""

    pieces: Pieces
    observations: Arrays
    actions: np.ndarray  # [rows, action width]
    masks: np.ndarray | None
    taught: np.ndarray  # the rows that count; the others only fill the memory


def cloning_loss(network: Network, lesson: Lesson, use_kernels: bool) -> torch.Tensor:
    """The mean cross-entropy of the branches, plus the mean squared error of sampled values on a scale of ±1.

    A likelihood for the values would drive their spread to zero on a deterministic expert, and end exploration.
    """
    spec, trunk, pieces, device = network.actions, network.trunk, lesson.pieces, network.policy.device
    obs, actions, masks, taught = (as_tensors(part, device) for part in lesson[1:])
    state = actions.new_zeros(pieces.count, network.layout.size)
    if network.own_forward:  # through sb3-contrib's interface, which takes padded sequences and no masks
        obs = as_tensors(map_arrays(lambda a: pieces.pad(a if a.ndim > 1 else a[:, None]), lesson.observations), device)
        actions, taught = as_tensors(pieces.pad(lesson.actions), device), pieces.padded_rows()[lesson.taught]
        pair = network.layout.to_states(state, device).pi
        given, _ = network.policy.get_distribution(obs, pair, actions.new_zeros(len(actions)))
    else:
        seen, _ = trunk.recall(trunk.encode(obs), state, Packed(pieces, use_kernels), network.encode(actions))
        given = network.distribution(seen, masks)
    distribution, values = ActionDistribution.of(spec, given), actions[:, : spec.continuous]
    errors = sum(-one / len(spec.branches) for one in distribution.choice_log_probs(actions))
    if spec.continuous and spec.squashed:
        noise = torch.randn_like(distribution.mean) * distribution.log_std.exp()  # fresh for each row, even with gSDE
        errors = errors + (distribution.squash(distribution.mean + noise) - values).square().mean(dim=1)
    elif spec.continuous:
        squares = (distribution.mean - values).square() + (2 * distribution.log_std).exp()
        errors = errors + (squares / values.new_tensor(spec.radius**2)).mean(dim=1)
    return torch.as_tensor(errors)[taught].mean()
