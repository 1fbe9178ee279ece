"""How far an actor's choices lie from demonstrated ones."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributions import Bernoulli, Categorical, Normal

from recall_rl.agents.cores.timelines import Packed
from recall_rl.agents.policies.network import Network
from recall_rl.agents.sac.network import SoftNetwork
from recall_rl.base.arrays import Arrays, map_arrays
from recall_rl.base.pieces import Pieces


class Lesson(NamedTuple):
    """Rows are in the order of `pieces`, each of which begins with an empty memory."""

    pieces: Pieces
    observations: Arrays
    actions: np.ndarray  # [rows, action width]
    masks: np.ndarray | None
    taught: np.ndarray  # the rows that count; the others only fill the memory


def cloning_loss(network: Network | SoftNetwork, lesson: Lesson, use_kernels: bool) -> torch.Tensor:
    """The mean cross-entropy of the branches, plus the mean squared error of sampled values on a scale of ±1.

    A likelihood for the values would drive their spread to zero on a deterministic expert, and end exploration.
    """
    device = network.policy.device
    obs, actions = (map_arrays(lambda a: torch.as_tensor(a, device=device), one) for one in lesson[1:3])
    masks = None if lesson.masks is None else torch.as_tensor(lesson.masks, device=device)
    timeline = Packed(lesson.pieces, use_kernels and device.type == "cpu")
    if isinstance(network, SoftNetwork):
        errors = _soft_errors(network, lesson, timeline, obs, actions, masks)
    elif network.is_foreign:
        errors = _foreign_errors(network, lesson)
    else:
        state = actions.new_zeros(lesson.pieces.count, network.layout.size)
        distribution = network.run(obs, state, timeline, actions, masks, critic=False).distribution
        errors = _errors(network, distribution, actions)
    return errors[torch.as_tensor(lesson.taught, device=device)].mean()


def _errors(network: Network, distribution: Any, actions: torch.Tensor) -> torch.Tensor:
    spec, inner = network.actions, distribution.distribution
    values, choices = actions.split([spec.continuous, len(spec.branches)], dim=1)
    if isinstance(inner, Bernoulli):
        return -inner.log_prob(choices).mean(dim=1)
    errors, branches = actions.new_zeros(len(actions)), [inner] if isinstance(inner, Categorical) else inner
    if isinstance(inner, Normal):
        branches = getattr(distribution, "branches", [])
        if spec.squashed:
            errors = (inner.rsample().tanh() - values).square().mean(dim=1)
        else:
            errors = (((inner.mean - values).square() + inner.variance) / values.new_tensor(spec.radius**2)).mean(dim=1)
    for branch, choice in zip(branches, choices.long().unbind(dim=1), strict=True):
        errors = errors - branch.log_prob(choice) / len(branches)
    return errors


def _foreign_errors(network: Network, lesson: Lesson) -> torch.Tensor:
    """Through sb3-contrib's interface, which takes padded sequences and no masks."""
    pieces, device = lesson.pieces, network.policy.device

    def pad(rows: np.ndarray) -> torch.Tensor:
        return torch.as_tensor(pieces.pad(rows if rows.ndim > 1 else rows[:, None]), device=device)

    actions = pad(lesson.actions)
    pair = tuple(
        one.contiguous() for one in network.layout.to_pair(actions.new_zeros(pieces.count, network.layout.size))
    )
    distribution, _ = network.policy.get_distribution(
        map_arrays(pad, lesson.observations), pair, actions.new_zeros(len(actions))
    )
    return _errors(network, distribution, actions)[torch.as_tensor(pieces.padded_rows(), device=device)]


def _soft_errors(
    network: SoftNetwork, lesson: Lesson, timeline: Packed, obs: Any, actions: torch.Tensor, masks: Any
) -> torch.Tensor:
    spec, features, memory = network.actions, network.features(obs), None
    for core in network.cores:
        inputs = features
        if network.layout.action_size:
            encoded = actions.new_tensor(spec.encode(lesson.actions))
            previous = timeline.shift(encoded, encoded.new_zeros(lesson.pieces.count, encoded.shape[1]))
            inputs = torch.cat([features, previous], dim=1)
        memory, _ = timeline.run(core, inputs, inputs.new_zeros(lesson.pieces.count, core.state_size))
    if network.actor.use_sde:
        network.actor.reset_noise()
    choice = network.choose(network.latent(features, memory), masks)
    values, choices = actions.split([spec.continuous, len(spec.branches)], dim=1)
    errors = (choice.values - values).square().sum(dim=1) / max(1, spec.continuous)
    for log_probs, taken in zip(choice.log_probs, choices.long().unbind(dim=1), strict=True):
        errors = errors - log_probs.gather(1, taken[:, None])[:, 0] / len(spec.branches)
    return errors
