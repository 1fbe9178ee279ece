"""SAC's loss and its gradients on kernels."""

from collections.abc import Iterator, Sequence

import numpy as np
from torch import nn

from recall_rl.agents.kernels.obstacles import Obstacle, check_modules, check_untied
from recall_rl.agents.kernels.tower import Heads
from recall_rl.agents.learners.sac.sampling import Batch
from recall_rl.agents.learners.sac.update import Parts, SoftUpdate
from recall_rl.agents.networks.kernel_network import Gradients, KernelActor
from recall_rl.agents.networks.kernel_trunk import KernelTrunk, finish_backward
from recall_rl.agents.networks.network import LOG_STD_RANGE
from recall_rl.agents.networks.trunk import Trunk
from recall_rl.base.protocols import ON_KERNELS
from recall_rl.base.spaces.actions import ActionSpec


class KernelCritics:
    """`signals` has, for each reward provider, a last layer for each critic."""

    def __init__(
        self,
        spec: ActionSpec,
        trunks: Sequence[Trunk],
        networks: Sequence[nn.Sequential],
        signals: Sequence[nn.ModuleList],
    ) -> None:
        check_modules(networks)
        if any(type(layers) is not nn.Sequential for layers in networks) or len(networks) != len(trunks):
            raise Obstacle("the critics are not the plain stacks of layers that the policy built")
        self._spec, self.trunks = spec, [KernelTrunk(trunk) for trunk in trunks]
        self.heads = [Heads([net[:-1]], [net[-1], *(own[i] for own in signals)]) for i, net in enumerate(networks)]
        if any(size != (spec.mask_size or 1) for heads in self.heads for size in heads.output_sizes):
            raise Obstacle("a critic's last layer does not fit the action space")

    def values(self, seen: list[np.ndarray], encoded: np.ndarray) -> np.ndarray:
        """[critics, signals, rows]. `outputs` keeps them for each choice."""
        count, branches = self._spec.continuous, len(self._spec.branches)
        self._shares = encoded[:, count:] / np.float32(branches) if branches else np.float32(1)
        inputs = [np.concatenate([one, encoded[:, :count]], axis=1) for one in seen] if count else seen
        self.outputs = np.array([heads(x) for heads, x in zip(self.heads, inputs, strict=True)])
        return (self.outputs * self._shares).sum(axis=3) if branches else self.outputs[..., 0]

    def backward(self, d_values: np.ndarray) -> list[np.ndarray]:
        """For each critic, the gradient of what it saw."""
        d_inputs = [heads.backward(d) for heads, d in self._spread(d_values)]
        return [d[:, : d.shape[1] - self._spec.continuous] for d in d_inputs]

    def slopes(self, d_values: np.ndarray) -> np.ndarray:
        """The gradient of the continuous values alone."""
        return np.add.reduce([heads.slopes(d, self._spec.continuous) for heads, d in self._spread(d_values)])

    def _spread(self, d_values: np.ndarray) -> Iterator[tuple[Heads, np.ndarray]]:
        return zip(self.heads, np.ascontiguousarray(d_values[..., None] * self._shares, np.float32), strict=True)


