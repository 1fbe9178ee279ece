"""Descend PPO's loss in torch: the reference for the kernels, and the path for whatever they do not cover."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from recall_rl.agents.kernels.adam import ClippedStep
from recall_rl.agents.learners.loss_terms import LossTerms, Outputs
from recall_rl.agents.learners.ppo.batch import Evaluation, Minibatch, padded
from recall_rl.agents.learners.ppo.signals import ValueHead
from recall_rl.agents.networks.distribution import ActionDistribution
from recall_rl.agents.networks.network import PPONetwork, checked_loss, inputs_of
from recall_rl.agents.networks.timelines import Packed
from recall_rl.agents.networks.trunk import as_tensors
from recall_rl.base.peers import ALONE, Peers
from recall_rl.base.protocols import ComputePath


class TorchUpdate:
    """With `use_kernels`, the cores and Adam still run on kernels where they can."""

    def __init__(
        self,
        network: PPONetwork,
        heads: Sequence[ValueHead],
        loss: Callable[[Minibatch, Evaluation], torch.Tensor],
        use_kernels: bool,
        reason: str,
        peers: Peers = ALONE,
        terms: LossTerms | None = None,
    ) -> None:
        self.path = ComputePath("torch", reason)
        self._network, self._heads, self._loss, self._use_kernels = network, heads, loss, use_kernels
        self._device, self._peers, self._terms = network.policy.device, peers, terms
        if terms is not None and network.own_forward:
            raise ValueError(f"loss_terms cannot see inside a policy with its own {network.own_forward}")
        self._steps = [ClippedStep(owner.optimizer, use_kernels) for owner in (network.policy, *heads)]

    def __call__(self, batch: Minibatch) -> dict[str, float]:
        tensors = Minibatch(*(as_tensors(field, self._device) for field in batch))
        outputs = self._evaluate_own(batch) if self._network.own_forward else self._evaluate(tensors)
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
            if self._terms is not None:
                self._terms.descend(batch.objective.max_grad_norm, self._use_kernels, self._peers, batch.share)
        return {"approx_kl": approx_kl, "loss": loss.item()}

    def _evaluate(self, batch: Minibatch) -> Evaluation:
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

    def _evaluate_own(self, batch: Minibatch) -> Evaluation:
        """Through sb3-contrib's interface, which takes padded sequences."""
        network, policy = self._network, self._network.policy
        samples = padded(batch, network.layout, self._device)
        rows = as_tensors(batch.pieces.padded_rows(), self._device)
        with inputs_of(policy.value_net if self._heads else torch.nn.Identity()) as latents:
            values, log_probs, entropies = policy.evaluate_actions(
                samples.observations, network.sb3_actions(samples.actions), samples.lstm_states, samples.episode_starts
            )
        entropies = None if entropies is None else entropies[rows]
        signal_values = [head(latents[-1][rows]) for head in self._heads]
        return Evaluation(values.flatten()[rows], log_probs[rows], entropies, signal_values, None)
