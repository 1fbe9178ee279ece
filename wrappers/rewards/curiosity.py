"""Curiosity: the error of a model that predicts what an action leads to (Pathak et al., 2017)."""

import numpy as np
import torch

from recall_rl.episodes.columns import combine
from recall_rl.wrappers.rewards.bonus import BonusScale, InverseModel
from recall_rl.wrappers.rewards.networks import (
    NeuralProvider,
    Standardizer,
    Steps,
    StepScorer,
    Trainable,
    in_numpy,
    mlp,
)
from recall_rl.wrappers.rewards.provider import Batch
from recall_rl.wrappers.rewards.steps import Step

FEATURES = 32
FORWARD_SHARE = 0.2


class Curiosity(NeuralProvider):
    """Pays for steps whose outcome a forward model gets wrong, in features that an inverse model shapes.

    The bonus is 0 until the first update, and at most 1 once multiplied by `strength`. `hidden_size` is the width of
    its networks.
    """

    @torch.no_grad()
    def evaluate(self, batch: Batch) -> np.ndarray:
        steps = self._steps(batch)
        if not self._module.scale.count:
            return np.zeros(steps.mask.shape, np.float32)
        bonus = self._module.scale(self._errors(*self._features(steps, learn=False)))
        return steps.spread(bonus.clamp(max=1 / abs(self.strength)) if self.strength else bonus)

    @torch.enable_grad()
    def update(self, batch: Batch) -> dict[str, float]:
        before, after, actions = self._features(self._steps(batch), learn=True)
        errors = self._errors(before, after, actions)
        forward, inverse = errors.mean(), self._module.inverse.loss(before, after, actions)
        self._module.descend(FORWARD_SHARE * forward + (1 - FORWARD_SHARE) * inverse, self.learning_rate, self.name)
        self._module.scale.observe(errors)
        return {"forward_loss": forward.item(), "inverse_loss": inverse.item()}

    def _build(self) -> Trainable:
        module = Trainable()
        module.standardize, module.scale = Standardizer(self._observations), BonusScale()
        module.inverse = InverseModel(self._observations, self._actions, self.hidden_size, FEATURES)
        module.predict = mlp(FEATURES + self._actions.encoded_size, self.hidden_size, FEATURES)
        return module

    def _step_scorer(self) -> StepScorer:
        module = self._module
        standardize = module.standardize.in_numpy()
        features, predict = in_numpy(module.inverse.features), in_numpy(module.predict)
        scale = np.full(FEATURES, module.scale.factor() / FEATURES if module.scale.count else 0, np.float32)

        def score(step: Step, _: np.ndarray) -> np.ndarray:
            count = len(step["done"])
            both = features(standardize(combine(np.concatenate, [step["obs"], step["reached"]])))
            errors = predict(np.concatenate([both[:count], self._encoded(step)], axis=1)) - both[count:]
            bonus = np.square(errors).dot(scale)
            return np.minimum(bonus, 1 / abs(self.strength)) if self.strength else bonus

        return score

    def _features(self, steps: Steps, learn: bool) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Those before and after each step, and its encoded action."""
        features = self._module.inverse.features(self._module.standardize(steps.obs, learn))
        before = self._tensor(steps.before)
        actions = self._tensor(self._actions.encode(steps.actions))
        return features.index_select(0, before), features.index_select(0, before + 1), actions

    def _errors(self, before: torch.Tensor, after: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        # Detached, or the features would drift towards whatever is easiest to predict.
        predicted = self._module.predict(torch.cat([before.detach(), actions], dim=1))
        return (predicted - after.detach()).square().mean(dim=1)
