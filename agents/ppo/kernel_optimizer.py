"""PPO's update on kernels. Torch runs only a features extractor that has weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from recall_rl.agents.kernels.actions import clipped_policy_loss
from recall_rl.agents.kernels.adam import ClippedStep
from recall_rl.agents.policies.towers import NO_MASKS, Towers
from recall_rl.agents.ppo.batch import Minibatch, Objective
from recall_rl.agents.ppo.second_thread import SecondThread

SHARED_ADAM_SIZE = 300_000  # with fewer weights, Adam is done before a second thread wakes


class KernelOptimizer:
    def __init__(self, towers: Towers, heads: Sequence[Any] = ()) -> None:
        self.towers, self.policy = towers, towers.network.policy
        self._step = ClippedStep(self.policy.optimizer, use_kernels=True)
        self._heads = {head: ClippedStep(head.optimizer, use_kernels=True) for head in heads}
        self._log_p = np.empty(towers.network.actions.mask_size)
        self._d_log_std = np.zeros_like(towers.log_std)
        self._has_gradients = False
        self._threads, self._weight_count = SecondThread(), sum(tensor.numel() for tensor in self._step.parameters)
        for tensor in self._step.parameters:
            tensor.grad = None

    def update(self, batch: Minibatch) -> dict[str, float]:
        towers, policy, objective = self.towers, self.policy, batch.objective
        actor_features, actor_tensor = towers.features(batch.observations)
        critic_features, critic_tensor = (
            (actor_features, actor_tensor)
            if policy.share_features_extractor
            else towers.features(batch.observations, True)
        )
        previous, timing = self._previous_actions(batch), (batch.state, batch.pieces.sizes)
        self._threads.work = len(batch.actions) * self._weight_count

        def actor_half() -> tuple[Any, dict[str, float]]:
            memory = towers.cores[0].forward(_beside(actor_features, previous), *timing)
            d_outputs, statistics = self._policy_loss(towers.actor.forward(memory, *timing), batch)
            d_memory: Any = towers.actor.backward(d_outputs, True)
            if policy.shared_lstm:
                d_shared, statistics["value_loss"] = self._critic_heads(memory, batch)
                d_memory = d_memory + d_shared if towers.network.critic_trains_shared_core else d_memory
            return towers.cores[0].backward(d_memory, actor_tensor is not None), statistics

        def critic_half() -> tuple[Any, dict[str, float]]:
            if policy.shared_lstm:
                return None, {}
            core = towers.cores[1] if len(towers.cores) == 2 else None
            memory = core.forward(_beside(critic_features, previous), *timing) if core else critic_features
            d_memory, loss = self._critic_heads(memory, batch)
            return core.backward(d_memory, critic_tensor is not None) if core else d_memory, {"value_loss": loss}

        (d_actor, statistics), (d_critic, critic_statistics) = self._threads.both(actor_half, critic_half)
        statistics |= critic_statistics
        statistics["loss"] = (
            statistics["policy_gradient_loss"]
            + objective.ent_coef * statistics["entropy_loss"]
            + objective.vf_coef * statistics["value_loss"]
        )
        if not objective.has_diverged(statistics["approx_kl"]):
            self._set_gradients([(actor_tensor, d_actor), (critic_tensor, d_critic)])
            self._step(objective.max_grad_norm, self._threads.both if self._weight_count > SHARED_ADAM_SIZE else None)
            for step in self._heads.values():
                step(objective.max_grad_norm)
        return statistics

    def get_modules(self) -> dict[str, Any]:
        return {"Policy": self.policy, "Optimizer": self.policy.optimizer}

    def _critic_heads(self, latent: np.ndarray, batch: Minibatch) -> tuple[Any, float]:
        """The input's gradient and the value loss. Reward providers' heads stand beside the last layer."""
        timing, (*body, last) = (batch.state, batch.pieces.sizes), self.towers.critic.layers
        for layer in body:
            latent = layer.forward(latent, *timing)
        values = last.forward(latent, *timing)[:, 0]
        d_values, total = _value_loss(values, batch.old_values, batch.returns, batch.objective)
        gradient: Any = last.backward(d_values[:, None], True, True)
        for head, (old, returns) in zip(self._heads, () if batch.signals is None else batch.signals, strict=True):
            d_head, loss = _value_loss(head.values(latent), old, returns, batch.objective)
            head.weight.grad, head.bias.grad = map(torch.from_numpy, (d_head @ latent, d_head.sum(keepdims=True)))
            gradient += d_head[:, None] * head.weight.detach().numpy()
            total += loss
        for layer in reversed(body):
            gradient = layer.backward(gradient, True, True)
        return gradient, total

    def _previous_actions(self, batch: Minibatch) -> np.ndarray | None:
        layout, spec = self.towers.network.layout, self.towers.network.actions
        if not layout.action_size:
            return None
        later = spec.encode(batch.actions[batch.pieces.previous_rows()])
        return np.concatenate([batch.state[:, layout.core_size : layout.size], later])

    def _policy_loss(self, outputs: np.ndarray, batch: Minibatch) -> tuple[np.ndarray, dict[str, float]]:
        spec, logits = self.towers.network.actions, self.towers.logits(outputs)
        d_logits = np.empty_like(logits)
        self._d_log_std.fill(0)
        figures = clipped_policy_loss(
            logits, self.towers.log_std, spec.edges, NO_MASKS if batch.masks is None else batch.masks, batch.actions,
            batch.old_log_probs, batch.advantages, float(batch.objective.clip_range), float(batch.objective.ent_coef),
            self._log_p, d_logits, self._d_log_std,
        )  # fmt: skip
        names = "policy_gradient_loss", "entropy_loss", "approx_kl", "clip_fraction"
        return d_logits[:, 1::2].copy() if spec.is_binary else d_logits, dict(zip(names, figures, strict=True))

    def _set_gradients(self, features: list[tuple[torch.Tensor | None, np.ndarray | None]]) -> None:
        if not self._has_gradients:  # the towers reuse their arrays, so torch needs to be shown them only once
            towers, self._has_gradients = (*self.towers.cores, self.towers.actor, self.towers.critic), True
            pairs = [pair for tower in towers for pair in zip(tower.parameters, tower.gradients(), strict=True)]
            for tensor, gradient in [
                *pairs,
                *([(self.policy.log_std, self._d_log_std)] if self._d_log_std.size else []),
            ]:
                tensor.grad = torch.from_numpy(gradient) if tensor.requires_grad else None
        graphs = [
            (tensor, d) for tensor, d in features if tensor is not None and d is not None and tensor.requires_grad
        ]
        if graphs:
            self.policy.pi_features_extractor.zero_grad()
            self.policy.vf_features_extractor.zero_grad()
            gradients = [torch.from_numpy(d[:, : tensor.shape[1]].copy()) for tensor, d in graphs]
            torch.autograd.backward([tensor for tensor, _ in graphs], gradients)


def _beside(features: np.ndarray, previous_actions: np.ndarray | None) -> np.ndarray:
    return features if previous_actions is None else np.concatenate([features, previous_actions], axis=1)


def _value_loss(
    values: np.ndarray, old: np.ndarray, returns: np.ndarray, objective: Objective
) -> tuple[np.ndarray, float]:
    """The gradient of the weighted loss, and the loss."""
    slope: Any
    limit, slope = objective.clip_range_vf, 2 * objective.vf_coef / len(values)
    if limit is not None:
        change = values - old
        values, slope = old + np.clip(change, -limit, limit), slope * (np.abs(change) <= limit)
    errors = np.subtract(values, returns, dtype=np.float64)
    return np.multiply(errors, slope, dtype=np.float32), float(errors.dot(errors)) / len(errors)
