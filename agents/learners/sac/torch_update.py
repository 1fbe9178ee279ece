"""Descend SAC's loss in torch: the reference for the kernels, and the path for whatever they do not cover."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

import torch
from torch import nn

from recall_rl.agents.learners.loss_terms import Outputs
from recall_rl.agents.learners.sac.sampling import Batch
from recall_rl.agents.learners.sac.update import Parts, SoftUpdate
from recall_rl.agents.networks.distribution import encode_actions
from recall_rl.agents.networks.network import checked_loss
from recall_rl.agents.networks.timelines import Packed
from recall_rl.agents.networks.trunk import Trunk, as_tensors
from recall_rl.base.protocols import ComputePath


class Estimates:
    """What the networks make of a batch's steps. Each is computed when `loss` first reads it.

    Values are [critics, signals, steps], the task's reward being the first signal. Entropies are [steps, parts].
    """

    def __init__(self, parts: Parts, batch: Batch, use_kernels: bool) -> None:
        network = self._network = parts.network
        self._batch, self._heads, self._timeline = batch, parts.heads, Packed(batch.pieces, use_kernels)
        self._taken = encode_actions(network.actions, batch.actions)
        (seen,) = self._see([network.trunk], batch.used)
        self._sampled, entropies = network.distribution(seen, batch.masks).relax()
        self.memory = seen[batch.now]  # what the actor's heads read
        self.entropies, self.next_entropies = entropies[batch.now], entropies[batch.ahead].detach()
        self.ent_coefs = parts.log_ent_coef.detach().exp()  # [parts], as they were before this update

    @cached_property
    def values(self) -> torch.Tensor:
        """The critics', of the actions that were taken."""
        return self._values(self._seen, self._taken[self._batch.used[self._batch.now]])

    @cached_property
    def sampled_values(self) -> torch.Tensor:
        """The critics', of the actor's own actions. Their memories are not run again after the critics' step."""
        return self._values([seen.detach() for seen in self._seen], self._sampled[self._batch.now])

    @cached_property
    @torch.no_grad()
    def next_values(self) -> torch.Tensor:
        """[signals, steps]: the lowest target critic's, of the actor's own actions at the next step.

        Lowest by its sum, since each signal's own minimum would add up to too much pessimism.
        """
        seen = self._see(self._network.target_trunks, self._batch.used[self._batch.ahead])
        values = self._values(seen, self._sampled[self._batch.ahead], of_targets=True)
        lowest = values.sum(dim=1, keepdim=True).argmin(dim=0, keepdim=True)
        return values.take_along_dim(lowest, dim=0)[0]

    @cached_property
    def _seen(self) -> list[torch.Tensor]:
        is_shared = self._network.policy.share_features_extractor  # as in SB3, only the actor trains it then
        return self._see(self._network.critic_trunks, self._batch.used[self._batch.now], detached=is_shared)

    def _see(self, trunks: Sequence[Trunk], rows: torch.Tensor, detached: bool = False) -> list[torch.Tensor]:
        features = trunks[0].encode(self._batch.observations)
        features = features.detach() if detached else features
        state = features.new_zeros(self._batch.pieces.count, trunks[0].state_size)
        return [trunk.recall(features, state, self._timeline, self._taken)[0][rows] for trunk in trunks]

    def _values(self, seen: list[torch.Tensor], encoded: torch.Tensor, of_targets: bool = False) -> torch.Tensor:
        """A critic reads the continuous values. With branches, an action's value is the mean of its choices'."""
        spec, policy, outputs = self._network.actions, self._network.policy, []
        values, shares = encoded.split([spec.continuous, spec.mask_size], dim=1)
        for index, layers in enumerate((policy.critic_target if of_targets else policy.critic).q_networks):
            tips: list[nn.Module] = [(head.targets if of_targets else head.layers)[index] for head in self._heads]
            body, tips = (layers[:-1], [layers[-1], *tips]) if tips else (nn.Identity(), [layers])
            hidden = body(torch.cat([seen[index], values], dim=1))
            outputs.append(torch.stack([tip(hidden) for tip in tips]))
        stacked = torch.stack(outputs)
        return (stacked * shares).sum(dim=3) / len(spec.branches) if spec.branches else stacked.squeeze(dim=3)


class TorchUpdate(SoftUpdate):
    """With `use_kernels`, the cores and Adam still run on kernels where they can."""

    def __init__(
        self, parts: Parts, loss: Callable[[str, Batch, Estimates], torch.Tensor], use_kernels: bool, reason: str
    ) -> None:
        super().__init__(parts, use_kernels)
        self.path, self._loss = ComputePath("torch", reason), loss

    def __call__(self, batch: Batch) -> dict[str, float]:
        device = self.parts.log_ent_coef.device
        batch = Batch(*(as_tensors(field, device) for field in batch))
        estimates = Estimates(self.parts, batch, self.use_kernels)
        statistics = {"ent_coef": estimates.ent_coefs.mean().item()}
        for part, steps in self.steps.items():
            loss = checked_loss(self._loss(part, batch, estimates))
            for step in steps:
                step.clear_gradients()
            if part == "actor" and (terms := self.parts.terms) is not None:
                rows, memory = batch.learned_rows(), estimates.memory
                distribution = partial(self.parts.network.distribution, memory, rows.masks)
                loss = loss + terms.loss(rows, Outputs(memory, distribution, rows.actions))
            trained = [tensor for step in steps for tensor in step.parameters if tensor.requires_grad]
            if trained and loss.requires_grad:
                loss.backward(inputs=trained, retain_graph=True)  # a user's terms may share a part of the graph
                self.descend(part)
            statistics[f"{part}_loss"] = loss.item()
        return statistics
