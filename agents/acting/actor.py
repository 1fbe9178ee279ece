"""The part of a learner that acts, as `Agent`, export and cloning see it."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import nn

from recall_rl.agents.acting.runners import network_of
from recall_rl.agents.networks.distribution import ActionDistribution, encode_actions
from recall_rl.agents.networks.kernel_distribution import NOT_FINITE
from recall_rl.agents.networks.network import Network
from recall_rl.agents.networks.timelines import OneStep, Packed
from recall_rl.agents.networks.trunk import as_tensors
from recall_rl.base.arrays import Arrays, Rows, map_arrays
from recall_rl.base.pieces import Pieces
from recall_rl.base.spaces.actions import ActionSpec
from recall_rl.base.spaces.observations import ObservationSpec


class Actor(Protocol):
    """A torch module that takes one step. It may add `unroll(sequences)`, if that is faster than stepping."""

    observations: ObservationSpec
    actions: ActionSpec
    state_size: int  # a row of zeros is a fresh episode
    previous_action_size: int  # 0, or how many of the state's last columns hold the encoded previous action

    def __call__(
        self, obs: Rows, state: torch.Tensor, masks: torch.Tensor | None
    ) -> tuple[ActionDistribution, torch.Tensor]:
        """The next state comes without the action's columns."""

    def parameters(self) -> Iterator[nn.Parameter]: ...
    def modules(self) -> Iterator[nn.Module]: ...


class Sequences(NamedTuple):
    """Arrays whose rows are in the order of `pieces`, each of which begins with an empty memory."""

    pieces: Pieces
    observations: Arrays
    actions: np.ndarray  # [rows, action width]
    masks: np.ndarray | None


class ActorPolicy:
    """The `Policy` protocol for any actor, in torch."""

    def __init__(self, actor: Actor) -> None:
        self.actor, self.observations, self.actions = actor, actor.observations, actor.actions
        self.state_size = actor.state_size

    @torch.no_grad()
    def act(
        self, obs: Arrays, state: np.ndarray, masks: np.ndarray | None, deterministic: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        actor, device = self.actor, next(self.actor.parameters()).device
        distribution, after = actor(*(as_tensors(one, device) for one in (obs, state, masks)))
        if distribution.outputs.isnan().any():
            raise FloatingPointError(NOT_FINITE)
        actions = distribution.get_actions(deterministic)
        return actions.cpu().numpy(), _remember(actor, after, actions).cpu().numpy().copy()


class NetworkActor(nn.Module):
    """PPO's or SAC's network as an `Actor`."""

    def __init__(self, policy: nn.Module) -> None:
        super().__init__()
        self.policy, network = policy, network_of(policy)
        self.observations, self.actions = network.observations, network.actions
        self.state_size, self.previous_action_size = network.layout.size, network.layout.action_size

    def forward(
        self, obs: Rows, state: torch.Tensor, masks: torch.Tensor | None
    ) -> tuple[ActionDistribution, torch.Tensor]:
        network = network_of(self.policy)
        if network.own_forward:
            raise ValueError(
                f"{type(self.policy).__name__} has a forward pass of its own, which cannot be exported. "
                "Use MemoryPolicy with a Core or features extractor of your own."
            )
        seen, after = network.trunk.recall(network.trunk.encode(obs), state, OneStep())
        return Network.distribution(network, seen, masks), after

    def unroll(self, sequences: Sequences) -> ActionDistribution:
        network, pieces, device = network_of(self.policy), sequences.pieces, next(self.parameters()).device
        obs, actions, masks = (as_tensors(part, device) for part in sequences[1:])
        state = actions.new_zeros(pieces.count, self.state_size)
        timeline = Packed(pieces, vars(self.policy).get("use_kernels", True))
        seen, _ = network.trunk.recall(network.trunk.encode(obs), state, timeline, network.encode(actions))
        return ActionDistribution.of(self.actions, network.distribution(seen, masks))


def unroll(actor: Actor, sequences: Sequences) -> ActionDistribution:
    """What the actor would do at each row, had it taken the sequences' actions."""
    if hasattr(actor, "unroll"):
        return actor.unroll(sequences)
    obs, actions, masks = (as_tensors(part, next(actor.parameters()).device) for part in sequences[1:])
    sizes, steps = sequences.pieces.sizes.tolist(), []
    state, first = actions.new_zeros(sizes[0], actor.state_size), 0
    for size in sizes:
        rows, first = slice(first, first + size), first + size
        seen = map_arrays(lambda tensor, rows=rows: tensor[rows], obs)  # type: ignore[misc]
        distribution, after = actor(seen, state[:size], None)
        state = _remember(actor, after, actions[rows])
        steps.append((distribution.outputs, distribution.log_std.expand_as(distribution.mean)))
    outputs, log_std = (torch.cat(column) for column in zip(*steps, strict=True))
    return ActionDistribution(actor.actions, outputs, log_std, masks)


def _remember(actor: Actor, state: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
    return torch.cat([state, encode_actions(actor.actions, actions)], dim=1) if actor.previous_action_size else state