class KernelUpdate(SoftUpdate):
    """Raises `Obstacle` if it would not do what `TorchUpdate` does."""

    path = ON_KERNELS

    def __init__(self, parts: Parts) -> None:
        network, policy = parts.network, parts.network.policy
        self._spec, self._actor = spec, actor = network.actions, KernelActor(network)
        layers, targets = [head.layers for head in parts.heads], [head.targets for head in parts.heads]
        self._critics = critics = KernelCritics(spec, network.critic_trunks, policy.critic.q_networks, layers)
        self._targets = KernelCritics(spec, network.target_trunks, policy.critic_target.q_networks, targets)
        self._d_ent_coefs = np.zeros(len(parts.log_ent_coef), np.float32)
        self._gradients = {
            "ent_coef": Gradients([], [], (parts.log_ent_coef, self._d_ent_coefs)),
            "critic": Gradients(critics.trunks, critics.heads),
            "actor": Gradients([actor.trunk], [actor.heads]),
        }
        check_untied([tensor for gradients in self._gradients.values() for tensor in gradients.parameters])
        super().__init__(parts, use_kernels=True)

    def __call__(self, batch: Batch) -> dict[str, float]:
        actor, critics, count = self._actor, self._critics, self._spec.continuous
        for part, steps in self.steps.items():
            self._gradients[part].show(steps)
        now, ahead, share = batch.now, batch.ahead, np.float32(1 / len(batch.now))
        taken = self._spec.encode(batch.actions)
        (memory,) = _see([actor.trunk], batch, taken, batch.used, True)
        outputs, log_std = actor.parameters(*actor.heads(memory))
        sampled, entropies = actor.distribution.relax(outputs, log_std, batch.masks)

        log_ent_coefs = self.parts.log_ent_coef.detach().numpy()
        ent_coefs, mean_entropies = np.exp(log_ent_coefs), entropies[now].sum(axis=0) * share
        statistics = {"ent_coef": float(ent_coefs.sum()) / len(ent_coefs)}
        if "ent_coef" in self.steps:
            self._d_ent_coefs[:] = mean_entropies - batch.target_entropies
            statistics["ent_coef_loss"] = float(log_ent_coefs @ self._d_ent_coefs)
            self.descend("ent_coef")

        values = self._targets.values(_see(self._targets.trunks, batch, taken, batch.used[ahead]), sampled[ahead])
        each = np.arange(len(now))
        soft_values = values[values.sum(axis=1).argmin(axis=0), :, each].T
        soft_values[0] += entropies[ahead] @ ent_coefs
        rows, trains_extractor = batch.used[now], not self.parts.network.policy.share_features_extractor
        seen = _see(critics.trunks, batch, taken, rows, trains_extractor)
        errors = critics.values(seen, taken[rows]) - (batch.returns + batch.discounts * soft_values)
        statistics["critic_loss"] = float(0.5 * share * np.vdot(errors, errors))
        self._descend_through("critic", critics.trunks, critics.backward(errors * share))

        totals = critics.values(seen, sampled[now]).sum(axis=1)
        lowest, d_sampled = totals.argmin(axis=0), np.empty((len(now), sampled.shape[1]), np.float32)
        statistics["actor_loss"] = -float(totals[lowest, each].sum() * share + mean_entropies @ ent_coefs)
        if count:
            d_values = np.zeros_like(errors)
            d_values[lowest, :, each] = -share
            d_sampled[:, :count] = critics.slopes(d_values)
        if branches := len(self._spec.branches):
            d_sampled[:, count:] = critics.outputs[lowest, :, each].sum(axis=1) * (-share / branches)
        d_outputs, d_log_std = actor.distribution.relax_backward(now, d_sampled, -share * ent_coefs)
        if (terms := self.parts.terms) is not None:
            arrays = memory[now], outputs[now], log_std[now] if count else log_std
            added, (d_memory, d_head, d_spread) = terms.backward(batch.learned_rows(), self._spec, *arrays)
            statistics["actor_loss"] += added
            d_outputs[now] += d_head
            if count:
                d_log_std[now] += d_spread
        d_log_std *= (log_std > LOG_STD_RANGE[0]) & (log_std < LOG_STD_RANGE[1])
        d_seen = [actor.heads.backward([d_outputs, d_log_std][: 1 + bool(count)])]
        if terms is not None:
            d_seen[0][now] += d_memory
        self._descend_through("actor", [actor.trunk], d_seen)
        return statistics

    def _descend_through(self, part: str, trunks: list[KernelTrunk], d_seen: list[np.ndarray]) -> None:
        finish_backward([pair for trunk, d in zip(trunks, d_seen, strict=True) for pair in trunk.backward(d)], trunks)
        self.descend(part)


def _see(
    trunks: list[KernelTrunk], batch: Batch, taken: np.ndarray, rows: np.ndarray, trains_extractor: bool = False
) -> list[np.ndarray]:
    """What each trunk's heads read at `rows`. The trunks share one extractor."""
    features = trunks[0].encode(batch.observations, trains_extractor)
    state = np.zeros((batch.pieces.count, trunks[0].trunk.state_size), np.float32)
    return [trunk.forward(features, state, batch.pieces, taken, rows) for trunk in trunks]
