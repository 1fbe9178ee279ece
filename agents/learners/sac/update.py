"""What SAC's two updates share: the optimisers' steps, and the targets that follow the critics."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

from recall_rl.agents.kernels.adam import ClippedStep
from recall_rl.agents.learners.loss_terms import LossTerms
from recall_rl.agents.learners.sac.signals import QHead
from recall_rl.agents.networks.network import SACNetwork

_MODELESS = nn.Linear, nn.Conv2d, nn.ReLU, nn.Tanh, nn.Flatten, nn.Sequential, nn.ModuleList, nn.LSTM, nn.GRU, nn.RNN


class Parts(NamedTuple):
    """All that an update changes. An update is kept for as long as these stay the same objects."""

    network: SACNetwork
    heads: Sequence[QHead]
    log_ent_coef: torch.Tensor
    optimizers: dict[str, list[torch.optim.Optimizer]]  # by the part of the loss that they descend
    terms: LossTerms | None = None  # a user's, which join the actor's loss


class SoftUpdate:
    def __init__(self, parts: Parts, use_kernels: bool) -> None:
        self.parts, self.use_kernels, policy = parts, use_kernels, parts.network.policy
        self.steps = {part: [ClippedStep(one, use_kernels) for one in own] for part, own in parts.optimizers.items()}
        # Switching modes twice a step is slow, and only such modules as dropout and cuDNN's recurrences notice.
        is_modeless = policy.device.type == "cpu" and all(map(_ignores_mode, policy.modules()))
        self.needs_training_mode = not (use_kernels and is_modeless)
        targets = nn.ModuleList([policy.critic_target, *(head.targets for head in parts.heads)])
        sources = nn.ModuleList([policy.critic, *(head.layers for head in parts.heads)])
        self._averaged: tuple[list[torch.Tensor], ...] = list(targets.parameters()), list(sources.parameters())
        if [tensor.shape for tensor in targets.parameters()] != [tensor.shape for tensor in sources.parameters()]:
            raise ValueError("The critic's parameters no longer match critic_target's. Make the same change to both.")
        self._copied = list(zip(targets.buffers(), sources.buffers(), strict=True))

    def is_current(self, parts: Parts) -> bool:
        is_same = parts.network is self.parts.network and parts.log_ent_coef is self.parts.log_ent_coef
        steps = (step for own in self.steps.values() for step in own)
        return is_same and parts.optimizers == self.parts.optimizers and all(step.is_current() for step in steps)

    def descend(self, part: str) -> None:
        """Once the gradients are there."""
        for step in self.steps[part]:
            step(math.inf)

    @torch.no_grad()
    def update_targets(self, tau: float) -> None:
        torch._foreach_lerp_(self._averaged[0], self._averaged[1], tau)
        for target, source in self._copied:
            target.copy_(source)


def _ignores_mode(module: nn.Module) -> bool:
    return type(module) in _MODELESS or type(module).__module__.startswith(("recall_rl.", "stable_baselines3."))
