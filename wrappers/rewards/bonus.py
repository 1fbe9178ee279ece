"""What the exploration bonuses share: one scale, and features that tell which action was taken."""

from itertools import pairwise

import torch
from torch import nn

from recall_rl.base.spaces.actions import ActionSpec
from recall_rl.base.spaces.observations import ObservationSpec
from recall_rl.wrappers.rewards.networks import FeatureExtractor, mlp

TYPICAL_BONUS = 0.1


class BonusScale(nn.Module):
    """Raw errors differ by orders of magnitude between tasks. This brings their mean so far to `TYPICAL_BONUS`."""

    mean: torch.Tensor
    count: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.ones(()))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))

    def forward(self, raw: torch.Tensor) -> torch.Tensor:
        return raw * self.factor()

    def factor(self) -> float:
        return TYPICAL_BONUS / max(self.mean.item(), 1e-8)

    def observe(self, raw: torch.Tensor) -> None:
        self.count += len(raw)
        self.mean += (raw.detach().mean() - self.mean) * (len(raw) / self.count)


class InverseModel(nn.Module):
    """Features trained to tell the action from two observations, and so to ignore what the agent cannot affect."""

    def __init__(self, observations: ObservationSpec, actions: ActionSpec, hidden_size: int, size: int) -> None:
        super().__init__()
        extractor, self._actions = FeatureExtractor(observations), actions
        # Of a fixed size, so that no loss can be lowered by shrinking them.
        self.features = nn.Sequential(
            extractor, mlp(extractor.width, hidden_size, size), nn.LayerNorm(size, elementwise_affine=False)
        )
        self.action = mlp(2 * size, hidden_size, actions.encoded_size)

    def loss(self, before: torch.Tensor, after: torch.Tensor, encoded: torch.Tensor) -> torch.Tensor:
        """Squared error of continuous values plus each branch's cross-entropy, from `ActionSpec.encode`'s form."""
        guess, first = self.action(torch.cat([before, after - before], dim=1)), self._actions.continuous
        total = (guess[:, :first] - encoded[:, :first]).square().sum()
        for low, high in pairwise(first + self._actions.edges):
            total = total - (guess[:, low:high].log_softmax(dim=1) * encoded[:, low:high]).sum()
        return total / len(guess)
