"""The networks, in torch."""

from copy import deepcopy
from typing import ClassVar

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from recall_rl.agents.acting.actor import Sequences
from recall_rl.agents.checkpoints.transfer import CORE_INPUT, ENCODER_AXES, Axes
from recall_rl.agents.cores.core import Core
from recall_rl.agents.cores.stack import Stack
from recall_rl.agents.learners.predictive.settings import PredictiveSettings
from recall_rl.agents.networks.distribution import ActionDistribution, encode_actions
from recall_rl.agents.networks.encoder import Encoder
from recall_rl.agents.networks.norm_relu import NormReLU
from recall_rl.agents.networks.slots import Slotted
from recall_rl.agents.networks.timelines import OneStep, Packed
from recall_rl.agents.networks.trunk import as_tensors
from recall_rl.base.arrays import Rows
from recall_rl.base.spaces.actions import ActionSpec
from recall_rl.base.spaces.observations import ObservationSpec
from recall_rl.base.spaces.slots import match_slots

DEFAULT_HORIZON = 128
LARGEST_CHANGE = 8.0  # times the usual
PREDICTOR_FEATURES = 64
LOG_STD_CENTRE, LOG_STD_REACH = -1.5, 2.5
SCORE_LOGITS = 10  # for each usual reward that a slot foresees


def _beliefs(rest: str = "") -> list[str]:
    """Their layouts, without slots and with, before the `rest` of a layer's inputs."""
    return [f"F {scores} K {rest}" for scores in ("", "M", "X")]


def mlp(inputs: int, width: int, outputs: int) -> nn.Sequential:
    last = nn.Linear(width, outputs)
    last.weight.data *= 0.1
    nn.init.zeros_(last.bias)
    return nn.Sequential(nn.Linear(inputs, width), NormReLU(width), nn.Linear(width, width), NormReLU(width), last)


