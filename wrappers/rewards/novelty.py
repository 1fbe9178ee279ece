"""An elliptical bonus within each episode, as in E3B (Henaff et al., 2022)."""

import numpy as np
import torch

from recall_rl.base.arguments import check_integer
from recall_rl.wrappers.rewards.bonus import BonusScale, InverseModel
from recall_rl.wrappers.rewards.networks import NeuralProvider, Standardizer, Steps, Trainable, as_numpy
from recall_rl.wrappers.rewards.provider import Batch

# Features have unit length. With a ridge this small, a first visit pays many times what a second one does.
RIDGE = 0.003
ROUNDING = 4e-6  # for each step that a float32 state has summed; in a long episode the ridge must stay above it
ROWS, CHUNK = 64, 64  # rows and observations solved for at once
SCALE_ROWS = 4  # of each update's, that the bonus's scale is measured on


class EpisodicNovelty(NeuralProvider):
    """Pays for reaching an observation unlike those seen earlier in the same episode.

    The bonus is log(1 + f' C⁻¹ f), where C sums the outer products of the episode's earlier features f. Without the
    logarithm, an episode's first steps would dwarf every later discovery.

    :param hidden_size: The width of its networks and features: about as many observations as it can tell apart.
    """

    def __init__(
        self,
        strength: float = 1.0,
        gamma: float = 0.99,
        learning_rate: float = 3e-4,
        name: str | None = None,
        *,
        hidden_size: int = 64,
    ) -> None:
        super().__init__(strength, gamma, learning_rate, name, hidden_size=check_integer("hidden_size", hidden_size, 2))
        self._traits = self._traits._replace(state_size=self.hidden_size**2)  # C, without the ridge

    @torch.no_grad()
    def evaluate(self, batch: Batch) -> np.ndarray:
        steps, state = self._steps(batch), batch.get("state")
        features = self._padded(steps, self._module.inverse.features(self._module.standardize(steps.obs)))
        groups = [slice(first, first + ROWS) for first in range(0, len(features), ROWS)]
        novelty = torch.cat([self._novelty(steps, features, state, rows) for rows in groups])
        if state is not None:  # a row's last observation is the first of the next stretch, and is counted there
            left = features[:, :-1].float() * torch.from_numpy(steps.mask)[..., None]
            state += as_numpy(left.mT @ left).reshape(state.shape)
        return steps.spread(self._module.scale(novelty))

    @torch.enable_grad()
    def update(self, batch: Batch) -> dict[str, float]:
        steps, module = self._steps(batch), self._module
        features = module.inverse.features(module.standardize(steps.obs, learn=True))
        before, actions = self._tensor(steps.before), self._tensor(self._actions.encode(steps.actions))
        loss = module.inverse.loss(features.index_select(0, before), features.index_select(0, before + 1), actions)
        module.descend(loss, self.learning_rate, self.name)
        module.scale.observe(self._novelty(steps, self._padded(steps, features), batch.get("state"), slice(SCALE_ROWS)))
        return {"inverse_loss": loss.item()}

    def _build(self) -> Trainable:
        module = Trainable()
        module.standardize, module.scale = Standardizer(self._observations), BonusScale()
        module.inverse = InverseModel(self._observations, self._actions, self.hidden_size, self.hidden_size)
        return module

    def _padded(self, steps: Steps, features: torch.Tensor) -> torch.Tensor:
        """[B, L+1, hidden_size], of unit length, and zero on the padding."""
        padded = np.zeros((*steps.seen.shape, self.hidden_size))
        padded[steps.seen] = as_numpy(features) / self.hidden_size**0.5
        return torch.from_numpy(padded)

    def _novelty(self, steps: Steps, features: torch.Tensor, state: np.ndarray | None, rows: slice) -> torch.Tensor:
        """The unscaled bonus of each step in `rows`."""
        features, size = features[rows], self.hidden_size
        covariance = features.new_zeros(len(features), size, size)
        if state is not None:
            covariance += torch.from_numpy(state[rows]).view(covariance.shape)
        diagonal = covariance.diagonal(dim1=1, dim2=2)
        diagonal += (ROUNDING * diagonal.sum(dim=1, keepdim=True)).clamp(min=RIDGE)
        parts, chunks = [], features.split(CHUNK, dim=1)
        for chunk in chunks:
            whitened = torch.linalg.solve_triangular(torch.linalg.cholesky_ex(covariance).L, chunk.mT, upper=False)
            # The squared diagonal of the Cholesky factor of I + F C⁻¹ F' is 1 + f' C⁻¹ f, with the rows above in C.
            gram = whitened.mT @ whitened + torch.eye(chunk.shape[1])
            parts.append(2 * torch.linalg.cholesky_ex(gram).L.diagonal(dim1=1, dim2=2).log())
            if len(parts) < len(chunks):
                covariance += chunk.mT @ chunk
        novelty = torch.cat(parts, dim=1)[:, 1:][torch.from_numpy(steps.mask[rows])]
        return novelty.nan_to_num(0, 0, 0).clamp(min=0).float().to(self.device)
