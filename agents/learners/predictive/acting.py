"""The memory and the actor on NumPy arrays: on kernels where they cover the network, and otherwise in torch."""

from typing import Protocol

import numpy as np
import torch
from torch import nn

from recall_rl.agents.acting.actor import ActorPolicy
from recall_rl.agents.kernels.obstacles import Obstacle, check_modules
from recall_rl.agents.kernels.route import Route
from recall_rl.agents.kernels.tower import Heads, Tower
from recall_rl.agents.learners.predictive.networks import (
    LOG_STD_CENTRE,
    LOG_STD_REACH,
    SCORE_LOGITS,
    Actor,
    Memory,
    change_of,
)
from recall_rl.agents.networks import kernel_slots  # noqa: F401 (it adds twins)
from recall_rl.agents.networks.kernel_distribution import KernelDistribution
from recall_rl.agents.networks.kernel_encoder import KernelEncoder
from recall_rl.agents.networks.timelines import OneStep
from recall_rl.agents.networks.trunk import as_tensors
from recall_rl.base.arrays import Arrays


class Reader(Protocol):
    def features(self, obs: Arrays) -> np.ndarray: ...

    def step(self, inputs: np.ndarray, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The core's outputs and its next state, which the next call may overwrite."""


class TorchReader:
    def __init__(self, memory: Memory) -> None:
        self._memory, self._device = memory, memory.usual_change.device

    @torch.no_grad()
    def features(self, obs: Arrays) -> np.ndarray:
        return self._memory.encoder(as_tensors(obs, self._device)).cpu().numpy()

    @torch.no_grad()
    def step(self, inputs: np.ndarray, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        outputs, after = OneStep().run(self._memory.core, *(as_tensors(one, self._device) for one in (inputs, state)))
        return outputs.cpu().numpy(), after.cpu().numpy()


class KernelReader:
    def __init__(self, memory: Memory) -> None:
        if not memory.use_kernels:
            raise Obstacle("use_kernels is False")
        check_modules(memory.modules())
        self._encoder, self._tower = KernelEncoder(memory.encoder), Tower.of([memory.core])
        self._lay_out(1, memory.core.state_size)

    def features(self, obs: Arrays) -> np.ndarray:
        return self._encoder(obs, False)

    def step(self, inputs: np.ndarray, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if (rows := len(inputs)) > self._route.capacity:
            self._lay_out(*state.shape)
        self._inputs[:rows], self._route.state[:rows] = inputs, state
        self._route.run(rows)
        return self._outputs[:rows], self._route.next_state[:rows]

    def _lay_out(self, rows: int, state_size: int) -> None:
        self._route = Route(rows, state_size)
        self._inputs = self._route.new(self._tower.input_size)
        self._outputs = self._route.through([self._tower], self._inputs)


class KernelActor:
    """The twin of `Actor`, and a `Policy`. Raises `Obstacle` unless it would do just what torch does."""

    def __init__(self, actor: Actor) -> None:
        self.observations, self.actions, self.state_size = actor.observations, actor.actions, actor.state_size
        self.reader, self.head = KernelReader(actor.memory), heads_of(actor.head)
        self.distribution = KernelDistribution(actor.actions, actor.memory.choices.encoded_size)
        self._actor, self._memory = actor, actor.memory

    def __reduce__(self) -> tuple[type, tuple[Actor]]:
        """Kernels hold addresses, so a copy is built anew."""
        return KernelActor, (self._actor,)

    def parameters(self, beliefs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The distribution's outputs and `log_std`."""
        (outputs,), size = self.head(beliefs), self._memory.choices.encoded_size
        outputs[:, self.actions.continuous : size] += SCORE_LOGITS * self._memory.scores(beliefs)
        return np.ascontiguousarray(outputs[:, :size]), LOG_STD_CENTRE + LOG_STD_REACH * np.tanh(outputs[:, size:])

    def act(
        self, obs: Arrays, state: np.ndarray, masks: np.ndarray | None, deterministic: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        memory, size = self._memory, self._memory.core.state_size
        inputs = features = self.reader.features(obs)
        if memory.action_size:
            end = size + memory.feature_size
            change = change_of(features, state[:, size:end], memory.usual_change.numpy()) * state[:, end : end + 1]
            inputs = np.concatenate([features, change, state[:, end + 1 :]], axis=1)
        output, after = self.reader.step(inputs, state[:, :size])
        parameters = self.parameters(np.concatenate([features, output], axis=1))
        actions, _ = self.distribution.choose(*parameters, masks, deterministic)
        kept = [features, np.ones_like(features[:, :1]), self.actions.encode(actions)] if memory.action_size else []
        return actions, np.concatenate([after, *kept], axis=1)


def heads_of(network: nn.Module) -> Heads:
    *body, tip = network.children()
    return Heads(body, [tip])


def policy_of(actor: Actor) -> KernelActor | ActorPolicy:
    try:
        return KernelActor(actor)
    except Obstacle:
        return ActorPolicy(actor)
