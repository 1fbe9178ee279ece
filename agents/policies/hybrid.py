"""Continuous values and discrete choices in one action."""

from typing import Any

import torch
from stable_baselines3.common.distributions import DiagGaussianDistribution
from torch import nn
from torch.distributions import Categorical

from recall_rl.base.spaces.actions import ActionSpec


class HybridDistribution(DiagGaussianDistribution):
    """Independent Gaussians and categoricals. The network gives the means, then the logits of each branch."""

    def __init__(self, spec: ActionSpec) -> None:
        super().__init__(spec.continuous)
        self.sizes = [spec.continuous, *spec.branches]
        self.branches: list[Categorical] = []

    def proba_distribution_net(self, latent_dim: int, log_std_init: float = 0.0) -> tuple[nn.Module, nn.Parameter]:
        return nn.Linear(latent_dim, sum(self.sizes)), nn.Parameter(torch.full((self.action_dim,), float(log_std_init)))

    def proba_distribution(self, mean_actions: torch.Tensor, log_std: torch.Tensor) -> Any:
        means, *logits = mean_actions.split(self.sizes, dim=1)
        self.branches = [Categorical(logits=branch) for branch in logits]
        return super().proba_distribution(means, log_std)

    def log_prob(self, actions: torch.Tensor) -> torch.Tensor:
        choices = zip(self.branches, actions[:, self.action_dim :].long().unbind(dim=1), strict=True)
        return sum(
            (branch.log_prob(choice) for branch, choice in choices), super().log_prob(actions[:, : self.action_dim])
        )

    def entropy(self) -> torch.Tensor:
        return sum((branch.entropy() for branch in self.branches), self.distribution.entropy().sum(dim=1))

    def sample(self) -> torch.Tensor:
        return torch.column_stack([super().sample(), *(branch.sample() for branch in self.branches)])

    def mode(self) -> torch.Tensor:
        return torch.column_stack([super().mode(), *(branch.mode for branch in self.branches)])
