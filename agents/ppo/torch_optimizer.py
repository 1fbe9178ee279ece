"""PPO's update in torch: the reference for the kernels, and the path for GPUs, gSDE and users' modules."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch

from recall_rl.agents.cores.timelines import Packed
from recall_rl.agents.kernels.adam import ClippedStep
from recall_rl.agents.policies.network import Network, inputs_of
from recall_rl.agents.ppo.batch import Minibatch
from recall_rl.agents.ppo.rollout import padded
from recall_rl.base.arrays import map_arrays


class TorchOptimizer:
    """With `use_kernels`, the cores and Adam still run on kernels where they can."""

    def __init__(self, network: Network, use_kernels: bool, heads: Sequence[Any] = ()) -> None:
        self.network, self.policy, self._use_kernels = network, network.policy, use_kernels
        self._device, self._is_foreign = network.policy.device, network.is_foreign
        self._step = ClippedStep(self.policy.optimizer, use_kernels)
        self._heads = {head: ClippedStep(head.optimizer, use_kernels) for head in heads}

    def update(self, batch: Minibatch) -> dict[str, float]:
        objective = batch.objective
        watch: Any = inputs_of(self.policy.value_net) if self._heads else nullcontext()
        with watch as latents:
            values, log_probs, entropies = self._evaluate(batch)
        old_values, old_log_probs, advantages, returns = map(
            self._tensor, (batch.old_values, batch.old_log_probs, batch.advantages, batch.returns)
        )

        log_ratio = log_probs - old_log_probs
        ratio = log_ratio.exp()
        held = ratio.clamp(1 - objective.clip_range, 1 + objective.clip_range)
        policy_loss = -torch.minimum(advantages * ratio, advantages * held).mean()
        value_loss = _value_loss(values, old_values, returns, objective.clip_range_vf)
        if batch.signals is not None:
            latent = latents[-1][self._tensor(batch.pieces.padded_rows())] if self._is_foreign else latents[-1]
            for head, (old, wanted) in zip(self._heads, self._tensor(batch.signals), strict=True):
                value_loss = value_loss + _value_loss(head(latent), old, wanted, objective.clip_range_vf)
        entropy_loss = log_probs.mean() if entropies is None else -entropies.mean()  # squashed gSDE has no formula
        loss = policy_loss + objective.ent_coef * entropy_loss + objective.vf_coef * value_loss

        statistics = {
            "policy_gradient_loss": policy_loss.item(),
            "value_loss": value_loss.item(),
            "entropy_loss": entropy_loss.item(),
            "approx_kl": (ratio - 1 - log_ratio).mean().item(),
            "clip_fraction": (held != ratio).float().mean().item(),
            "loss": loss.item(),
        }
        if not objective.has_diverged(statistics["approx_kl"]):
            self.policy.optimizer.zero_grad()
            for head in self._heads:
                head.zero_grad()
            loss.backward()
            for step in self._step, *self._heads.values():
                step(objective.max_grad_norm)
        return statistics

    def get_modules(self) -> dict[str, Any]:
        return {"Policy": self.policy, "Optimizer": self.policy.optimizer}

    def _evaluate(self, batch: Minibatch) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        network = self.network
        if self._is_foreign:
            samples, rows = padded(batch, network.layout, self._device), self._tensor(batch.pieces.padded_rows())
            values, log_probs, entropies = self.policy.evaluate_actions(
                samples.observations, network.sb3_actions(samples.actions), samples.lstm_states, samples.episode_starts
            )
            return values.flatten()[rows], log_probs[rows], None if entropies is None else entropies[rows]
        obs, actions = map_arrays(self._tensor, batch.observations), self._tensor(batch.actions)
        masks = None if batch.masks is None else self._tensor(batch.masks)
        timeline = Packed(batch.pieces, self._use_kernels)
        distribution, values, _ = network.run(obs, self._tensor(batch.state), timeline, actions, masks)
        return values.flatten(), distribution.log_prob(network.sb3_actions(actions)), distribution.entropy()

    def _tensor(self, array: Any) -> torch.Tensor:
        return torch.as_tensor(array, device=self._device)


def _value_loss(values: torch.Tensor, old: torch.Tensor, returns: torch.Tensor, limit: float | None) -> torch.Tensor:
    if limit is not None:
        values = old + (values - old).clamp(-limit, limit)
    return (returns - values).square().mean()
