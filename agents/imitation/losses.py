"""How far an actor's choices lie from demonstrated ones."""

import numpy as np
import torch

from recall_rl.agents.acting.actor import Actor, Sequences, unroll
from recall_rl.agents.networks.trunk import as_tensors


def cloning_loss(actor: Actor, sequences: Sequences, counted: np.ndarray) -> torch.Tensor:
    """The mean cross-entropy of the branches, plus the mean squared error of sampled values on a scale of ±1.

    Only the `counted` rows count; the others fill the memory. A likelihood for the values would drive their spread to
    zero on a deterministic expert, and end exploration.
    """
    spec, distribution = actor.actions, unroll(actor, sequences)
    actions = as_tensors(sequences.actions, distribution.outputs.device)
    values = actions[:, : spec.continuous]
    errors = sum(-one / len(spec.branches) for one in distribution.choice_log_probs(actions))
    if spec.continuous and spec.squashed:
        noise = torch.randn_like(distribution.mean) * distribution.log_std.exp()  # fresh for each row, even with gSDE
        errors = errors + (distribution.squash(distribution.mean + noise) - values).square().mean(dim=1)
    elif spec.continuous:
        squares = (distribution.mean - values).square() + (2 * distribution.log_std).exp()
        errors = errors + (squares / values.new_tensor(spec.radius**2)).mean(dim=1)
    return torch.as_tensor(errors)[counted].mean()
