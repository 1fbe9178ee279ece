"""An elliptical bonus within each episode, as in E3B (Henaff et al., 2022)."""

import numpy as np
import torch

from recall_rl.base.arguments import check_integer
from recall_rl.wrappers.rewards.bonus import BonusScale, InverseModel
from recall_rl.wrappers.rewards.networks import NeuralProvider, Standardizer, Steps, Trainable, as_numpy
from recall_rl.wrappers.rewards.provider import Batch

FEATURES = 32
RIDGE = 0.1
CHUNK = 64  # observations solved for at once


class EpisodicNovelty(NeuralProvider):
    """Pays for reaching an observation unlike those seen earlier in the same episode.

    :param hidden_size: The width of its networks.
    """

    _state_size = FEATURES * FEATURES  # the sum of the outer products of the episode's features so far

    def __init__(
        self,
        strength: float = 1.0,
        gamma: float = 0.99,
        learning_rate: float = 3e-4,
        name: str | None = None,
        *,
        hidden_size: int = 128,
    ) -> None:
        super().__init__(strength, gamma, learning_rate, name)
        self.hidden_size = check_integer("hidden_size", hidden_size, 1)

    @torch.no_grad()
    def evaluate(self, batch: Batch) -> np.ndarray:
        steps, state = self._steps(batch), batch.get("state")
        features = self._padded(steps, self._module.inverse.features(self._module.standardize(steps.obs)))
        bonus = self._module.scale(self._novelty(steps, features, state))
        if state is not None:  # a row's last observation is the first of the next stretch, and is counted there
            left = features[:, :-1] * torch.from_numpy(steps.mask)[..., None]
            state += as_numpy(left.mT @ left).reshape(state.shape)
        return steps.spread(bonus)

    @torch.enable_grad()
    def update(self, batch: Batch) -> dict[str, float]:
        steps, module = self._steps(batch), self._module
        features = module.inverse.features(module.standardize(steps.obs, learn=True))
        before, actions = self._tensor(steps.before), self._tensor(self._actions.encode(steps.actions))
        loss = module.inverse.loss(features.index_select(0, before), features.index_select(0, before + 1), actions)
        module.descend(loss, self.learning_rate, self.name)
        module.scale.observe(self._novelty(steps, self._padded(steps, features), batch.get("state")))
        return {"inverse_loss": loss.item()}

    def _build(self) -> Trainable:
        module = Trainable()
        module.standardize, module.scale = Standardizer(self._observations), BonusScale()
        module.inverse = InverseModel(self._observations, self._actions, self.hidden_size, FEATURES)
        return module

    @staticmethod
    def _padded(steps: Steps, features: torch.Tensor) -> torch.Tensor:
        """[B, L+1, FEATURES], of unit length, and zero on the padding."""
        padded = np.zeros((*steps.seen.shape, FEATURES))
        padded[steps.seen] = as_numpy(features) / FEATURES**0.5
        return torch.from_numpy(padded)

    def _novelty(self, steps: Steps, features: torch.Tensor, state: np.ndarray | None) -> torch.Tensor:
        """For each step, f' C⁻¹ f of the features that it reaches, where C sums the outer products of earlier ones."""
        covariance = torch.eye(FEATURES, dtype=torch.float64).repeat(len(features), 1, 1) * RIDGE
        if state is not None:
            covariance += torch.from_numpy(state).view(covariance.shape)
        parts = []
        for chunk in features.split(CHUNK, dim=1):
            # The squared diagonal of the Cholesky factor of I + F C⁻¹ F' is 1 + each row's bonus given those above it.
            gram = chunk @ torch.linalg.solve(covariance, chunk.mT) + torch.eye(chunk.shape[1])
            parts.append(torch.linalg.cholesky_ex(gram).L.diagonal(dim1=1, dim2=2).square() - 1)
            covariance = covariance + chunk.mT @ chunk
        novelty = torch.cat(parts, dim=1)[:, 1:][torch.from_numpy(steps.mask)]
        return novelty.clamp(0, 1 / RIDGE).float().to(self.device)
