"""Acting in torch: on a GPU, with gSDE, and for modules that have no kernels."""

from typing import cast

import numpy as np
import torch

from recall_rl.agents.networks.distribution import ActionDistribution
from recall_rl.agents.networks.kernel_distribution import NOT_FINITE
from recall_rl.agents.networks.network import Network, Outputs, PPONetwork
from recall_rl.agents.networks.timelines import OneStep
from recall_rl.agents.networks.trunk import as_tensors
from recall_rl.base.arrays import Arrays, Rows
from recall_rl.base.protocols import Decision


class TorchRunner:
    """The `Policy` protocol, and for PPO's network the `Explorer` protocol. `reason` is why kernels do not run."""

    def __init__(self, network: Network, reason: str) -> None:
        self.network = cast(PPONetwork, network)  # `act` needs only a Network
        self.observations, self.actions = network.observations, network.actions
        self.state_size = network.layout.size
        self.reason, self._layout, self._device = reason, network.layout, network.policy.device

    @torch.no_grad()
    def act(
        self, obs: Arrays, state: np.ndarray, masks: np.ndarray | None, deterministic: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        trunk, (obs, before, allowed) = self.network.trunk, self._tensors(obs, state, masks)
        seen, after = trunk.recall(trunk.encode(obs), before, OneStep())
        actions = self._distribution(seen, allowed).get_actions(deterministic=deterministic)
        return self._actions(actions), as_array(trunk.remember(after, self.network.encode(actions)))

    @torch.no_grad()
    def explore(self, obs: Arrays, state: np.ndarray, masks: np.ndarray | None, privileged: Rows = None) -> Decision:
        seen, before, allowed, known = self._tensors(obs, state, masks, privileged)
        outputs = self.network.run(seen, before, OneStep(), privileged=known)
        distribution = self._distribution(outputs.seen, allowed)
        actions = distribution.get_actions()
        after = self.network.remember(outputs.core_states, actions)
        decision = self._decision(actions, after, distribution.log_prob(actions), outputs.values)
        latents = torch.cat([self.network.body(outputs.seen), outputs.critic_latent], dim=1)
        return decision._replace(latents=as_array(latents))

    @torch.no_grad()
    def outputs(self, latents: np.ndarray) -> np.ndarray:
        return as_array(self.network.head(as_tensors(latents, self._device)))

    @torch.no_grad()
    def values(self, obs: Arrays, state: np.ndarray, privileged: Rows = None) -> np.ndarray:
        return as_array(self._criticize(obs, state, privileged).values.flatten())

    @torch.no_grad()
    def critic_latent(self, obs: Arrays, state: np.ndarray, privileged: Rows = None) -> np.ndarray:
        return as_array(self._criticize(obs, state, privileged).critic_latent)

    def _criticize(self, *arrays: Rows) -> Outputs:
        obs, state, privileged = self._tensors(*arrays)
        return self.network.run(obs, state, OneStep(), privileged=privileged, actor=False)

    def _distribution(self, seen: torch.Tensor, masks: torch.Tensor | None) -> ActionDistribution:
        distribution = self.network.distribution(seen, masks)
        if getattr(distribution, "outputs", seen).isnan().any():
            raise FloatingPointError(NOT_FINITE)
        return distribution

    def _tensors(self, *arrays: Rows) -> list[Rows]:
        return [as_tensors(one, self._device) for one in arrays]

    def _actions(self, actions: torch.Tensor) -> np.ndarray:
        return as_array(actions.reshape(-1, self.actions.width))

    def _decision(self, actions: torch.Tensor, state: torch.Tensor, *columns: torch.Tensor) -> Decision:
        return Decision(self._actions(actions), as_array(state), *(as_array(column.flatten()) for column in columns))


def as_array(tensor: torch.Tensor) -> np.ndarray:
    return np.array(tensor.cpu().numpy(), np.float32, order="C")