class Memory(nn.Module):
    """Reads a step's features, their change and the last action. Its belief is those features and the core's output.

    Its state is the core's, and then the last step's features, a 1 and the last action.
    """

    usual_change: torch.Tensor

    def __init__(self, observation_space: spaces.Space, actions: ActionSpec, settings: PredictiveSettings) -> None:
        super().__init__()
        slots = match_slots(ObservationSpec(observation_space), actions, settings.slots, settings.previous_step)
        self.encoder = Encoder(
            observation_space, normalize_observations=True, patches=True, adapt_units=True, slots=slots
        )
        self.feature_size = features = self.encoder.features_dim
        self.action_size = actions.encoded_size * settings.previous_step
        inputs = features + (features + actions.encoded_size) * settings.previous_step
        self.core: Core = Stack(settings.core, inputs, settings.memory_size, settings.memory_horizon or DEFAULT_HORIZON)
        self.choices = actions.scored_by(slots.size) if slots and slots.is_joint else actions
        self.use_kernels = settings.use_kernels
        self._score_columns = None  # of a belief, for each choice; below `features` where it has no slot
        if slots:
            self.core = Slotted(self.core, slots, self.encoder, actions, self.action_size)
            own = np.arange(self.choices.mask_size) - (slots.first - actions.continuous)
            self._score_columns = np.where((own >= 0) & (own < slots.size), features + own, 0)
        self.belief_size = features + self.core.memory_size
        self.state_size = self.core.state_size + (features + 1 + actions.encoded_size) * settings.previous_step
        self.register_buffer("usual_change", torch.ones(features))

    def has_seen_steps(self) -> bool:
        return bool((self.usual_change != 1).any())

    def scores(self, beliefs: Rows) -> Rows:
        """[rows, choices]: the slots' part of each choice's predicted reward, or just 0. For tensors or arrays."""
        if (columns := self._score_columns) is None:
            return 0
        if isinstance(beliefs, np.ndarray):
            return beliefs.take(columns, axis=1) * (columns > 0)
        return beliefs.index_select(1, beliefs.new_tensor(columns).long()) * beliefs.new_tensor(columns > 0)

    def forward(self, obs: Rows, state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        inputs = features = self.encoder(obs)
        size, kept = self.core.state_size, []
        if self.action_size:
            end = size + self.feature_size
            before, has_begun, action = state[:, size:end], state[:, end : end + 1], state[:, end + 1 :]
            inputs = torch.cat([features, change_of(features, before, self.usual_change) * has_begun, action], dim=1)
            kept = [features, 0 * has_begun + 1]
        output, after = OneStep().run(self.core, inputs, state[:, :size])
        return torch.cat([features, output], dim=1), torch.cat([after, *kept], dim=1)


def change_of(features: Rows, before: Rows, usual: Rows) -> Rows:
    """For tensors or arrays."""
    return ((features - before) / usual).clip(-LARGEST_CHANGE, LARGEST_CHANGE)


class Actor(nn.Module):
    """`head` gives the means, the logits and then the spreads."""

    axes: ClassVar[Axes] = {
        rf"memory\.core\.{CORE_INPUT}": (1, ["F F A K", "F K"]),
        r"memory\.usual_change": (0, ["F"]),
        r"head\.0\.weight": (1, _beliefs()),
        r"head\.4\.\w+": (0, ["C L C", "X"]),
        **ENCODER_AXES,
    }

    def __init__(self, observations: ObservationSpec, actions: ActionSpec, memory: Memory, head: nn.Sequential) -> None:
        super().__init__()
        self.observations, self.actions, self.memory, self.head = observations, actions, memory, head
        self.state_size, self.previous_action_size = memory.state_size, memory.action_size

    def forward(
        self, obs: Rows, state: torch.Tensor, masks: torch.Tensor | None
    ) -> tuple[ActionDistribution, torch.Tensor]:
        beliefs, after = self.memory(obs, state)
        return self.distribution(beliefs, masks), after

    def unroll(self, sequences: Sequences) -> ActionDistribution:
        memory, pieces = self.memory, sequences.pieces
        obs, actions, masks = (as_tensors(part, memory.usual_change.device) for part in sequences[1:])
        inputs = features = memory.encoder(obs)
        if memory.action_size:  # the first rows have no step before them, and the rest follow these
            before, later = torch.as_tensor(pieces.previous_rows(), device=actions.device), features[pieces.count :]
            change = change_of(later, features[before], memory.usual_change)
            last = torch.cat([change, encode_actions(self.actions, actions[before])], dim=1)
            inputs = torch.cat([features, nn.functional.pad(last, (0, 0, pieces.count, 0))], dim=1)
        state = features.new_zeros(pieces.count, memory.core.state_size)
        outputs, _ = Packed(pieces, memory.use_kernels).run(memory.core, inputs, state)
        return self.distribution(torch.cat([features, outputs], dim=1), masks)

    def distribution(self, beliefs: torch.Tensor, masks: torch.Tensor | None) -> ActionDistribution:
        outputs, spec, scores = self.head(beliefs), self.memory.choices, SCORE_LOGITS * self.memory.scores(beliefs)
        if not spec.continuous:
            return ActionDistribution(self.actions, outputs + scores, None, masks)
        log_std = LOG_STD_CENTRE + LOG_STD_REACH * outputs[:, spec.encoded_size :].tanh()
        parts = [outputs[:, : spec.continuous]]
        parts += [outputs[:, spec.continuous : spec.encoded_size] + scores] if spec.branches else []
        return ActionDistribution(self.actions, torch.cat(parts, dim=1), log_std, masks)


class Predictor(nn.Module):
    """What follows a belief and an action. As in a critic, values go in, and each choice has an output of its own."""

    axes: ClassVar[Axes] = {
        r"hidden\.0\.weight": (1, _beliefs("C")),
        r"reward\.\w+|gates": (0, ["M", "X"]),
        r"outcome\.\w+": (0, ["F 1"]),
    }

    def __init__(self, memory: Memory, actions: ActionSpec, width: int) -> None:
        super().__init__()
        first, second = nn.Linear(memory.belief_size + actions.continuous, width), nn.Linear(width, PREDICTOR_FEATURES)
        for layer in first, second:
            layer.weight.data *= 1.7
        self.hidden = nn.Sequential(first, nn.ReLU(), second, nn.ReLU())
        self.reward = nn.Linear(PREDICTOR_FEATURES, actions.mask_size or 1)
        self.gates = nn.Parameter(0.3 * torch.randn(actions.mask_size, PREDICTOR_FEATURES))
        self.outcome = nn.Linear(PREDICTOR_FEATURES, memory.feature_size + 1)  # the change, and the ending
        for layer in self.reward, self.outcome:
            layer.weight.data *= 0.1


class Networks(nn.Module):
    """`actor` plays. Its head is a running average of that of `explorer`, which learns. They share the memory."""

    def __init__(
        self, observation_space: spaces.Space, action_space: spaces.Space, settings: PredictiveSettings
    ) -> None:
        super().__init__()
        observations, spec = ObservationSpec(observation_space), ActionSpec(action_space, squashed=True)
        memory, width = Memory(observation_space, spec, settings), settings.width
        actions, spec = spec, memory.choices
        head = mlp(memory.belief_size, width, spec.encoded_size + spec.continuous)
        head.get_parameter("4.bias").data[spec.encoded_size :] = 0.5  # a wide spread to start from
        self.explorer, self.actor = (Actor(observations, actions, memory, one) for one in (head, deepcopy(head)))
        self.predictor, inputs = Predictor(memory, spec, width), memory.belief_size + spec.continuous
        self.critics = nn.ModuleList(mlp(inputs + PREDICTOR_FEATURES, width, spec.mask_size or 1) for _ in range(2))
        vars(head)["axes"] = {r"0\.weight": (1, _beliefs()), r"4\.\w+": (0, ["C L C", "X"])}
        vars(self.critics)["axes"] = {
            r"\d\.0\.weight": (1, _beliefs(f"C {PREDICTOR_FEATURES}")),
            r"\d\.4\.\w+": (0, ["M", "X"]),
        }
        self.targets = deepcopy(self.critics)

    def shrink_memory_weights(self, factor: float) -> None:
        """So the actor and the critics read only what of the memory keeps helping them, and fit less noise."""
        memory = self.actor.memory
        for network in self.explorer.head, *self.critics:
            next(network.parameters()).data[:, memory.feature_size : memory.belief_size] *= factor


def value_of(outputs: Rows, encoded: Rows, actions: ActionSpec) -> Rows:
    """[..., rows], from an output for each choice. An action's value is the mean of its choices'."""
    if not actions.branches:
        return outputs[..., 0]
    return (outputs * encoded[:, actions.continuous :]).sum(-1) / len(actions.branches)
