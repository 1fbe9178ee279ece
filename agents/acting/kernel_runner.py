"""Acting on kernels, without torch's cost per call."""

import numpy as np

from recall_rl.agents.networks.kernel_network import KernelActor, KernelCritic
from recall_rl.agents.networks.network import Network, PPONetwork
from recall_rl.base.arrays import Arrays, Rows
from recall_rl.base.protocols import Decision


class KernelRunner:
    """The `Policy` protocol, and for PPO's network the `Explorer` protocol. Raises `Obstacle` if it cannot be."""

    def __init__(self, network: Network) -> None:
        self.network, self.observations, self.actions = network, network.observations, network.actions
        self.state_size, self.previous_action_size = network.layout.size, network.layout.action_size
        self.actor = KernelActor(network)
        if isinstance(network, PPONetwork):
            self.critic, self._shares_features = KernelCritic(network), network.policy.share_features_extractor

    def act(
        self, obs: Arrays, state: np.ndarray, masks: np.ndarray | None, deterministic: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        after, trunk = np.empty_like(state), self.actor.trunk
        seen = trunk.step(trunk.encode(obs).array, state, after)
        return self._choose(seen, after, masks, deterministic)[0], after

    def explore(self, obs: Arrays, state: np.ndarray, masks: np.ndarray | None, privileged: Rows = None) -> Decision:
        after, features = np.empty_like(state), self.actor.trunk.encode(obs).array
        seen = valued = self.actor.trunk.step(features, state, after)
        if (trunk := self.critic.trunk) is not None:
            valued = trunk.step(features if self._shares_features else trunk.encode(obs).array, state, after)
        actions, log_probs = self._choose(seen, after, masks, False)
        values = self.critic.outputs(valued, privileged)[0][:, 0].copy()
        latents = np.concatenate([self.actor.heads.latent, self.critic.heads.latent], axis=1)
        return Decision(actions, after, log_probs, values, latents)

    def values(self, obs: Arrays, state: np.ndarray, privileged: Rows = None) -> np.ndarray:
        trunk = self.critic.trunk or self.actor.trunk
        seen = trunk.step(trunk.encode(obs).array, state, np.empty_like(state))
        return self.critic.outputs(seen, privileged)[0][:, 0].copy()

    def critic_latent(self, obs: Arrays, state: np.ndarray, privileged: Rows = None) -> np.ndarray:
        self.values(obs, state, privileged)
        return self.critic.heads.latent.copy()

    def _choose(
        self, seen: np.ndarray, after: np.ndarray, masks: np.ndarray | None, deterministic: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        actions, log_probs = self.actor.distribution.choose(*self.actor.outputs(seen), masks, deterministic)
        self.network.layout.remember(after, self.actions, actions)
        return actions, log_probs
