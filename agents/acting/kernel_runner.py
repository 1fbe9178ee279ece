"""Acting on kernels, without torch's cost per call."""

import numpy as np

from recall_rl.agents.kernels.route import Route
from recall_rl.agents.kernels.tower import Pass
from recall_rl.agents.networks.kernel_network import KernelActor, KernelCritic
from recall_rl.agents.networks.network import Network, PPONetwork
from recall_rl.base.arrays import Arrays, Rows
from recall_rl.base.protocols import Decision


class KernelRunner:
    """The `Policy` protocol, and for PPO's network the `Explorer` protocol. Raises `Obstacle` if it cannot be."""

    def __init__(self, network: Network) -> None:
        self.network, self.observations, self.actions = network, network.observations, network.actions
        self.state_size = network.layout.size
        self.actor, self._steps = KernelActor(network), dict[tuple[int, ...], _Step]()
        self._encodes_twice = False
        if isinstance(network, PPONetwork):
            self.critic = KernelCritic(network)
            self._encodes_twice = self.critic.trunk is not None and not network.policy.share_features_extractor

    def __reduce__(self) -> tuple[type, tuple[Network]]:
        """Kernels hold addresses, so a copy is built anew."""
        return KernelRunner, (self.network,)

    def act(
        self, obs: Arrays, state: np.ndarray, masks: np.ndarray | None, deterministic: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        step = self._take([state, self.actor.trunk.encode(obs).array], None)
        return self._choose(step, len(state), masks, deterministic)[:2]

    def explore(self, obs: Arrays, state: np.ndarray, masks: np.ndarray | None, privileged: Rows = None) -> Decision:
        step, rows = self._evaluate(obs, state, privileged), len(state)
        return Decision(*self._choose(step, rows, masks, False), step.values[:rows].copy(), step.latents[:rows].copy())

    def values(self, obs: Arrays, state: np.ndarray, privileged: Rows = None) -> np.ndarray:
        return self._evaluate(obs, state, privileged).values[: len(state)].copy()

    def critic_latent(self, obs: Arrays, state: np.ndarray, privileged: Rows = None) -> np.ndarray:
        return self._evaluate(obs, state, privileged).critic_latent[: len(state)].copy()

    def outputs(self, latents: np.ndarray) -> np.ndarray:
        """The actor's, from its last hidden layer."""
        return Pass().through(self.actor.heads.tips[0], np.ascontiguousarray(latents))

    def _evaluate(self, obs: Arrays, state: np.ndarray, privileged: Rows) -> "_Step":
        inputs = [state, self.actor.trunk.encode(obs).array]
        if self._encodes_twice:
            inputs.append(self.critic.trunk.encode(obs).array)  # type: ignore[union-attr]
        if privileged is not None:
            inputs.append(self.critic.network.privileged_encoder.flat_features(privileged))
        return self._take(inputs, self.critic)

    def _take(self, inputs: list[np.ndarray], critic: KernelCritic | None) -> "_Step":
        rows, widths = len(inputs[0]), [array.shape[1] for array in inputs]
        step = self._steps.get(key := (critic is None, *widths))
        if step is None or step.route.capacity < rows:
            step = self._steps[key] = _Step(rows, widths, self.actor, critic, self._encodes_twice)
        for target, source in zip(step.inputs, inputs, strict=True):
            if len(source) != rows:
                raise ValueError(f"Got {rows} states for {len(source)} observations")
            target[:rows] = source
        step.route.run(rows)
        return step

    def _choose(
        self, step: "_Step", rows: int, masks: np.ndarray | None, deterministic: bool
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Actions, the next state and log-probabilities."""
        parameters = self.actor.parameters(*[array[:rows] for array in step.outputs])
        actions, log_probs = self.actor.distribution.choose(*parameters, masks, deterministic)
        after = step.route.next_state[:rows].copy()
        self.network.layout.remember(after, self.actions, actions)
        return actions, after, log_probs


class _Step:
    """The network as a `Route`. Its inputs are the state, features, the critic's own if any, and what is privileged."""

    def __init__(
        self, rows: int, widths: list[int], actor: KernelActor, critic: KernelCritic | None, encodes_twice: bool
    ) -> None:
        self.route = route = Route(max(rows, 1), widths[0])
        _, features, *others = self.inputs = [route.state, *map(route.new, widths[1:])]
        seen = actor.trunk.lay_out(route, features)
        latent, *self.outputs = actor.heads.wire(route, seen)
        if critic is not None:
            if critic.trunk is not None:
                seen = critic.trunk.lay_out(route, others.pop(0) if encodes_twice else features)
            self.critic_latent, values = critic.heads.wire(route, route.joined(seen, *others))
            self.values, self.latents = values[:, 0], route.joined(latent, self.critic_latent)
