"""One step of a model's actor, from raw observations, in a form that can be traced."""

import json
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from torch import nn

from recall_rl.agents.acting.predict import requires_masks
from recall_rl.agents.acting.runners import network_of
from recall_rl.agents.acting.snapshot import frozen_copy
from recall_rl.agents.export.description import FORMAT_VERSION, describe_space
from recall_rl.agents.networks.distribution import encode_actions, likeliest_choices
from recall_rl.agents.networks.encoder import Encoder
from recall_rl.agents.networks.network import Network
from recall_rl.agents.networks.timelines import OneStep
from recall_rl.agents.sb3.checkpoints.carried import channels_last, normalizer_of
from recall_rl.base.arrays import SINGLE, unnamed
from recall_rl.base.spaces.actions import MASK_KEY, ActionSpec


class Step(NamedTuple):
    """Each is [B, columns], or None if there is no action of that kind."""

    mean: Any  # of the Gaussian, before any squashing
    std: Any
    logits: Any  # the branches side by side, with the masks applied
    choices: Any  # the likeliest of each branch, as int64
    state: torch.Tensor  # with the likeliest action as the previous one


class Actor(nn.Module):
    """Holds a copy of the policy on the CPU, so that an export leaves the model as it was."""

    def __init__(self, model: BaseAlgorithm) -> None:
        super().__init__()
        self.policy = frozen_copy(model.policy).cpu()
        vars(self.policy)["use_kernels"] = False
        self.network: Any = network_of(self.policy)
        if self.network.own_forward:
            raise ValueError(
                f"{type(self.policy).__name__} has a forward pass of its own, which cannot be exported. "
                "Use MemoryPolicy with a Core or features extractor of your own."
            )
        self.cores = nn.ModuleList(filter(None, [self.network.trunk.core]))
        self.sensors = self.network.observations.sensors
        self.actions, self.layout = self.network.actions, self.network.layout
        self.normalizer = normalizer_of(model)
        self.requires_masks = requires_masks(model.policy)
        self.channels_last: list[str] = channels_last(model)
        self.sees_masks = bool(self.actions.branches) and MASK_KEY in self.sensors
        # For each continuous value, whether its Box holds integers.
        self.is_whole = np.array([part.low.dtype.kind != "f" for part in self.parts.values() for _ in part.low], bool)

    def forward(self, obs: dict[str, torch.Tensor], state: torch.Tensor, masks: torch.Tensor | None) -> Step:
        """`obs` has the shapes of `sensors`, `state` is zero where an episode starts, and `masks` is bool."""
        spec, trunk = self.actions, self.network.trunk
        features = trunk.encode(unnamed({key: self._normalized(key, obs[key]) for key in self.sensors}))
        seen, after = trunk.recall(features, state, OneStep())
        if self.sees_masks:
            shown = obs[MASK_KEY].reshape(-1, spec.mask_size).float() > 0
            masks = shown if masks is None else masks & shown
        distribution = Network.distribution(self.network, seen, masks)
        mean = std = logits = choices = None
        if spec.continuous:
            mean, std = distribution.mean, distribution.log_std.exp() + 0 * distribution.mean  # a row for each
        if spec.branches:
            logits, choices = distribution.logits, likeliest_choices(spec, distribution.logits)
        if trunk.action_size:
            values = distribution.squash(distribution.mean) if spec.continuous else seen
            after = trunk.remember(after, encode_actions(spec, values, seen if choices is None else choices))
        return Step(mean, std, logits, choices, after)

    def scaled(self, values: torch.Tensor) -> torch.Tensor:
        """A Gaussian's values as the env's, still float32."""
        spec = self.actions
        if spec.squashed:
            values = values.tanh() * constant(spec.radius) + constant(spec.centre)
        if self.is_whole.any():
            values = torch.where(torch.from_numpy(self.is_whole), values.round(), values)
        return values.maximum(constant(spec.low)).minimum(constant(spec.high))

    @property
    def parts(self) -> dict[str, ActionSpec]:
        """One for each array that the env takes."""
        return self.actions.parts or {SINGLE: self.actions}

    @property
    def standardizers(self) -> list[Encoder]:
        """The actor's encoders that keep running statistics."""
        parts = self.network.trunk.extractor.modules()
        return [part for part in parts if isinstance(part, Encoder) and part.normalize_observations]

    def describe(self, **more: object) -> str:
        """The JSON that goes with every export."""
        boxes = [key for one in self.standardizers for key in one.flat if isinstance(one.flat[key].space, spaces.Box)]
        fields = {
            "observation_space": describe_space(self.network.observations.space),
            "normalized": sorted({*boxes, *(self.normalizer.means if self.normalizer else ())}),
            "action_space": describe_space(self.actions.space),
            "mask_branches": self.actions.branches,
            "requires_masks": bool(self.requires_masks),
            "state_size": self.layout.size,
        }
        return json.dumps({"format_version": FORMAT_VERSION} | more | fields, allow_nan=False)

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


def constant(values: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.array(values, np.float32))
