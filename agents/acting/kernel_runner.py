"""Acting on kernels, without torch's cost per call."""

import numpy as np
import torch

from recall_rl.agents.kernels.actions import choose
from recall_rl.agents.policies.towers import NO_MASKS, Towers
from recall_rl.base.arrays import Arrays
from recall_rl.base.protocols import Decision
from recall_rl.base.spaces.actions import ActionSpec


class Sampler:
    """Draws from torch's generator just as SB3's distributions do, so that a seed gives the same actions."""

    def __init__(self, spec: ActionSpec) -> None:
        self._spec = spec
        self._log_p = np.empty(spec.mask_size)
        self._rows = -1

    def __call__(
        self, outputs: np.ndarray, log_std: np.ndarray, masks: np.ndarray | None, deterministic: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Actions [n, width] and their log-probabilities [n]."""
        spec, rows = self._spec, len(outputs)
        if rows != self._rows:
            shapes = (rows, spec.continuous), (rows, spec.mask_size)
            self._rows, self._still = rows, (np.zeros(shapes[0], np.float32), np.ones(shapes[1], np.float32))
            self._noise = self._still[0].copy(), self._still[1].copy()
            self._normal, self._exponential = map(torch.from_numpy, self._noise)
        if spec.continuous and not deterministic:
            self._normal.normal_()
        if spec.branches and not deterministic:
            self._exponential.exponential_()
        actions, log_probs = np.empty((rows, spec.width), np.float32), np.empty(rows, np.float32)
        noise, masks = self._still if deterministic else self._noise, NO_MASKS if masks is None else masks
        if not choose(outputs, log_std, spec.edges, masks, *noise, self._log_p, actions, log_probs):
            raise FloatingPointError("The policy's output is NaN or infinite: so are its weights, state or input")
        return actions, log_probs


class KernelRunner:
    """The `ActorCritic` protocol."""

    def __init__(self, towers: Towers) -> None:
        network = towers.network
        self.towers, self.layout = towers, network.layout
        self.observations, self.actions = network.observations, network.actions
        self.state_size, self.joint_state_size = network.layout.size, network.layout.joint_size
        self._sample = Sampler(network.actions)
        self._shares_core, self._shares_features = network.policy.shared_lstm, network.policy.share_features_extractor

    def act(
        self, obs: Arrays, state: np.ndarray, masks: np.ndarray | None, deterministic: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        after = np.empty_like(state)
        memory = self._recall(0, self._features(obs), state, after)
        return self._choose(memory, state, after, masks, deterministic)[0], after

    def explore(self, obs: Arrays, state: np.ndarray, masks: np.ndarray | None) -> Decision:
        after, features = np.empty_like(state), self._features(obs)
        memory = self._recall(0, features, state, after)
        values = self._values(features if self._shares_features else self._features(obs, True), memory, state, after)
        return Decision(*self._choose(memory, state, after, masks, False), values, after)

    def values(self, obs: Arrays, state: np.ndarray) -> np.ndarray:
        after, features = np.empty_like(state), self._features(obs, critic=True)
        memory = self._recall(0, features, state, after) if self._shares_core else features
        return self._values(features, memory, state, after)

    def critic_latent(self, obs: Arrays, state: np.ndarray) -> np.ndarray:
        """What `value_net` reads, [n, width], from the joint state."""
        after, latent = np.empty_like(state), self._features(obs, critic=True)
        if self._shares_core or self.layout.has_critic:
            latent = self._recall(0 if self._shares_core else 1, latent, state, after)
        for layer in self.towers.critic.layers[:-1]:
            latent = layer.step(latent, state, after)
        return latent.copy()

    def _features(self, obs: Arrays, critic: bool = False) -> np.ndarray:
        if flatten := self.towers.flatteners[critic]:
            return flatten(obs)
        with torch.no_grad():
            return self.towers.features(obs, critic)[0]

    def _recall(self, core: int, features: np.ndarray, state: np.ndarray, after: np.ndarray) -> np.ndarray:
        if self.layout.action_size:
            features = np.concatenate([features, state[:, self.layout.core_size : self.state_size]], axis=1)
        return self.towers.cores[core].step(features, state, after)

    def _values(self, features: np.ndarray, memory: np.ndarray, state: np.ndarray, after: np.ndarray) -> np.ndarray:
        if not self._shares_core:
            memory = self._recall(1, features, state, after) if self.layout.has_critic else features
        return self.towers.critic.step(memory, state, after)[:, 0].copy()

    def _choose(
        self, memory: np.ndarray, state: np.ndarray, after: np.ndarray, masks: np.ndarray | None, deterministic: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        outputs = self.towers.logits(self.towers.actor.step(memory, state, after))
        actions, log_probs = self._sample(outputs, self.towers.log_std, masks, deterministic)
        if self.layout.action_size:
            halves = after.reshape(len(after), -1, self.state_size)
            halves[:, :, self.layout.core_size :] = self.actions.encode(actions)[:, None]
        return actions, log_probs
