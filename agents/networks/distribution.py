"""Gaussian values and categorical branches in torch. `kernel_distribution` is its twin, and draws the same noise."""

from collections.abc import Callable
from functools import cached_property, partialmethod
from typing import Any, Self, cast

import torch
from stable_baselines3.common.distributions import DiagGaussianDistribution, TanhBijector
from torch import nn
from torch.distributions import Bernoulli, Normal

from recall_rl.agents.kernels.actions import HALF_LOG_TWO_PI
from recall_rl.agents.networks.encoder import one_hot
from recall_rl.base.spaces.actions import ActionSpec

# Its probability is exactly 0 in float32, yet it is finite, so that entropies and gradients stay finite.
FORBIDDEN_LOGIT = -1e30


class ActionDistribution:
    """Actions are float32 [rows, width], as `ActionSpec` has them. A squashed spec's values go through tanh.

    :param outputs: [rows, ·]: the means, then a logit for each choice, or one for each element of a MultiBinary, or one
        for each cell that two branches name together.
    :param log_std: Broadcasts to the means.
    :param noise: Gives what is added to the means, where that is not fresh Gaussian noise, as with gSDE.
    """

    def __init__(
        self,
        spec: ActionSpec,
        outputs: torch.Tensor,
        log_std: torch.Tensor | None = None,
        masks: torch.Tensor | None = None,
        noise: Callable[[], torch.Tensor] | None = None,
    ) -> None:
        self.spec, self.outputs, self._noise = spec, outputs, noise
        self.mean = outputs[:, : spec.continuous] if spec.branches else outputs
        self.log_std = outputs.new_zeros(()) if log_std is None else log_std
        self.logits = outputs[:, spec.continuous :] if spec.continuous else outputs
        if spec.is_binary and int(outputs.shape[1]) == spec.width:  # each logit is set against zero
            self.logits = torch.stack([0 * outputs, outputs], dim=2).flatten(1)
        self._scored = spec.scored_by(int(outputs.shape[1]))
        if masks is not None:
            masks = masks if self._scored is spec else spec.cell_masks(masks)
            self.logits = torch.where(masks, self.logits, self.logits.new_tensor(FORBIDDEN_LOGIT))

    @classmethod
    def of(cls, spec: ActionSpec, other: Any) -> Self:
        """The same distribution as one of SB3's."""
        inner = other if isinstance(other, cls) else other.distribution
        if isinstance(inner, cls):
            return inner
        if isinstance(inner, Normal):
            return cls(spec, inner.mean, inner.stddev.log())
        parts = inner if isinstance(inner, list) else [inner]
        return cls(spec, inner.logits if isinstance(inner, Bernoulli) else torch.cat([p.logits for p in parts], dim=1))

    @cached_property
    def log_probs(self) -> list[torch.Tensor]:
        """[rows, choices] for each branch."""
        return [branch.log_softmax(dim=1) for branch in _branches(self._scored, self.logits)]

    def get_actions(self, deterministic: bool = False) -> torch.Tensor:
        parts = []
        if self.spec.continuous:
            parts.append(self.squash(self.mean) if deterministic else self.sample_values()[0])
        if self.spec.branches:  # the largest probability over exponential noise is a categorical draw
            scores = self.logits if deterministic else self.logits - torch.empty_like(self.logits).exponential_().log()
            parts.append(likeliest_choices(self.spec, scores).to(self.logits.dtype))
        return torch.cat(parts, dim=1)

    sample, mode = partialmethod(get_actions, False), partialmethod(get_actions, True)  # as SB3 names them

    def sample_values(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Continuous values that gradients flow through, and their log-probability [rows]."""
        std = self.log_std.exp()
        noise = torch.randn_like(self.mean) if self._noise is None else self._noise() / std
        values = self.squash(self.mean + noise * std)
        return values, self._log_density(noise, values)

    def relax(self) -> tuple[torch.Tensor, torch.Tensor]:
        """An encoded action with gradients: sampled values, then each choice's probability in place of a one-hot.

        Also the entropies [rows, parts]: an estimate for the values if there are any, then each branch's.
        """
        encoded, entropies = [branch.exp() for branch in self.log_probs], self._branch_entropies()
        if self.spec.continuous:
            values, log_prob = self.sample_values()
            encoded, entropies = [values, *encoded], [-log_prob, *entropies]
        return torch.cat(encoded, dim=1), torch.stack(entropies, dim=1)

    def log_prob(self, actions: torch.Tensor) -> torch.Tensor:
        actions, count = actions.reshape(-1, self.spec.width), self.spec.continuous
        terms = self.choice_log_probs(actions)
        if count:
            values = actions[:, :count]
            unsquashed = TanhBijector.inverse(values) if self.spec.squashed else values
            terms.append(self._log_density((unsquashed - self.mean) / self.log_std.exp(), values))
        return sum(terms[1:], terms[0])

    def choice_log_probs(self, actions: torch.Tensor) -> list[torch.Tensor]:
        """[rows] for each branch."""
        choices = actions[:, self.spec.continuous :] if self._scored is self.spec else self.spec.cells_of(actions)
        choices = choices.long()
        return [branch.gather(1, choices[:, [index]])[:, 0] for index, branch in enumerate(self.log_probs)]

    def entropy(self) -> torch.Tensor | None:
        """None for squashed values, which have no formula."""
        terms = self._branch_entropies()
        if self.spec.continuous:
            if self.spec.squashed:
                return None
            terms.append((self.log_std + 0.5 + HALF_LOG_TWO_PI).expand_as(self.mean).sum(dim=1))
        return sum(terms[1:], terms[0])

    def barrier(self) -> torch.Tensor:
        """Minus the mean log-probability of the allowed choices, summed over the branches."""
        means = (
            (branch * (on := branch > FORBIDDEN_LOGIT / 2)).sum(dim=1) / on.sum(dim=1) for branch in self.log_probs
        )
        return -sum(means, self.outputs.new_zeros(len(self.outputs)))

    def squash(self, values: torch.Tensor) -> torch.Tensor:
        return values.tanh() if self.spec.squashed else values

    def _log_density(self, noise: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        surprise = 0.5 * noise.square() + self.log_std + HALF_LOG_TWO_PI
        return -(surprise + (1 - values.square() + 1e-6).log() if self.spec.squashed else surprise).sum(dim=1)

    def _branch_entropies(self) -> list[torch.Tensor]:
        return [-(branch.exp() * branch).sum(dim=1) for branch in self.log_probs]


class HybridDistribution(DiagGaussianDistribution):
    """Continuous values and discrete choices in one action, behind SB3's interface."""

    distribution: ActionDistribution  # type: ignore[assignment]

    def __init__(self, spec: ActionSpec) -> None:
        super().__init__(spec.continuous)
        self.spec = spec

    def proba_distribution_net(self, latent_dim: int, log_std_init: float = 0.0) -> tuple[nn.Module, nn.Parameter]:
        log_std = nn.Parameter(torch.full((self.action_dim,), float(log_std_init)))
        return nn.Linear(latent_dim, self.spec.encoded_size), log_std

    def proba_distribution(self, mean_actions: torch.Tensor, log_std: torch.Tensor) -> Self:
        self.distribution = ActionDistribution(self.spec, mean_actions, log_std)
        return self

    def log_prob(self, actions: torch.Tensor) -> torch.Tensor:
        return self.distribution.log_prob(actions)

    def entropy(self) -> torch.Tensor:
        return cast(torch.Tensor, self.distribution.entropy())

    def sample(self) -> torch.Tensor:
        return self.distribution.get_actions()

    def mode(self) -> torch.Tensor:
        return self.distribution.get_actions(deterministic=True)


def encode_actions(spec: ActionSpec, values: torch.Tensor, choices: torch.Tensor | None = None) -> torch.Tensor:
    """`ActionSpec.encode` in torch, from whole actions, or from their values and their choices apart."""
    if choices is None:
        values, choices = values.reshape(-1, spec.width).float().split([spec.continuous, len(spec.branches)], dim=1)
    parts = [one_hot(choices, spec.one_hot)] if spec.branches else []
    if spec.continuous:
        scaled = values if spec.squashed else (values - values.new_tensor(spec.centre)) / values.new_tensor(spec.radius)
        parts.insert(0, scaled.clamp(-1, 1))
    return torch.cat(parts, dim=1)


def likeliest_choices(spec: ActionSpec, logits: torch.Tensor) -> torch.Tensor:
    """Int64 [rows, branches]."""
    if spec.scored_by(int(logits.shape[1])) is not spec:  # in floats, which every export can divide
        cells, width = logits.argmax(dim=1, keepdim=True).float(), spec.branches[1]
        rows = ((cells + 0.5) / width).floor()
        return torch.cat([rows, cells - width * rows], dim=1).long()
    return torch.cat([branch.argmax(dim=1, keepdim=True) for branch in _branches(spec, logits)], dim=1)


def branch_logits(spec: ActionSpec, logits: torch.Tensor) -> torch.Tensor:
    """[rows, mask size]. Where cells are scored jointly, each row and column gets the logit of its best."""
    if spec.scored_by(int(logits.shape[1])) is spec:
        return logits
    cells = logits.reshape(-1, *spec.branches)
    return torch.cat([cells.amax(dim=2), cells.amax(dim=1)], dim=1)


def _branches(spec: ActionSpec, logits: torch.Tensor) -> list[torch.Tensor]:
    sizes = list(spec.branches)
    return list(logits.split(sizes, dim=1)) if len(sizes) > 1 else [logits] * len(sizes)
