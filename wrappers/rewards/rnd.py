"""Random network distillation (Burda et al., 2018)."""

import numpy as np
import torch
from torch import nn

from recall_rl.base.arrays import map_arrays
from recall_rl.wrappers.rewards.bonus import BonusScale
from recall_rl.wrappers.rewards.networks import FeatureExtractor, NeuralProvider, Standardizer, Steps, Trainable, mlp
from recall_rl.wrappers.rewards.provider import Batch

FEATURES = 32


class RND(NeuralProvider):
    """Pays for reaching observations on which a predictor has not yet learned to copy a frozen random network.

    :param hidden_size: The width of its networks.
    """

    def __init__(
        self,
        strength: float = 1.0,
        gamma: float = 0.99,
        learning_rate: float = 1e-4,
        name: str | None = None,
        *,
        hidden_size: int = 128,
    ) -> None:
        super().__init__(strength, gamma, learning_rate, name, hidden_size=hidden_size)

    @torch.no_grad()
    def evaluate(self, batch: Batch) -> np.ndarray:
        steps = self._steps(batch)
        return steps.spread(self._module.scale(self._errors(steps, learn=False)))

    @torch.enable_grad()
    def update(self, batch: Batch) -> dict[str, float]:
        errors = self._errors(self._steps(batch), learn=True)
        loss = errors.mean()
        self._module.descend(loss, self.learning_rate, self.name)
        self._module.scale.observe(errors)
        return {"loss": loss.item()}

    def _build(self) -> Trainable:
        module = Trainable()
        module.standardize, module.scale = Standardizer(self._observations), BonusScale()
        module.target, module.predictor = self._network().requires_grad_(False), self._network()
        return module

    def _network(self) -> nn.Module:
        extractor = FeatureExtractor(self._observations)
        return nn.Sequential(extractor, mlp(extractor.width, self.hidden_size, self.hidden_size, FEATURES))

    def _errors(self, steps: Steps, learn: bool) -> torch.Tensor:
        reached = self._module.standardize(map_arrays(lambda rows: rows[steps.before + 1], steps.obs), learn)
        return (self._module.predictor(reached) - self._module.target(reached)).square().mean(dim=1)
