"""A `Network` on kernels. Building one raises `Obstacle` unless it would do just what torch does."""

from collections.abc import Sequence

import numpy as np
import torch
from stable_baselines3.common.torch_layers import MlpExtractor
from torch import nn

from recall_rl.agents.kernels.adam import ClippedStep
from recall_rl.agents.kernels.dense import Dense
from recall_rl.agents.kernels.obstacles import Obstacle, check_modules, check_tensor, check_untied
from recall_rl.agents.kernels.tower import TWINS, Heads, Layer, Weights
from recall_rl.agents.networks import kernel_slots  # noqa: F401 (it adds twins)
from recall_rl.agents.networks.kernel_distribution import KernelDistribution
from recall_rl.agents.networks.kernel_trunk import KernelTrunk
from recall_rl.agents.networks.network import LOG_STD_RANGE, PLAIN_DISTRIBUTIONS, Network, PPONetwork
from recall_rl.agents.networks.scaled_linear import ScaledLinear


def _scaled_twins(module: ScaledLinear, column: int) -> list[Layer]:
    """The fixed scaling is a layer of its own, whose weights are not trained."""
    is_needed = (module.radius != 1).any() or module.centre.any()
    return [Dense(module.weight, module.bias), *([Dense(module.radius.diag(), module.centre)] if is_needed else [])]


TWINS[ScaledLinear] = _scaled_twins


class KernelActor:
    def __init__(self, network: Network) -> None:
        policy, spec, body = network.policy, network.actions, network.body
        if network.own_forward:
            raise Obstacle(f"{type(policy).__name__} has its own {network.own_forward}")
        if network.owner.use_sde:
            raise Obstacle("there is no kernel for gSDE")
        if isinstance(network, PPONetwork):
            for part, known in (policy.mlp_extractor, [MlpExtractor]), (policy.action_dist, PLAIN_DISTRIBUTIONS):
                if type(part) not in known:
                    raise Obstacle(f"there is no kernel for {type(part).__name__}")
            check_modules([policy.mlp_extractor])
            body = policy.mlp_extractor.policy_net
        # SAC's is a layer, and PPO's a parameter.
        self.log_std = network.owner.log_std if spec.continuous else torch.zeros(0)
        self.has_log_std_layer = isinstance(self.log_std, nn.Module)
        self.trunk = KernelTrunk(network.trunk)
        self.heads = Heads([body], [tip for tip in (network.head, self.log_std) if isinstance(tip, nn.Module)])
        self.distribution = KernelDistribution(spec, self.heads.output_sizes[0])
        spec = spec.scored_by(self.heads.output_sizes[0])
        if not self.has_log_std_layer:
            check_tensor(self.log_std, (spec.continuous,))
            self._log_std = self.log_std.detach().numpy()[None]
        width = spec.width if spec.is_binary and not spec.squashed and isinstance(network, PPONetwork) else None
        if self.heads.output_sizes != [width or spec.encoded_size, spec.continuous][: 1 + self.has_log_std_layer]:
            raise Obstacle("the actor's last layer does not fit the action space")

    def parameters(self, outputs: np.ndarray, log_std: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """What the distribution takes, from what the heads give."""
        return outputs, self._log_std if log_std is None else log_std.clip(*LOG_STD_RANGE)


class KernelCritic:
    """PPO's. `signals` are further value heads beside `value_net`. With no trunk, it reads what the actor does."""

    def __init__(self, network: PPONetwork, signals: Sequence[Dense] = ()) -> None:
        self.network, policy, trunk = network, network.policy, network.critic_trunk
        self.trunk = None if trunk is None else KernelTrunk(trunk, network.layout.size)
        stand_in = [policy.critic] if trunk is not None and trunk.core is None else []  # for the memory that it lacks
        if stand_in and network.privileged_encoder is not None:
            raise Obstacle("there is no kernel for a privileged critic with no memory")
        self.heads = Heads([*stand_in, policy.mlp_extractor.value_net], [policy.value_net, *signals])
        if self.heads.output_sizes[0] != 1:
            raise Obstacle("value_net gives more than one value")

    def outputs(self, seen: np.ndarray, privileged: np.ndarray | None) -> list[np.ndarray]:
        if privileged is not None:
            seen = np.concatenate([seen, self.network.privileged_encoder.flat_features(privileged)], axis=1)
        return self.heads(seen)


class Gradients:
    """What the kernels' backward passes write, for torch to see. `others` pair more parameters with their arrays."""

    def __init__(
        self, trunks: Sequence[KernelTrunk], heads: Sequence[Heads], *others: tuple[torch.Tensor, np.ndarray]
    ) -> None:
        layers = Weights([layer for part in (*trunks, *heads) for layer in part.layers])
        self.parameters = [*layers.parameters, *(tensor for tensor, _ in others)]
        self._tensors = [*layers.gradients(), *(torch.from_numpy(d) for _, d in others)]
        self.arrays = [tensor.numpy() for tensor in self._tensors]
        self.size = sum(map(torch.numel, self._tensors))
        encoders = [tensor for trunk in trunks if trunk.encoder for tensor in trunk.encoder.parameters]
        # Again, since a hook may have been added while the same kernels were acting.
        for tensor in *self.parameters, *encoders:
            check_tensor(tensor)
        check_untied([*self.parameters, *{one for trunk in trunks for one in trunk.trunk.extractor.parameters()}])

    def show(self, steps: Sequence[ClippedStep]) -> None:
        """Make these the only gradients that the optimisers find."""
        for step in steps:
            step.clear_gradients()
        for tensor, gradient in zip(self.parameters, self._tensors, strict=True):
            if tensor.requires_grad:
                tensor.grad = gradient
