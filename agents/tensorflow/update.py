"""PPO's update in TensorFlow."""

import math
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
import torch

from recall_rl.agents.kernels.adam import check_gradient_norm
from recall_rl.agents.learners.ppo.batch import Minibatch
from recall_rl.agents.tensorflow.graphs import Graph
from recall_rl.agents.tensorflow.mirror import Mirror
from recall_rl.agents.tensorflow.twin import Twin
from recall_rl.base.protocols import ComputePath

_STATISTICS = ("policy_gradient_loss", "value_loss", "entropy_loss", "approx_kl", "clip_fraction", "loss")


class TensorFlowUpdate:
    """Takes Adam's settings and moments from the policy's torch optimiser, and leaves weights and moments there."""

    path = ComputePath("tensorflow", "that is the framework")

    def __init__(self, twin: Twin) -> None:
        self._twin, self._policy = twin, twin.network.policy
        self._trained: list[torch.Tensor] = []
        self._groups: list[dict[str, Any]] = []

    def pull(self) -> None:
        """Take up what changed in torch's optimiser, and which parameters are frozen."""
        variables = self._twin.mirror.variables
        pairs = [
            (tensor, group)
            for group in self._policy.optimizer.param_groups
            for tensor in group["params"]
            if tensor.requires_grad and tensor in variables
        ]
        if not pairs:
            raise ValueError("Every parameter of the policy is frozen, so there is nothing to train")
        trained, self._groups = [tensor for tensor, _ in pairs], [group for _, group in pairs]
        if list(map(id, trained)) != list(map(id, self._trained)):
            self._weights, self._moments = [variables[tensor] for tensor in trained], Mirror()
            self._means, self._squares = (
                [self._moments.follow(partial(self._state, tensor, name)) for tensor in trained]
                for name in ("exp_avg", "exp_avg_sq")
            )
            self._differentiate, self._apply = Graph(self._gradient), Graph(self._adam)
            self._trained = trained
        self._moments.pull()

    def __call__(self, batch: Minibatch) -> dict[str, float]:
        twin, objective = self._twin, batch.objective
        previous = twin.previous(batch.state)
        if twin.layout.action_size:
            previous = np.concatenate([previous, twin.actions.encode(batch.actions[batch.pieces.previous_rows()])])
        value_range = math.inf if objective.clip_range_vf is None else objective.clip_range_vf
        figures, gradient, norm = self._differentiate(
            *twin.inputs(batch.observations, batch.masks), batch.state, previous, batch.pieces.sizes, batch.actions,
            np.array([batch.old_values, batch.old_log_probs, batch.advantages, batch.returns], np.float32).T,
            np.array([objective.clip_range, value_range, objective.ent_coef, objective.vf_coef], np.float32),
        )  # fmt: skip
        statistics = dict(zip(_STATISTICS, figures.tolist(), strict=True))
        if not objective.has_diverged(statistics["approx_kl"]):
            scale = min(objective.max_grad_norm / (check_gradient_norm(float(norm)) + 1e-6), 1.0)
            self._step(gradient, scale)
        return statistics

    def _step(self, gradient: np.ndarray, scale: float) -> None:
        counts, rows = [self._state(tensor, "step") for tensor in self._trained], []
        for count, group in zip(counts, self._groups, strict=True):
            step, (beta1, beta2) = float(count) + 1, map(float, group["betas"])
            # Torch adds epsilon after it corrects the second moment's bias, and TensorFlow before.
            epsilon = group["eps"] * math.sqrt(1 - beta2**step)
            rows.append([scale, beta1**step, beta2**step, float(group["lr"]), beta1, beta2, epsilon])
        mirrors = self._twin.mirror, self._moments
        for mirror in mirrors:
            mirror.forget()
        self._apply(gradient, np.array(rows, np.float32))
        for mirror in mirrors:
            mirror.push()
        for count in counts:
            count.add_(1)

    def _state(self, tensor: torch.Tensor, name: str) -> torch.Tensor:
        state = self._policy.optimizer.state[tensor]
        if not state:
            state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(tensor), exp_avg_sq=torch.zeros_like(tensor))
        if name != "step" and state[name].shape != tensor.shape:
            raise ValueError(f"The optimiser's state does not fit a parameter of shape {tuple(tensor.shape)}")
        return state[name]

    def _gradient(
        self, obs: list[tf.Tensor], masks: tf.Tensor, state: tf.Tensor, previous: tf.Tensor, sizes: tf.Tensor,
        actions: tf.Tensor, targets: tf.Tensor, settings: tf.Tensor,
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:  # fmt: skip
        """The statistics, the gradients of all trained weights end to end, and their norm."""
        old_values, old_log_probs, advantages, returns = tf.unstack(targets, axis=1)
        clip_range, value_range, ent_coef, vf_coef = tf.unstack(settings, 4)
        distribution, values, _ = self._twin.run(obs, state, previous, masks, sizes)

        log_ratio = distribution.log_prob(actions) - old_log_probs
        ratio = tf.exp(log_ratio)
        held = tf.clip_by_value(ratio, 1 - clip_range, 1 + clip_range)
        policy_loss = -tf.reduce_mean(tf.minimum(advantages * ratio, advantages * held))
        values = old_values + tf.clip_by_value(values - old_values, -value_range, value_range)
        value_loss = tf.reduce_mean(tf.square(returns - values))
        entropy_loss = -distribution.mean_entropy()
        loss = policy_loss + ent_coef * entropy_loss + vf_coef * value_loss

        approx_kl = tf.reduce_mean(ratio - 1 - log_ratio)
        clip_fraction = tf.reduce_mean(tf.cast(held != ratio, tf.float32))
        gradient = tf.concat([tf.reshape(part, [-1]) for part in tf.gradients(loss, self._weights)], axis=0)
        figures = tf.stack([policy_loss, value_loss, entropy_loss, approx_kl, clip_fraction, loss])
        return figures, gradient, tf.norm(gradient)

    def _adam(self, gradient: tf.Tensor, settings: tf.Tensor) -> tuple[()]:
        parts = tf.split(gradient, [tensor.numel() for tensor in self._trained])
        rows = tf.unstack(settings, len(parts))
        for weight, mean, square, part, row in zip(self._weights, self._means, self._squares, parts, rows, strict=True):
            scale, power1, power2, rate, beta1, beta2, epsilon = tf.unstack(row)
            tf.raw_ops.ResourceApplyAdam(
                var=weight.handle, m=mean.handle, v=square.handle, grad=scale * tf.reshape(part, weight.shape),
                lr=rate, beta1=beta1, beta2=beta2, beta1_power=power1, beta2_power=power2, epsilon=epsilon,
            )  # fmt: skip
        return ()
