"""One step of a model's actor, from raw observations, in a form that can be traced."""

from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.distributions import StateDependentNoiseDistribution
from torch import nn

from recall_rl.agents.acting.predict import requires_masks
from recall_rl.agents.acting.runners import network_of
from recall_rl.agents.acting.snapshot import frozen_copy
from recall_rl.agents.policies.encoder import Encoder, one_hot
from recall_rl.agents.policies.network import FORBIDDEN_LOGIT
from recall_rl.agents.sac.network import LOG_STD_RANGE, SoftNetwork
from recall_rl.base.arrays import SINGLE, unnamed
from recall_rl.base.spaces.actions import MASK_KEY


class Step(NamedTuple):
    """Each is [B, columns], or None if there is no action of that kind."""

    mean: Any  # of the Gaussian, before any squashing
    std: Any
    logits: Any  # the branches side by side, with the masks applied
    choices: Any  # the likeliest of each branch, as int64
    state: torch.Tensor  # with the likeliest action as the previous one


class Actor(nn.Module):
    """Holds a copy of the policy on the CPU, so that an export leaves the model as it was."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.policy = frozen_copy(model.policy).cpu()
        vars(self.policy)["use_kernels"] = False
        self.network: Any = network_of(self.policy)
        if getattr(self.network, "is_foreign", False):
            raise ValueError(
                f"{type(self.policy).__name__} has a forward pass of its own, which cannot be exported. "
                "Use MemoryPolicy with a Core or features extractor of your own."
            )
        self.cores = nn.ModuleList(self.network.cores[:1])
        self.sensors = self.network.observations.sensors
        self.actions, self.layout = self.network.actions, self.network.layout
        self.normalizer = model._normalizer()
        self.requires_masks = requires_masks(model.policy)
        self.channels_last: list[str] = list(model._channels_last)
        self.sees_masks = bool(self.actions.branches) and MASK_KEY in self.sensors
        # For each continuous value, whether its Box holds integers.
        self.is_whole = np.array([part.low.dtype.kind != "f" for part in self.parts.values() for _ in part.low], bool)

    def forward(self, obs: dict[str, torch.Tensor], state: torch.Tensor, masks: torch.Tensor | None) -> Step:
        """`obs` has the shapes of `sensors`, `state` is zero where an episode starts, and `masks` is bool."""
        spec = self.actions
        features = self.network.features(unnamed({key: self._normalized(key, obs[key]) for key in self.sensors}))
        memory, after = self._recall(features, state)
        outputs, std = self._head(features, memory)
        mean = logits = choices = None
        if spec.continuous:
            mean = outputs[:, : spec.continuous] if spec.branches else outputs
            std = std + 0 * mean  # a row for each of the batch
        if spec.branches:
            logits = outputs[:, spec.continuous :] if spec.continuous else outputs
            if self.sees_masks:
                seen = obs[MASK_KEY].reshape(-1, spec.mask_size).float() > 0
                masks = seen if masks is None else masks & seen
            if masks is not None:
                logits = torch.where(masks, logits, torch.tensor(FORBIDDEN_LOGIT))
            choices = self.likeliest(logits)
        if self.layout.action_size:
            encoded = [] if mean is None else [self._encoded(mean)]
            encoded += [] if choices is None else [one_hot(choices, spec.one_hot)]
            after = torch.cat([after] * bool(self.layout.core_size) + encoded, dim=1)
        return Step(mean, std, logits, choices, after)

    def likeliest(self, logits: torch.Tensor) -> torch.Tensor:
        branches = logits.split(list(self.actions.branches), dim=1) if len(self.actions.branches) > 1 else [logits]
        return torch.cat([branch.argmax(dim=1, keepdim=True) for branch in branches], dim=1)

    def scaled(self, values: torch.Tensor) -> torch.Tensor:
        """A Gaussian's values as the env's, still float32."""
        spec = self.actions
        if spec.squashed:
            values = values.tanh() * constant(spec.radius) + constant(spec.centre)
        if self.is_whole.any():
            values = torch.where(torch.from_numpy(self.is_whole), values.round(), values)
        return values.maximum(constant(spec.low)).minimum(constant(spec.high))

    @property
    def parts(self) -> dict[str, Any]:
        """The `ActionSpec` of each array that the env takes."""
        return self.actions.parts or {SINGLE: self.actions}

    @property
    def standardizers(self) -> list[Encoder]:
        """The policy's encoders that keep running statistics."""
        return [part for part in self.policy.modules() if isinstance(part, Encoder) and part.normalize_observations]

    @property
    def normalized_keys(self) -> list[str]:
        keys = {*(self.normalizer.means if self.normalizer else ())}
        for encoder in self.standardizers:
            keys |= {key for key, sensor in encoder.flat.items() if isinstance(sensor.space, spaces.Box)}
        return sorted(keys)

    def part_of(self, key: str, values: Any, choices: Any) -> Any:
        """The columns that belong to one of `parts`."""
        spec, part = self.actions, self.parts[key]
        rows, first = (values, 0) if part.continuous else (choices, spec.continuous)
        if part.width == (spec.continuous if part.continuous else len(spec.branches)):
            return rows
        return rows[:, spec.columns[key].start - first : spec.columns[key].stop - first]

    def _normalized(self, key: str, rows: torch.Tensor) -> torch.Tensor:
        if self.normalizer is None or key not in self.normalizer.means:
            return rows
        mean, limit = self.normalizer.means[key], self.normalizer.limit
        if rows.dtype == torch.float64:
            centred = (rows - torch.tensor(mean, dtype=torch.float64)).float()
        else:  # in two terms, as one float32 would blur a mean that is large beside the deviation
            centred = rows.float() - constant(mean) - constant(mean - np.float32(mean))
        return (centred / constant(self.normalizer.deviations[key])).clamp(-limit, limit)

    def _recall(self, features: torch.Tensor, state: torch.Tensor) -> tuple[Any, torch.Tensor]:
        """The core's output and its part of the state."""
        if not self.cores:
            return None, state
        size = self.layout.core_size
        if self.layout.action_size:
            features, state = torch.cat([features, state[:, size:] if size else state], dim=1), state[:, :size]
        starts = torch.zeros(1, features.shape[0], dtype=torch.bool)
        memory, after = self.cores[0](features[None], state, starts)
        return memory.flatten(0, 1), after if size else state

    def _head(self, features: torch.Tensor, memory: Any) -> tuple[torch.Tensor, Any]:
        """The means and then a logit for every choice; and the standard deviations."""
        spec, is_soft = self.actions, isinstance(self.network, SoftNetwork)
        if is_soft:
            owner, latent = self.policy.actor, self.network.latent(features, memory)
            outputs = owner.mu(latent)
        else:
            owner, latent = self.policy, self.policy.mlp_extractor.forward_actor(memory)
            outputs = owner.action_net(latent)
        if spec.is_binary and not is_soft:  # one logit stands for both values
            return torch.stack([0 * outputs, outputs], dim=2).flatten(1), None
        if not spec.continuous:
            return outputs, None
        if isinstance(noise := owner.action_dist, StateDependentNoiseDistribution):
            return outputs, (latent**2 @ noise.get_std(owner.log_std) ** 2 + noise.epsilon).sqrt()
        return outputs, (owner.log_std(latent).clamp(*LOG_STD_RANGE) if is_soft else owner.log_std).exp()

    def _encoded(self, mean: torch.Tensor) -> torch.Tensor:
        spec = self.actions
        return mean.tanh() if spec.squashed else ((mean - constant(spec.centre)) / constant(spec.radius)).clamp(-1, 1)


def constant(values: Any) -> torch.Tensor:
    return torch.from_numpy(np.array(values, np.float32))
