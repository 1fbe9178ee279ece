"""Descend PPO's loss in torch: the reference for the kernels, and the path for whatever they do not cover."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from recall_rl.agents.kernels.adam import ClippedStep
from recall_rl.agents.learners.loss_terms import LossTerms, Outputs
from recall_rl.agents.learners.ppo.batch import Evaluation, Minibatch
from recall_rl.agents.learners.ppo.signals import ValueHead
from recall_rl.agents.networks.distribution import ActionDistribution
from recall_rl.agents.networks.network import PPONetwork, checked_loss
from recall_rl.agents.networks.timelines import Packed
from recall_rl.agents.networks.trunk import as_tensors
from recall_rl.base.peers import Peers
from recall_rl.base.protocols import ComputePath


class Parts(NamedTuple):
    """All that an update changes."""

    network: PPONetwork
    heads: Sequence[ValueHead]
    terms: LossTerms | None
    peers: Peers

    def optimizers(self) -> list[torch.optim.Optimizer]:
        own = [owner.optimizer for owner in (self.network.policy, *self.heads)]
        return own if self.terms is None else own + self.terms.optimizers


class TorchUpdate:
    """With `use_kernels`, the cores and Adam still run on kernels where they can."""

    def __init__(
        self, parts: Parts, loss: Callable[[Minibatch, Evaluation], torch.Tensor], use_kernels: bool, reason: str
    ) -> None:
        self._network, self._heads, self._terms, self._peers = parts
        self.path, self._loss, self._use_kernels = ComputePath("torch", reason), loss, use_kernels
        self._device = parts.network.policy.device
        self._steps = [ClippedStep(one, use_kernels) for one in parts.optimizers()]

    def __call__(self, batch: Minibatch) -> dict[str, float]:
        tensors = Minibatch(*(as_tensors(field, self._device) for field in batch))
        outputs = self._evaluate(tensors, batch)
        log_ratio = outputs.log_probs.detach() - tensors.old_log_probs
        approx_kl = batch.whole_kl((log_ratio.exp() - 1 - log_ratio).mean().item(), self._peers)
        loss = checked_loss(self._loss(tensors, outputs))
        if self._terms is not None and (memory := outputs.memory) is not None:
            distribution = partial(self._network.distribution, memory, tensors.masks)
            actions = self._network.sb3_actions(tensors.actions)
            loss = loss + self._terms.loss(tensors, Outputs(memory, distribution, actions, outputs.values))
        if not batch.objective.has_diverged(approx_kl):
            for step in self._steps:
                step.clear_gradients()
            loss.backward()
            self._peers.sum_gradients((one for step in self._steps for one in step.parameters), batch.share)
            for step in self._steps:
                step(batch.objective.max_grad_norm)
        return {"approx_kl": approx_kl, "loss": loss.item()}

    def _evaluate(self, batch: Minibatch, arrays: Minibatch) -> Evaluation:
        network = self._network
        timeline = Packed(batch.pieces, self._use_kernels)
        outputs = network.run(batch.observations, batch.state, timeline, batch.actions, privileged=batch.privileged)
        distribution = network.distribution(outputs.seen, batch.masks)
        log_probs = distribution.log_prob(network.sb3_actions(batch.actions))
        signal_values = [head(outputs.critic_latent) for head in self._heads]
        has_barrier = (
            batch.objective.barrier_coef and network.actions.branches and isinstance(distribution, ActionDistribution)
        )
        extras = signal_values, outputs.seen, distribution.barrier() if has_barrier else None
        return Evaluation(outputs.values.flatten(), log_probs, distribution.entropy(), *extras)
