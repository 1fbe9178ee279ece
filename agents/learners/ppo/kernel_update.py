"""`RecurrentPPO.loss` and its gradients on kernels."""

from collections.abc import Sequence

import numpy as np

from recall_rl.agents.acting.kernel_runner import KernelRunner
from recall_rl.agents.kernels.adam import ClippedStep
from recall_rl.agents.kernels.dense import Dense
from recall_rl.agents.learners.ppo.batch import Minibatch, Objective
from recall_rl.agents.learners.ppo.second_thread import SecondThread
from recall_rl.agents.learners.ppo.signals import ValueHead
from recall_rl.agents.networks.kernel_network import Gradients, KernelCritic
from recall_rl.agents.networks.kernel_trunk import FeatureGradients, finish_backward
from recall_rl.base.peers import ALONE, Peers
from recall_rl.base.protocols import ON_KERNELS

SHARED_ADAM_SIZE = 300_000  # with fewer weights, Adam is done before a second thread wakes
_POLICY_FIGURES = "policy_gradient_loss", "entropy_loss", "barrier_loss", "approx_kl", "clip_fraction"


class KernelUpdate:
    """Lives for one `train`. Raises `Obstacle` if it would not do what `TorchUpdate` does."""

    path = ON_KERNELS

    def __init__(self, runner: KernelRunner, heads: Sequence[ValueHead], peers: Peers = ALONE) -> None:
        self._network, self._actor, self._critic = runner.network, runner.actor, runner.critic
        if heads:
            self._critic = KernelCritic(runner.critic.network, [Dense(head.weight, head.bias) for head in heads])
        actor, critic, policy = self._actor, self._critic, runner.network.policy
        self._trunks = [trunk for trunk in (actor.trunk, critic.trunk) if trunk is not None]
        self._d_log_std = np.zeros(runner.actions.continuous, np.float32)
        others = [(actor.log_std, self._d_log_std)] if self._d_log_std.size else []
        self._gradients = Gradients(self._trunks, [actor.heads, critic.heads], *others)
        self._steps = [ClippedStep(owner.optimizer, use_kernels=True) for owner in (policy, *heads)]
        self._threads, self._weight_count = SecondThread(), self._gradients.size
        self._is_shown, self._peers = False, peers

    def __call__(self, batch: Minibatch) -> dict[str, float]:
        actor, critic, objective = self._actor, self._critic, batch.objective
        features = critic_features = actor.trunk.encode(batch.observations, trains=True)
        if critic.trunk is not None and not self._network.policy.share_features_extractor:
            critic_features = critic.trunk.encode(batch.observations, trains=True)
        taken = self._network.actions.encode(batch.actions) if self._network.trunk.action_size else batch.actions
        statistics: dict[str, float] = {}

        def actor_half() -> FeatureGradients:
            seen = actor.trunk.forward(features, batch.state, batch.pieces, taken)
            d_outputs, figures = actor.distribution.clipped_loss(
                *actor.parameters(*actor.heads(seen)), batch.masks,
                (batch.actions, batch.old_log_probs, batch.advantages),
                (objective.clip_range, objective.ent_coef, objective.barrier_coef), self._d_log_std,
            )  # fmt: skip
            statistics.update(zip(_POLICY_FIGURES, figures, strict=True))
            d_seen = actor.heads.backward([d_outputs])
            if critic.trunk is None:
                d_shared, statistics["value_loss"] = self._value_loss(seen, batch)
                if critic.network.critic_trains_shared_core:
                    d_seen += d_shared
            return actor.trunk.backward(d_seen)

        def critic_half() -> FeatureGradients:
            if critic.trunk is None:
                return []
            seen = critic.trunk.forward(critic_features, batch.state, batch.pieces, taken)
            d_seen, statistics["value_loss"] = self._value_loss(seen, batch)
            return critic.trunk.backward(d_seen)

        self._threads.work = len(batch.actions) * self._weight_count
        from_actor, from_critic = self._threads.both(actor_half, critic_half)
        statistics["loss"] = (
            statistics["policy_gradient_loss"]
            + objective.ent_coef * statistics["entropy_loss"]
            + objective.barrier_coef * statistics["barrier_loss"]
            + objective.vf_coef * statistics["value_loss"]
        )
        statistics["approx_kl"] = batch.whole_kl(statistics["approx_kl"], self._peers)
        if not (objective.barrier_coef and self._network.actions.branches):
            del statistics["barrier_loss"]
        if not objective.has_diverged(statistics["approx_kl"]):
            if not self._is_shown:  # the kernels reuse their arrays
                self._gradients.show(self._steps)
                self._is_shown = True
            finish_backward(from_actor + from_critic, self._trunks)
            self._peers.sum_gradients((one for step in self._steps for one in step.parameters), batch.share)
            for step in self._steps:
                step(objective.max_grad_norm, self._threads.both if self._weight_count > SHARED_ADAM_SIZE else None)
        return statistics

    def _value_loss(self, seen: np.ndarray, batch: Minibatch) -> tuple[np.ndarray, float]:
        """The gradient of what the critic's heads read, and the loss, summed over the task and the reward providers."""
        targets = [(batch.old_values, batch.returns), *(() if batch.signals is None else batch.signals)]
        outputs = zip(self._critic.outputs(seen, batch.privileged), targets, strict=True)
        results = [_squared_error(values[:, 0], old, returns, batch.objective) for values, (old, returns) in outputs]
        d_seen = self._critic.heads.backward(d[:, None] for d, _ in results)[:, : seen.shape[1]]
        return d_seen, sum(loss for _, loss in results)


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
