"""PPO's loss and its gradients on kernels: the twin of `PPO.loss`."""

import numpy as np

from recall_rl.agents.acting.kernel_runner import KernelRunner
from recall_rl.agents.kernels.dense import Dense
from recall_rl.agents.learners.ppo.batch import Minibatch, Objective
from recall_rl.agents.learners.ppo.second_thread import SecondThread
from recall_rl.agents.learners.ppo.torch_update import Parts
from recall_rl.agents.networks.kernel_network import Gradients, KernelCritic
from recall_rl.agents.networks.kernel_trunk import FeatureGradients, Features

_POLICY_FIGURES = "loss", "policy_gradient_loss", "entropy_loss", "barrier_loss", "approx_kl", "clip_fraction"


class KernelLoss:
    """A call writes `gradients`. Raises `Obstacle` if it would not do what torch does."""

    def __init__(self, runner: KernelRunner, parts: Parts) -> None:
        self._network, heads, self._terms, _ = parts
        self._actor, self._critic = runner.actor, runner.critic
        if heads:
            self._critic = KernelCritic(runner.critic.network, [Dense(head.weight, head.bias) for head in heads])
        actor, critic = self._actor, self._critic
        self.trunks = [trunk for trunk in (actor.trunk, critic.trunk) if trunk is not None]
        self._d_log_std = np.zeros(runner.actions.continuous, np.float32)
        others = [(actor.log_std, self._d_log_std)] if self._d_log_std.size else []
        self.gradients = Gradients(self.trunks, [actor.heads, critic.heads], *others)

    def __call__(
        self, batch: Minibatch, stakes: np.ndarray, share: float = 1.0, threads: SecondThread | None = None
    ) -> tuple[dict[str, float], FeatureGradients]:
        """Its figures, and what is left for `finish_backward`, for `share` times the loss.

        With `threads`, a critic that has a core of its own runs beside the actor.
        """
        actor, critic = self._actor, self._critic
        both = threads.both if threads else lambda first, second: (first(), second())
        features = critic_features = actor.trunk.encode(batch.observations, trains=True)
        if critic.trunk is not None and not self._network.policy.share_features_extractor:
            critic_features = critic.trunk.encode(batch.observations, trains=True)
        self._taken = self._network.actions.encode(batch.actions) if self._network.trunk.action_size else batch.actions
        self._batch, self._stakes, self._share, self._figures, added = batch, stakes, share, dict[str, float](), 0.0

        def of_actor() -> FeatureGradients:
            self._actor_forward(features)
            return self._actor_backward()

        def of_critic() -> FeatureGradients:
            self._critic_forward(critic_features)
            return self._critic_backward()

        if self._terms is None:  # neither waits for the other
            from_actor, from_critic = both(of_actor, of_critic)
        else:
            both(lambda: self._actor_forward(features), lambda: self._critic_forward(critic_features))
            spec, arrays = self._network.actions, (self._seen, *self._outputs, self._values)
            added, (d_seen, d_outputs, d_log_std, d_values) = self._terms.backward(batch, spec, *arrays)
            self._d_outputs += d_outputs
            self._d_log_std[None] += d_log_std
            self._d_values[0] += d_values
            from_actor, from_critic = both(lambda: self._actor_backward(d_seen), self._critic_backward)
        self._figures["loss"] += batch.objective.vf_coef * self._figures["value_loss"] + added
        if not (batch.objective.barrier_coef and self._network.actions.branches):
            del self._figures["barrier_loss"]
        return {name: share * value for name, value in self._figures.items()}, from_actor + from_critic

    def _actor_forward(self, features: Features) -> None:
        actor, batch, objective = self._actor, self._batch, self._batch.objective
        self._seen = actor.trunk.forward(features, batch.state, batch.pieces, self._taken)
        self._outputs = actor.parameters(*actor.heads(self._seen))
        taken = batch.actions, batch.old_log_probs, batch.advantages, self._stakes
        weights = objective.clip_range, objective.ent_coef, objective.barrier_coef
        self._d_outputs, figures = actor.distribution.clipped_loss(
            *self._outputs, batch.masks, taken, weights, self._d_log_std
        )
        self._d_outputs *= self._share
        self._d_log_std *= self._share
        self._figures.update(zip(_POLICY_FIGURES, figures, strict=True))
        if self._critic.trunk is None:
            self._value_loss(self._seen)

    def _critic_forward(self, features: Features) -> None:
        if (trunk := self._critic.trunk) is not None:
            self._value_loss(trunk.forward(features, self._batch.state, self._batch.pieces, self._taken))

    def _value_loss(self, seen: np.ndarray) -> None:
        """Summed over the task and the reward providers."""
        batch = self._batch
        targets = [(batch.old_values, batch.returns), *(() if batch.signals is None else batch.signals)]
        values = [outputs[:, 0] for outputs in self._critic.outputs(seen, batch.privileged)]
        pairs = zip(values, targets, strict=True)
        results = [_squared_error(new, old, returns, batch.objective, self._share) for new, (old, returns) in pairs]
        self._values, self._d_values, self._critic_width = values[0], [d for d, _ in results], seen.shape[1]
        self._figures["value_loss"] = sum(loss for _, loss in results)

    def _actor_backward(self, d_added: np.ndarray | float | None = None) -> FeatureGradients:
        d_seen = self._actor.heads.backward([self._d_outputs])
        if self._critic.trunk is None:
            d_shared = self._through_value_heads()
            if self._critic.network.critic_trains_shared_core:
                d_seen += d_shared
        if d_added is not None:
            d_seen += d_added
        return self._actor.trunk.backward(d_seen)

    def _critic_backward(self) -> FeatureGradients:
        return [] if self._critic.trunk is None else self._critic.trunk.backward(self._through_value_heads())

    def _through_value_heads(self) -> np.ndarray:
        """The gradient of what they read, but for what is privileged."""
        return self._critic.heads.backward(d[:, None] for d in self._d_values)[:, : self._critic_width]


def _squared_error(
    values: np.ndarray, old: np.ndarray, returns: np.ndarray, objective: Objective, share: float
) -> tuple[np.ndarray, float]:
    """The gradient of the weighted loss, and the loss."""
    slope: float | np.ndarray
    limit, slope = objective.clip_range_vf, 2 * share * objective.vf_coef / len(values)
    if limit is not None:
        change = values - old
        values, slope = old + np.clip(change, -limit, limit), slope * (np.abs(change) <= limit)
    errors = np.subtract(values, returns, dtype=np.float64)
    return np.multiply(errors, slope, dtype=np.float32), float(errors.dot(errors)) / len(errors)
