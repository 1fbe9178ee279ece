"""PPO's update on kernels. Torch runs only a features extractor that has weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from recall_rl.agents.kernels.actions import clipped_policy_loss
from recall_rl.agents.kernels.adam import ClippedStep
from recall_rl.agents.policies.towers import NO_MASKS, Towers
from recall_rl.agents.ppo.batch import Minibatch, Objective


class KernelOptimizer:
    def __init__(self, towers: Towers, heads: Sequence[Any] = ()) -> None:
        self.towers, self.policy = towers, towers.network.policy
        self._step = ClippedStep(self.policy.optimizer, use_kernels=True)
        self._heads = {head: ClippedStep(head.optimizer, use_kernels=True) for head in heads}
        self._log_p = np.empty(towers.network.actions.mask_size)
        self._d_log_std = np.zeros_like(towers.log_std)
        self._has_gradients = False
        self.policy.optimizer.zero_grad()

    def update(self, batch: Minibatch) -> dict[str, float]:
        towers, policy, objective = self.towers, self.policy, batch.objective
        actor_features, actor_tensor = towers.features(batch.observations)
        critic_features, critic_tensor = (
            (actor_features, actor_tensor)
            if policy.share_features_extractor
            else towers.features(batch.observations, True)
        )
        timing = batch.state, batch.pieces.sizes
        previous = self._previous_actions(batch)

        memory = towers.cores[0].forward(_beside(actor_features, previous), *timing)
        d_outputs, statistics = self._policy_loss(towers.actor.forward(memory, *timing), batch)
        if len(towers.cores) == 2:
            critic_input = towers.cores[1].forward(_beside(critic_features, previous), *timing)
        else:
            critic_input = memory if policy.shared_lstm else critic_features
        latent = critic_input
        for layer in towers.critic.layers[:-1]:
            latent = layer.forward(latent, *timing)
        values = towers.critic.layers[-1].forward(latent, *timing)[:, 0]
        d_values, statistics["value_loss"] = _value_loss(values, batch.old_values, batch.returns, objective)
        d_heads = []
        for head, (old, returns) in zip(self._heads, () if batch.signals is None else batch.signals, strict=True):
            d_head, loss = _value_loss(head.values(latent), old, returns, objective)
            d_heads.append(d_head)
            statistics["value_loss"] += loss
        statistics["loss"] = (
            statistics["policy_gradient_loss"]
            + objective.ent_coef * statistics["entropy_loss"]
            + objective.vf_coef * statistics["value_loss"]
        )
        if objective.has_diverged(statistics["approx_kl"]):
            return statistics

        d_critic = self._critic_backward(latent, d_values, d_heads)
        d_memory: Any = towers.actor.backward(d_outputs, True)
        if len(towers.cores) == 2:
            d_critic = towers.cores[1].backward(d_critic, critic_tensor is not None)
        elif policy.shared_lstm:
            d_memory, d_critic = d_memory + d_critic if towers.network.critic_trains_shared_core else d_memory, None
        d_actor = towers.cores[0].backward(d_memory, actor_tensor is not None)
        self._set_gradients([(actor_tensor, d_actor), (critic_tensor, d_critic)])
        for step in self._step, *self._heads.values():
            step(objective.max_grad_norm)
        return statistics

    def get_modules(self) -> dict[str, Any]:
        return {"Policy": self.policy, "Optimizer": self.policy.optimizer}

    def _critic_backward(self, latent: np.ndarray, d_values: np.ndarray, d_heads: list[np.ndarray]) -> Any:
        """The reward providers' value heads branch off before the critic's last layer."""
        *body, last = self.towers.critic.layers
        gradient: Any = last.backward(d_values[:, None], True, True)
        for head, d_head in zip(self._heads, d_heads, strict=True):
            head.weight.grad, head.bias.grad = map(torch.from_numpy, (d_head @ latent, d_head.sum(keepdims=True)))
            gradient += d_head[:, None] * head.weight.detach().numpy()
        for layer in reversed(body):
            gradient = layer.backward(gradient, True, True)
        return gradient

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
    errors = (values - returns).astype(np.float64)
    return (errors * slope).astype(np.float32), float(errors @ errors) / len(errors)
