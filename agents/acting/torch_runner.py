"""Acting in torch: on a GPU, with gSDE, and for modules that have no kernels."""

from typing import Any

import numpy as np
import torch

from recall_rl.agents.networks.kernel_distribution import NOT_FINITE
from recall_rl.agents.networks.network import inputs_of
from recall_rl.agents.networks.timelines import OneStep
from recall_rl.agents.networks.trunk import as_tensors
from recall_rl.base.arrays import Arrays, Rows
from recall_rl.base.protocols import Decision


class TorchRunner:
    """The `Policy` protocol, and for PPO's network the `Explorer` protocol. `reason` is why kernels do not run."""

    def __init__(self, network: Any, reason: str) -> None:
        self.network, self.observations, self.actions = network, network.observations, network.actions
        self.state_size = network.layout.size
        self.reason, self._layout, self._device = reason, network.layout, network.policy.device

    @torch.no_grad()
    def act(
        self, obs: Arrays, state: np.ndarray, masks: np.ndarray | None, deterministic: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        trunk, (obs, before, allowed) = self.network.trunk, self._tensors(obs, state, masks)
        seen, after = trunk.recall(trunk.encode(obs), before, OneStep())
        actions = self._distribution(seen, allowed).get_actions(deterministic=deterministic)
        return self._actions(actions), _array(trunk.remember(after, self.network.encode(actions)))

    @torch.no_grad()
    def explore(self, obs: Arrays, state: np.ndarray, masks: np.ndarray | None, privileged: Rows = None) -> Decision:
        *inputs, allowed, known = self._tensors(obs, state, masks, privileged)
        outputs = self.network.run(*inputs, OneStep(), privileged=known)
        distribution = self._distribution(outputs.seen, allowed)
        actions = distribution.get_actions()
        after = self.network.remember(outputs.core_states, actions)
        decision = self._decision(actions, after, distribution.log_prob(actions), outputs.values)
        return decision._replace(latents=_array(torch.cat([self.network.body(outputs.seen), outputs.critic_latent], 1)))

    @torch.no_grad()
    def values(self, obs: Arrays, state: np.ndarray, privileged: Rows = None) -> np.ndarray:
        return _array(self._criticize(obs, state, privileged).values.flatten())

    @torch.no_grad()
    def critic_latent(self, obs: Arrays, state: np.ndarray, privileged: Rows = None) -> np.ndarray:
        return _array(self._criticize(obs, state, privileged).critic_latent)

    def _criticize(self, *arrays: Rows) -> Any:
        obs, state, privileged = self._tensors(*arrays)
        return self.network.run(obs, state, OneStep(), privileged=privileged, actor=False)

    def _distribution(self, seen: torch.Tensor, masks: torch.Tensor | None) -> Any:
        distribution = self.network.distribution(seen, masks)
        if getattr(distribution, "outputs", seen).isnan().any():
            raise FloatingPointError(NOT_FINITE)
        return distribution

    def _tensors(self, *arrays: Rows) -> list[Rows]:
        return [as_tensors(one, self._device) for one in arrays]

    def _actions(self, actions: torch.Tensor) -> np.ndarray:
        return _array(actions.reshape(-1, self.actions.width))

    def _decision(self, actions: torch.Tensor, state: torch.Tensor, *columns: torch.Tensor) -> Decision:
        return Decision(self._actions(actions), _array(state), *(_array(column.flatten()) for column in columns))


class ForeignRunner(TorchRunner):
    """For a user's policy with a forward pass of its own, through sb3-contrib's interface."""

    @torch.no_grad()
    def act(
        self, obs: Arrays, state: np.ndarray, masks: np.ndarray | None, deterministic: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        tensors, states, starts = self._inputs(obs, state, masks)
        actions, pair = self.network.policy._predict(tensors, states.pi, starts, deterministic)
        return self._actions(actions), _array(self._layout.from_pair(pair))

    @torch.no_grad()
    def explore(self, obs: Arrays, state: np.ndarray, masks: np.ndarray | None, privileged: Rows = None) -> Decision:
        actions, values, log_probs, states = self.network.policy(*self._inputs(obs, state, masks))
        return self._decision(actions, self._layout.from_states(states), log_probs, values)

    @torch.no_grad()
    def values(self, obs: Arrays, state: np.ndarray, privileged: Rows = None) -> np.ndarray:
        tensors, states, starts = self._inputs(obs, state, None)
        return _array(self.network.policy.predict_values(tensors, states.vf, starts).flatten())

    def critic_latent(self, obs: Arrays, state: np.ndarray, privileged: Rows = None) -> np.ndarray:
        with inputs_of(self.network.policy.value_net) as inputs:
            self.values(obs, state)
        return _array(inputs[-1])

    def _inputs(self, obs: Arrays, state: np.ndarray, masks: np.ndarray | None) -> tuple[Rows, Any, torch.Tensor]:
        if masks is not None:
            raise ValueError(
                f"An action is forbidden, but masks cannot be applied to {type(self.network.policy).__name__}, which "
                "has its own forward pass. Use MemoryPolicy with a Core or features extractor of your own."
            )
        no_starts = torch.zeros(len(state), device=self._device)  # a fresh episode's state is zero already
        return as_tensors(obs, self._device), self._layout.to_states(state, self._device), no_starts


def _array(tensor: torch.Tensor) -> np.ndarray:
    return np.array(tensor.cpu().numpy(), np.float32, order="C")
