"""One gradient step on kernels: the twin of `PPO.loss` and `TorchUpdate`."""

import numpy as np

from recall_rl.agents.acting.kernel_runner import KernelRunner
from recall_rl.agents.kernels.adam import ClippedStep
from recall_rl.agents.kernels.dense import Dense
from recall_rl.agents.learners.ppo.batch import Minibatch, Objective
from recall_rl.agents.learners.ppo.torch_update import Parts
from recall_rl.agents.networks.kernel_network import Gradients, KernelCritic
from recall_rl.agents.networks.kernel_trunk import FeatureGradients, finish_backward
from recall_rl.base.protocols import ON_KERNELS

HELPED_WORK = 10_000_000  # rows × weights. Less gains nothing from a second thread.
_POLICY_FIGURES = "loss", "policy_gradient_loss", "entropy_loss", "barrier_loss", "approx_kl", "clip_fraction"


class KernelUpdate:
    """Lives for one `train`. Raises `Obstacle` if it would not do what `TorchUpdate` does."""

    path = ON_KERNELS

    def __init__(self, runner: KernelRunner, parts: Parts) -> None:
        self._network, heads, self._terms, self._peers = parts
        self._actor, self._critic = actor, critic = runner.actor, runner.critic
        if heads:
            self._critic = critic = KernelCritic(critic.network, [Dense(head.weight, head.bias) for head in heads])
        self._trunks = [trunk for trunk in (actor.trunk, critic.trunk) if trunk is not None]
        self._d_log_std = np.zeros(runner.actions.continuous, np.float32)
        others = [(actor.log_std, self._d_log_std)] if self._d_log_std.size else []
        self._gradients = Gradients(self._trunks, [actor.heads, critic.heads], *others)
        self._steps, self._is_shown = [ClippedStep(one, use_kernels=True) for one in parts.optimizers()], False

    def gains_by_help(self, rows: int) -> bool:
        """With minibatches of so many. An extractor that torch runs has threads of its own."""
        is_large = rows * sum(tensor.numel() for tensor in self._steps[0].parameters) >= HELPED_WORK
        return is_large and all(trunk.flatten or trunk.encoder for trunk in self._trunks)

    def __call__(self, batch: Minibatch) -> dict[str, float]:
        if not self._is_shown:  # the kernels reuse their arrays
            self._gradients.show(self._steps)
            self._is_shown = True
        figures, features = self._differentiate(batch)
        figures["approx_kl"] = batch.whole_kl(figures["approx_kl"], self._peers)
        if not batch.objective.has_diverged(figures["approx_kl"]):
            finish_backward(features, self._trunks)
            self._peers.sum_gradients((one for step in self._steps for one in step.parameters), batch.share)
            for step in self._steps:
                step(batch.objective.max_grad_norm)
        return figures

    def _differentiate(self, batch: Minibatch) -> tuple[dict[str, float], FeatureGradients]:
        """The loss's figures, and what is left for `finish_backward`."""
        network, actor, critic, objective = self._network, self._actor, self._critic, batch.objective
        taken = network.actions.encode(batch.actions) if network.trunk.action_size else batch.actions
        features = actor.trunk.encode(batch.observations, trains=True)
        seen = critic_seen = actor.trunk.forward(features, batch.state, batch.pieces, taken)
        outputs = actor.parameters(*actor.heads(seen))
        if critic.trunk is not None:
            if not network.policy.share_features_extractor:
                features = critic.trunk.encode(batch.observations, trains=True)
            critic_seen = critic.trunk.forward(features, batch.state, batch.pieces, taken)
        values = [column[:, 0] for column in critic.outputs(critic_seen, batch.privileged)]

        rows = batch.actions, batch.old_log_probs, batch.advantages, batch.stakes()
        weights = objective.clip_range, objective.ent_coef, objective.barrier_coef
        d_outputs, terms = actor.distribution.clipped_loss(*outputs, batch.masks, rows, weights, self._d_log_std)
        # The task has a value, and so has each reward provider.
        targets = [(batch.old_values, batch.returns), *(() if batch.signals is None else batch.signals)]
        pairs = zip(values, targets, strict=True)
        errors = [_squared_error(new, old, returns, objective) for new, (old, returns) in pairs]
        figures = dict(zip(_POLICY_FIGURES, terms, strict=True), value_loss=sum(loss for _, loss in errors))
        figures["loss"] += objective.vf_coef * figures["value_loss"]
        if not (objective.barrier_coef and network.actions.branches):
            del figures["barrier_loss"]
        d_values, d_memory = [d for d, _ in errors], None
        if self._terms is not None:
            added, (d_memory, *others) = self._terms.backward(batch, network.actions, seen, *outputs, values[0])
            for total, d in zip((d_outputs, self._d_log_std[None], d_values[0]), others, strict=True):
                total += d
            figures["loss"] += added

        d_critic_seen = critic.heads.backward(d[:, None] for d in d_values)[:, : critic_seen.shape[1]]
        d_seen = actor.heads.backward([d_outputs])
        if d_memory is not None:
            d_seen += d_memory
        if critic.trunk is not None:
            return figures, actor.trunk.backward(d_seen) + critic.trunk.backward(d_critic_seen)
        if network.critic_trains_shared_core:
            d_seen += d_critic_seen
        return figures, actor.trunk.backward(d_seen)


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
