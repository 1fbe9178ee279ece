"""PPO's loss and its gradients on kernels."""

from collections.abc import Callable
from functools import partial

import numpy as np

from recall_rl.agents.acting.kernel_runner import KernelRunner
from recall_rl.agents.kernels.adam import ClippedStep
from recall_rl.agents.kernels.dense import Dense
from recall_rl.agents.learners.ppo.batch import Minibatch, Objective
from recall_rl.agents.learners.ppo.second_thread import SecondThread
from recall_rl.agents.learners.ppo.torch_update import Parts
from recall_rl.agents.networks.kernel_network import Gradients, KernelCritic
from recall_rl.agents.networks.kernel_trunk import FeatureGradients, finish_backward
from recall_rl.base.protocols import ON_KERNELS

SHARED_ADAM_SIZE = 300_000  # with fewer weights, Adam is done before a second thread wakes
_POLICY_FIGURES = "loss", "policy_gradient_loss", "entropy_loss", "barrier_loss", "approx_kl", "clip_fraction"


class KernelUpdate:
    """Lives for one `train`. Raises `Obstacle` if it would not do what `TorchUpdate` does."""

    path = ON_KERNELS

    def __init__(self, runner: KernelRunner, parts: Parts) -> None:
        self._network, heads, self._terms, self._peers = parts
        self._actor, self._critic = runner.actor, runner.critic
        if heads:
            self._critic = KernelCritic(runner.critic.network, [Dense(head.weight, head.bias) for head in heads])
        actor, critic = self._actor, self._critic
        self._trunks = [trunk for trunk in (actor.trunk, critic.trunk) if trunk is not None]
        self._d_log_std = np.zeros(runner.actions.continuous, np.float32)
        others = [(actor.log_std, self._d_log_std)] if self._d_log_std.size else []
        self._gradients = Gradients(self._trunks, [actor.heads, critic.heads], *others)
        self._steps = [ClippedStep(one, use_kernels=True) for one in parts.optimizers()]
        self._threads, self._weight_count = SecondThread(), self._gradients.size
        self._is_shown = False

    def __call__(self, batch: Minibatch) -> dict[str, float]:
        actor, critic, objective, threads = self._actor, self._critic, batch.objective, self._threads
        if not self._is_shown:  # the kernels reuse their arrays
            self._gradients.show(self._steps)
            self._is_shown = True
        features = critic_features = actor.trunk.encode(batch.observations, trains=True)
        if critic.trunk is not None and not self._network.policy.share_features_extractor:
            critic_features = critic.trunk.encode(batch.observations, trains=True)
        taken = self._network.actions.encode(batch.actions) if self._network.trunk.action_size else batch.actions
        self._statistics = statistics = dict[str, float]()

        def actor_forward() -> None:
            self._policy_loss(actor.trunk.forward(features, batch.state, batch.pieces, taken), batch)
            if critic.trunk is None:
                self._value_loss(self._seen, batch)

        def critic_forward() -> None:
            if critic.trunk is not None:
                self._value_loss(critic.trunk.forward(critic_features, batch.state, batch.pieces, taken), batch)

        threads.work, added = len(batch.actions) * self._weight_count, 0.0
        if self._terms is None:  # neither half waits for the other
            first = partial(_in_turn, actor_forward, self._actor_backward)
            from_actor, from_critic = threads.both(first, partial(_in_turn, critic_forward, self._critic_backward))
        else:
            threads.both(actor_forward, critic_forward)
            spec, arrays = self._network.actions, (self._seen, *self._outputs, self._values)
            added, (d_seen, d_outputs, d_log_std, d_values) = self._terms.backward(batch, spec, *arrays)
            self._d_outputs += d_outputs
            self._d_log_std[None] += d_log_std
            self._d_values[0] += d_values
            from_actor, from_critic = threads.both(lambda: self._actor_backward(d_seen), self._critic_backward)
        statistics["loss"] += objective.vf_coef * statistics["value_loss"] + added
        statistics["approx_kl"] = batch.whole_kl(statistics["approx_kl"], self._peers)
        if not (objective.barrier_coef and self._network.actions.branches):
            del statistics["barrier_loss"]
        if not objective.has_diverged(statistics["approx_kl"]):
            finish_backward(from_actor + from_critic, self._trunks)
            self._peers.sum_gradients((one for step in self._steps for one in step.parameters), batch.share)
            for step in self._steps:
                step(objective.max_grad_norm, threads.both if self._weight_count > SHARED_ADAM_SIZE else None)
        return statistics

    def _policy_loss(self, seen: np.ndarray, batch: Minibatch) -> None:
        actor, objective = self._actor, batch.objective
        self._seen, self._outputs = seen, actor.parameters(*actor.heads(seen))
        self._d_outputs, figures = actor.distribution.clipped_loss(
            *self._outputs, batch.masks, (batch.actions, batch.old_log_probs, batch.advantages, batch.stakes()),
            (objective.clip_range, objective.ent_coef, objective.barrier_coef), self._d_log_std,
        )  # fmt: skip
        self._statistics.update(zip(_POLICY_FIGURES, figures, strict=True))

    def _value_loss(self, seen: np.ndarray, batch: Minibatch) -> None:
        """Summed over the task and the reward providers."""
        targets = [(batch.old_values, batch.returns), *(() if batch.signals is None else batch.signals)]
        values = [outputs[:, 0] for outputs in self._critic.outputs(seen, batch.privileged)]
        pairs = zip(values, targets, strict=True)
        results = [_squared_error(new, old, returns, batch.objective) for new, (old, returns) in pairs]
        self._values, self._d_values, self._critic_width = values[0], [d for d, _ in results], seen.shape[1]
        self._statistics["value_loss"] = sum(loss for _, loss in results)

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


def _in_turn(forward: Callable[[], None], backward: Callable[[], FeatureGradients]) -> FeatureGradients:
    forward()
    return backward()


def _squared_error(
    values: np.ndarray, old: np.ndarray, returns: np.ndarray, objective: Objective
) -> tuple[np.ndarray, float]:
    """The gradient of the weighted loss, and the loss."""
    slope: float | np.ndarray
    limit, slope = objective.clip_range_vf, 2 * objective.vf_coef / len(values)
    if limit is not None:
        change = values - old
        values, slope = old + np.clip(change, -limit, limit), slope * (np.abs(change) <= limit)
    errors = np.subtract(values, returns, dtype=np.float64)
    return np.multiply(errors, slope, dtype=np.float32), float(errors.dot(errors)) / len(errors)
