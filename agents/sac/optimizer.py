"""SAC's update."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from recall_rl.agents.cores.timelines import Packed, core_tower
from recall_rl.agents.kernels.adam import ClippedStep
from recall_rl.agents.kernels.autograd import run_tower
from recall_rl.agents.kernels.tower import Tower
from recall_rl.agents.policies.towers import flattener
from recall_rl.agents.sac.network import Choice, SoftNetwork
from recall_rl.agents.sac.sampling import Batch
from recall_rl.base.arrays import map_arrays

if TYPE_CHECKING:
    from recall_rl.agents.sac.algorithm import RecurrentSAC

# The automatic target for a branch, as a share of its greatest possible entropy.
DISCRETE_ENTROPY_SHARE = 0.2
_MODELESS = nn.Linear, nn.Conv2d, nn.ReLU, nn.Tanh, nn.Flatten, nn.Sequential, nn.ModuleList, nn.LSTM, nn.GRU, nn.RNN


class SoftOptimizer:
    """One torch graph. With kernels, each core and each stack of layers is a single node of it."""

    def __init__(self, model: "RecurrentSAC", network: SoftNetwork) -> None:
        self.model, self.network = model, network
        policy = network.policy
        self._device, self._use_kernels = policy.device, model.use_kernels and policy.device.type == "cpu"
        # Switching modes twice a step is slow, and only such modules as dropout and cuDNN's recurrences notice.
        self.needs_training_mode = not self._use_kernels or not all(map(_ignores_mode, policy.modules()))
        self._towers: dict[nn.Module, Tower | None] = {}
        self._bodies: dict[nn.Module, nn.Module] = {}
        self._flatteners = {
            half: flattener(half.features_extractor, network.observations, policy.normalize_images)
            for half in (policy.actor, policy.critic, policy.critic_target)
        }
        optimizers = [policy.actor.optimizer, policy.critic.optimizer, model.ent_coef_optimizer]
        self._heads = model._heads()
        optimizers += [head.optimizer for head in self._heads]
        self._steps = {one: ClippedStep(one, self._use_kernels) for one in optimizers if one is not None}
        self._states = [one.state for one in self._steps]
        self._averaged = list(policy.critic_target.parameters()), list(policy.critic.parameters())
        for head in self._heads:
            self._averaged[0].extend(head.targets.parameters())
            self._averaged[1].extend(head.layers.parameters())
        self._copied = list(policy.critic_target.buffers()), list(policy.critic.buffers())

    def is_current(self, network: SoftNetwork) -> bool:
        """False once the policy's modules have changed or an optimiser's state has been loaded."""
        return network is self.network and all(a.state is b for a, b in zip(self._steps, self._states, strict=True))

    def update(self, batch: Batch) -> dict[str, float]:
        model, network, policy = self.model, self.network, self.network.policy
        used, now, ahead = map(self._tensor, (batch.used, batch.now, batch.ahead))
        masks = None if batch.masks is None else self._tensor(batch.masks)
        encoded = self._tensor(network.actions.encode(batch.actions))
        inputs = batch, encoded

        (seen,) = self._see(policy.actor, used, *inputs)
        choice = network.choose(self._run(policy.actor.latent_pi, seen), masks)
        weights = self._branch_weights(choice)
        entropies = choice.entropies[now]
        ent_coefs = model.log_ent_coef.detach().exp()
        statistics = {"ent_coef": ent_coefs.mean().item()}
        if model.ent_coef_optimizer is not None:
            excess = entropies.detach().mean(dim=0) - self._tensor(self._target_entropies(batch))
            statistics["ent_coef_loss"] = self._descend(model.log_ent_coef @ excess, model.ent_coef_optimizer)

        with torch.no_grad():
            seen_ahead = self._see(policy.critic_target, used[ahead], *inputs)
            values = self._values(policy.critic_target, seen_ahead, choice.values[ahead], _rows(weights, ahead))
            soft_values = _of_lowest_critic(values)
            soft_values[0] += choice.entropies[ahead] @ ent_coefs
            returns, discounts = self._returns(batch)
            targets = returns + discounts * soft_values

        rows, count = used[now], network.actions.continuous
        seen_now, taken = self._see(policy.critic, rows, *inputs), encoded[rows]
        taken_weights = None if weights is None else taken[:, count:] / len(network.actions.branches)
        errors = self._values(policy.critic, seen_now, taken[:, :count], taken_weights) - targets
        optimizers = policy.critic.optimizer, *(head.optimizer for head in self._heads)
        statistics["critic_loss"] = self._descend(errors.square().sum() * (0.5 / len(rows)), *optimizers)

        # The critics' heads have just moved. Their memories are not run again for so small a change.
        seen_now = [one.detach() for one in seen_now]
        values = self._values(policy.critic, seen_now, choice.values[now], _rows(weights, now), trains=False)
        actor_loss = -(values.sum(dim=1).amin(dim=0) + entropies @ ent_coefs).mean()
        statistics["actor_loss"] = self._descend(actor_loss, policy.actor.optimizer)
        return statistics

    @torch.no_grad()
    def update_targets(self, tau: float) -> None:
        torch._foreach_lerp_(*self._averaged, tau)
        for target, source in zip(*self._copied, strict=True):
            target.copy_(source)

    def get_modules(self) -> dict[str, Any]:
        return self.model.get_modules()

    def _see(self, half: Any, rows: torch.Tensor, batch: Batch, encoded: torch.Tensor) -> list[torch.Tensor]:
        """What each of an actor's or critic's heads reads at `rows`: its memory, if any, beside the features."""
        policy, pieces = self.network.policy, batch.pieces
        if self._use_kernels and (flatten := self._flatteners[half]):
            features = torch.from_numpy(flatten(batch.observations))
        else:
            features = self.network.features(map_arrays(self._tensor, batch.observations), half)
        if half is not policy.actor and policy.share_features_extractor:
            features = features.detach()  # as in SB3, only the actor trains a shared extractor
        if not half.memories:
            return [features[rows]] * (1 if half is policy.actor else half.n_critics)
        timeline, inputs = Packed(pieces, use_kernels=False), features
        if policy.previous_action or half is not policy.actor:
            inputs = torch.cat(
                [features, timeline.shift(encoded, encoded.new_zeros(pieces.count, encoded.shape[1]))], 1
            )
        seen = []
        for core in half.memories:
            state, tower = inputs.new_zeros(pieces.count, core.state_size), self._tower(core, core_tower)
            memory = run_tower(tower, inputs, state, pieces.sizes) if tower else timeline.run(core, inputs, state)[0]
            seen.append(torch.cat([memory, features], dim=1).index_select(0, rows))
        return seen

    def _values(
        self, critic: Any, seen: list[torch.Tensor], values: torch.Tensor, weights: Any, trains: bool = True
    ) -> torch.Tensor:
        """[critics, signals, rows], the task's reward first. With branches, outputs are summed by `weights`."""
        inputs = [torch.cat([one, values], dim=1) for one in seen] if values.shape[1] else seen
        outputs = torch.stack([self._action_values(critic, index, x, trains) for index, x in enumerate(inputs)])
        return outputs.squeeze(dim=3) if weights is None else (outputs * weights).sum(dim=3)

    def _action_values(self, critic: Any, index: int, inputs: torch.Tensor, trains: bool) -> torch.Tensor:
        """[signals, rows, outputs]. The reward providers' heads branch off before the last layer."""
        layers = critic.q_networks[index]
        if not self._heads:
            return self._run(layers, inputs, trains)[None]
        if layers not in self._bodies:
            self._bodies[layers] = layers[:-1]
        hidden = self._run(self._bodies[layers], inputs, trains)
        is_target = critic is self.network.policy.critic_target
        lasts = [layers[-1], *((head.targets if is_target else head.layers)[index] for head in self._heads)]
        return torch.stack([last(hidden) for last in lasts])

    def _returns(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """[signals, steps] of both: the discounted rewards, and the discount of the value after them."""
        gammas = np.array([self.model.gamma, *(provider.gamma for provider in self.model.reward_providers)])[:, None]
        rewards = batch.rewards[None] if batch.signals is None else np.concatenate([batch.rewards[None], batch.signals])
        returns = (rewards * gammas[..., None] ** np.arange(rewards.shape[2])).sum(axis=2)
        discounts = gammas**batch.horizons * ~batch.terminated
        return self._tensor(returns.astype(np.float32)), self._tensor(discounts.astype(np.float32))

    def _branch_weights(self, choice: Choice) -> torch.Tensor | None:
        """An action's value is the mean over its branches, so its expectation needs no sampling."""
        return torch.cat(choice.log_probs, dim=1).exp() / len(choice.log_probs) if choice.log_probs else None

    def _target_entropies(self, batch: Batch) -> np.ndarray:
        spec, wanted = self.network.actions, self.model.target_entropy
        greatest = np.log(spec.branches)
        if batch.masks is not None:
            greatest = np.log(np.add.reduceat(batch.masks[batch.now], spec.edges[:-1], axis=1)).mean(axis=0)
        if spec.continuous:
            first = -spec.continuous if wanted == "auto" else wanted
            return np.array([first, *DISCRETE_ENTROPY_SHARE * greatest], np.float32)
        share = DISCRETE_ENTROPY_SHARE if wanted == "auto" else float(wanted) / max(np.log(spec.branches).sum(), 1e-8)
        return (share * greatest).astype(np.float32)

    def _run(self, layers: nn.Module, inputs: torch.Tensor, trains: bool = True) -> torch.Tensor:
        tower = self._tower(layers, lambda module: Tower.of([module]))
        if tower is None:
            return layers(inputs)
        return run_tower(tower, inputs, inputs.new_empty(len(inputs), 0), np.array([len(inputs)]), trains)

    def _tower(self, module: Any, build: Any) -> Tower | None:
        if module not in self._towers:
            self._towers[module] = build(module) if self._use_kernels else None
        return self._towers[module]

    def _descend(self, loss: torch.Tensor, *optimizers: torch.optim.Optimizer) -> float:
        steps = [self._steps[optimizer] for optimizer in optimizers]
        for step in steps:
            for tensor in step.parameters:
                tensor.grad = None
        loss.backward()
        for step in steps:
            step(math.inf)
        return loss.item()

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.as_tensor(array, device=self._device)


def _of_lowest_critic(values: torch.Tensor) -> torch.Tensor:
    """[critics, signals, rows] as [signals, rows]. Each signal's own minimum would add up to too much pessimism."""
    if values.shape[1] == 1:
        return values.amin(dim=0)
    return values.gather(0, values.sum(dim=1, keepdim=True).argmin(dim=0, keepdim=True).expand(1, *values.shape[1:]))[0]


def _ignores_mode(module: nn.Module) -> bool:
    return type(module) in _MODELESS or type(module).__module__.startswith(("recall_rl.", "stable_baselines3."))


def _rows(tensor: torch.Tensor | None, rows: torch.Tensor) -> torch.Tensor | None:
    return None if tensor is None else tensor[rows]
