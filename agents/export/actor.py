"""One step of a learner's actor, from the env's own observations to its own actions, in a form that can be traced."""

import json
import math
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.base_class import BaseAlgorithm
from torch import Tensor, nn

from recall_rl.agents.acting.actor import Actor, NetworkActor
from recall_rl.agents.acting.snapshot import frozen_copy, plays_sampled, requires_masks
from recall_rl.agents.export.description import FORMAT_VERSION, describe_space
from recall_rl.agents.networks.distribution import encode_actions, likeliest_choices
from recall_rl.agents.networks.encoder import Encoder
from recall_rl.agents.sb3.checkpoints.carried import channels_last, normalizer_of
from recall_rl.base.arrays import SINGLE, unnamed
from recall_rl.base.spaces.actions import ActionSpec, mask_keys

Tensors = dict[str, Tensor]


class Outputs(NamedTuple):
    """Each is [B, columns], with no columns if there is no action of that kind."""

    mean: Tensor  # of the Gaussian, before any squashing
    std: Tensor
    logits: Tensor  # the branches side by side, with the masks applied
    memory: Tensor  # the next state, but for the action


class Action(NamedTuple):
    values: Tensor  # in the env's units, as float32
    choices: Tensor  # one for each branch, as int64
    state: Tensor  # with this action as the previous one


class RawActor(nn.Module):
    """Holds a copy of the actor on the CPU, so that an export leaves the model as it was."""

    def __init__(self, model: BaseAlgorithm) -> None:
        super().__init__()
        self.inner = inner = cast(Actor, frozen_copy(_actor_of(model)).cpu())
        self.sensors, self.actions = inner.observations.sensors, inner.actions
        self.state_size, self.previous_action_size = inner.state_size, inner.previous_action_size
        self.normalizer = normalizer_of(model)
        self.channels_last: list[str] = channels_last(model)
        self.mask_keys = mask_keys(self.sensors) if self.actions.branches else []
        self.requires_masks, self.plays_sampled = bool(requires_masks(model.policy)), plays_sampled(model.policy)
        self.needs_masks = self.requires_masks and not self.mask_keys  # beside the observation
        # For each continuous value, whether its Box holds integers.
        self.is_whole = np.array([part.low.dtype.kind != "f" for part in self.parts.values() for _ in part.low], bool)

    @cached_property
    def logit_size(self) -> int:
        """More than the masks' size where cells are scored jointly."""
        obs = {key: torch.zeros(1, *one.shape) for key, one in self.sensors.items()}
        return int(self(obs, torch.zeros(1, self.state_size)).logits.shape[1])

    def forward(self, obs: Tensors, state: Tensor, masks: Tensor | None = None) -> Outputs:
        """`obs` has the shapes of `sensors`, and `masks` is bool. `state` is zero at an episode's start."""
        if self.mask_keys:
            shown = torch.cat([obs[key].flatten(1).float() for key in self.mask_keys], dim=1) > 0
            masks = shown if masks is None else masks & shown
        seen = unnamed({key: self._normalized(key, obs[key]) for key in obs})
        distribution, memory = self.inner(seen, state, masks)
        std = distribution.log_std.exp() + 0 * distribution.mean  # a row for each
        return Outputs(distribution.mean, std, distribution.logits if self.actions.branches else std[:, :0], memory)

    def act(self, outputs: Outputs, normal: Tensor | None = None, gumbel: Tensor | None = None) -> Action:
        """The likeliest action, or the sample that this noise on the means and the logits gives."""
        spec, state = self.actions, outputs.memory
        values, choices = outputs.mean if normal is None else outputs.mean + outputs.std * normal, outputs.logits
        values = values.tanh() if spec.squashed else values
        if spec.branches:
            choices = likeliest_choices(spec, choices if gumbel is None else choices + gumbel)
        if self.previous_action_size:
            taken = encode_actions(spec, values, choices)
            # Unity refuses a graph that has an empty tensor.
            state = torch.cat([state, taken], dim=1) if self.state_size > self.previous_action_size else taken
        return Action(self._scaled(values), choices, state)

    @property
    def parts(self) -> dict[str, ActionSpec]:
        """One for each array that the env takes."""
        return self.actions.parts or {SINGLE: self.actions}

    def part_of(self, key: str, action: Action) -> Tensor:
        """The columns that belong to one of `parts`."""
        spec, part = self.actions, self.parts[key]
        rows, first = (action.values, 0) if part.continuous else (action.choices, spec.continuous)
        if part.width == (spec.continuous if part.continuous else len(spec.branches)):
            return rows
        return rows[:, spec.columns[key].start - first : spec.columns[key].stop - first]

    def masks_as_observations(self, masks: Tensor) -> Tensors:
        """[B, mask_size], in the shapes of the sensors that show it."""
        parts, first = {}, 0
        for key in self.mask_keys:
            shape = self.sensors[key].shape
            parts[key], first = masks[:, first : first + math.prod(shape)].reshape(-1, *shape), first + math.prod(shape)
        return parts

    @property
    def encoder(self) -> Encoder | None:
        """The one that reads the observations, unless a user's extractor does."""
        encoders = (part for part in self.inner.modules() if isinstance(part, Encoder))
        return next((one for one in encoders if one._observation_space == self.inner.observations.space), None)

    def describe(self, **more: object) -> str:
        """The JSON that goes with an ONNX file or a SavedModel."""
        flat = encoder.flat if (encoder := self.encoder) and encoder.normalize_observations else {}
        boxes = [key for key, sensor in flat.items() if isinstance(sensor.space, spaces.Box)]
        fields = {
            "observation_space": describe_space(self.inner.observations.space),
            "normalized": sorted({*boxes, *(self.normalizer.means if self.normalizer else ())}),
            "action_space": describe_space(self.actions.space),
            "mask_branches": self.actions.branches,
            "requires_masks": self.requires_masks,
            "plays_sampled": self.plays_sampled,
            "state_size": self.state_size,
        }
        return json.dumps({"format_version": FORMAT_VERSION} | more | fields, allow_nan=False)

    def _scaled(self, values: Tensor) -> Tensor:
        """`ActionSpec.to_env` in torch."""
        spec = self.actions
        if spec.squashed:
            values = values * constant(spec.radius) + constant(spec.centre)
        if self.is_whole.any():
            values = torch.where(torch.from_numpy(self.is_whole), values.round(), values)
        return values.maximum(constant(spec.low)).minimum(constant(spec.high))

    def _normalized(self, key: str, rows: Tensor) -> Tensor:
        if self.normalizer is None or key not in self.normalizer.means:
            return rows
        mean, limit = self.normalizer.means[key], self.normalizer.limit
        if rows.dtype == torch.float64:
            centred = (rows - torch.tensor(mean, dtype=torch.float64)).float()
        else:  # in two terms, as one float32 would blur a mean that is large beside the deviation
            centred = rows.float() - constant(mean) - constant(mean - np.float32(mean))
        return (centred / constant(self.normalizer.deviations[key])).clamp(-limit, limit)


def _actor_of(model: BaseAlgorithm) -> nn.Module:
    if hasattr(model, "learner"):
        return model.learner.actor
    if isinstance(model, RecurrentPPO) or hasattr(getattr(model.policy, "actor", None), "memories"):
        return NetworkActor(model.policy)
    raise ValueError(
        f"A stock {type(model).__name__} with SB3's own policy cannot be exported. Recall's models can, and so can "
        "sb3-contrib's RecurrentPPO."
    )


def constant(values: np.ndarray) -> Tensor:
    return torch.from_numpy(np.array(values, np.float32))
