"""Acting in torch: on a GPU, with gSDE, and for modules that have no kernels."""

from typing import Any

import numpy as np
import torch

from recall_rl.agents.cores.timelines import Grid
from recall_rl.agents.policies.network import Network, inputs_of
from recall_rl.agents.policies.towers import as_tensor
from recall_rl.base.arrays import Arrays, map_arrays
from recall_rl.base.protocols import Decision


class TorchRunner:
    """The `ActorCritic` protocol."""

    def __init__(self, network: Network) -> None:
        self.network, self.layout, self.device = network, network.layout, network.policy.device
        self.observations, self.actions = network.observations, network.actions
        self.state_size, self.joint_state_size = network.layout.size, network.layout.joint_size

    @torch.no_grad()
    def act(
        self, obs: Arrays, state: np.ndarray, masks: np.ndarray | None, deterministic: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        actions, after = self._act(*self._inputs(obs, state, masks), deterministic)
        return self._actions(actions), _array(after)

    @torch.no_grad()
    def explore(self, obs: Arrays, state: np.ndarray, masks: np.ndarray | None) -> Decision:
        actions, values, log_probs, after = self._explore(*self._inputs(obs, state, masks))
        return Decision(self._actions(actions), _array(log_probs), _array(values.flatten()), _array(after))

    @torch.no_grad()
    def values(self, obs: Arrays, state: np.ndarray) -> np.ndarray:
        tensors, own, starts, _ = self._inputs(obs, state[:, self.joint_state_size - self.state_size :], None)
        return _array(self.network.policy.predict_values(tensors, self._pair(own), starts).flatten())

    def critic_latent(self, obs: Arrays, state: np.ndarray) -> np.ndarray:
        """What `value_net` reads, [n, width], from the joint state."""
        with inputs_of(self.network.policy.value_net) as inputs:
            self.values(obs, state)
        return _array(inputs[-1])

    def _act(self, obs: Any, state: torch.Tensor, starts: torch.Tensor, masks: Any, deterministic: bool) -> Any:
        distribution, _, state = self.network.run(obs, state, Grid(starts, len(state)), masks=masks, critic=False)
        actions = distribution.get_actions(deterministic=deterministic)
        return actions, self.network.remember(state, actions)

    def _explore(self, obs: Any, state: torch.Tensor, starts: torch.Tensor, masks: Any) -> Any:
        distribution, values, state = self.network.run(obs, state, Grid(starts, len(state)), masks=masks)
        actions = distribution.get_actions()
        return actions, values, distribution.log_prob(actions), self.network.remember(state, actions)

    def _inputs(self, obs: Arrays, state: np.ndarray, masks: np.ndarray | None) -> tuple[Any, Any, Any, Any]:
        tensors = map_arrays(lambda array: as_tensor(array, self.device), obs)
        no_starts = torch.zeros(len(state), device=self.device)  # a fresh episode's state is zero already
        return (
            tensors,
            as_tensor(state, self.device),
            no_starts,
            None if masks is None else as_tensor(masks, self.device),
        )

    def _pair(self, state: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(part.contiguous() for part in self.layout.to_pair(state))

    def _actions(self, actions: torch.Tensor) -> np.ndarray:
        return _array(actions.reshape(-1, self.actions.width))


class ForeignRunner(TorchRunner):
    """For a user's policy with a forward pass of its own, through sb3-contrib's interface."""

    def _act(self, obs: Any, state: torch.Tensor, starts: torch.Tensor, masks: Any, deterministic: bool) -> Any:
        self._refuse(masks)
        actions, pair = self.network.policy._predict(obs, self._pair(state), starts, deterministic)
        return actions, self.layout.from_pair(pair)

    def _explore(self, obs: Any, state: torch.Tensor, starts: torch.Tensor, masks: Any) -> Any:
        self._refuse(masks)
        actions, values, log_probs, states = self.network.policy(obs, self.layout.to_states(state, self.device), starts)
        return actions, values, log_probs, self.layout.from_states(states)

    def _refuse(self, masks: Any) -> None:
        if masks is not None:
            raise ValueError(
                f"An action is forbidden, but masks cannot be applied to {type(self.network.policy).__name__}, which "
                "has its own forward pass. Use MemoryPolicy with a Core or features extractor of your own."
            )


def _array(tensor: torch.Tensor) -> np.ndarray:
    return np.array(tensor.cpu().numpy(), np.float32, order="C")
