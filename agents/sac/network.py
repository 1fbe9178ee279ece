"""SAC's actor in torch."""

import math
from typing import Any, NamedTuple

import torch

from recall_rl.agents.cores.core import Core
from recall_rl.agents.policies.encoder import extract
from recall_rl.agents.policies.network import FORBIDDEN_LOGIT
from recall_rl.agents.policies.states import PairShape, StateLayout
from recall_rl.base.spaces.actions import ActionSpec
from recall_rl.base.spaces.observations import ObservationSpec

LOG_STD_RANGE = -20.0, 2.0  # as in SB3


class Choice(NamedTuple):
    values: torch.Tensor  # [rows, continuous], within ±1; gradients flow through the sample
    log_probs: list[torch.Tensor]  # [rows, choices] for each branch
    entropies: torch.Tensor  # [rows, parts]: an estimate for the values if there are any, then each branch's


class SoftNetwork:
    """A view of a policy's modules. It owns no weights."""

    def __init__(self, policy: Any) -> None:
        self.policy, self.actor = policy, policy.actor
        self.observations = ObservationSpec(policy.observation_space)
        self.actions = ActionSpec(policy.action_space, squashed=True)
        self.cores: list[Core] = list(policy.actor.memories)  # none or one
        core_size = sum(core.state_size for core in self.cores)
        action_size = self.actions.encoded_size if policy.previous_action else 0
        self.layout = StateLayout(PairShape(1, -(-(core_size + action_size) // 2)), core_size, action_size, False)

    def features(self, obs: Any, half: Any = None) -> torch.Tensor:
        """The actor's, unless `half` is a critic."""
        extractor = (self.actor if half is None else half).features_extractor
        return extract(extractor, obs, self.policy.observation_space, self.policy.normalize_images)

    def latent(self, features: torch.Tensor, memory: torch.Tensor | None) -> torch.Tensor:
        return self.actor.latent_pi(features if memory is None else torch.cat([memory, features], dim=1))

    def head(self, features: torch.Tensor, memory: torch.Tensor | None) -> torch.Tensor:
        """The means before tanh, then the logits."""
        return self.actor.mu(self.latent(features, memory))

    def choose(self, latent: torch.Tensor, masks: torch.Tensor | None, deterministic: bool = False) -> Choice:
        spec, actor = self.actions, self.actor
        outputs = actor.mu(latent)
        values, logits = outputs.split([spec.continuous, spec.mask_size], dim=1) if spec.branches else (outputs, None)
        entropies, log_probs = [], []
        if actor.use_sde:
            distribution = actor.action_dist.proba_distribution(values, actor.log_std, latent)
            values = distribution.get_actions(deterministic=deterministic)
            entropies.append(-distribution.log_prob(values))
        elif spec.continuous:
            log_std = actor.log_std(latent).clamp(*LOG_STD_RANGE)
            noise = torch.zeros_like(log_std) if deterministic else torch.randn_like(log_std)
            values = torch.addcmul(values, noise, log_std.exp()).tanh()
            surprise = noise.square().add_(math.log(2 * math.pi)).mul_(0.5)
            entropies.append((surprise + log_std + (1 - values * values + 1e-6).log()).sum(dim=1))
        if logits is not None:
            logits = logits if masks is None else logits.masked_fill(~masks, FORBIDDEN_LOGIT)
            log_probs = [branch.log_softmax(dim=1) for branch in logits.split(spec.branches, dim=1)]
            entropies += [-(branch.exp() * branch).sum(dim=1) for branch in log_probs]
        return Choice(values, log_probs, torch.stack(entropies, dim=1))
