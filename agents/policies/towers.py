"""An actor-critic network as kernel towers."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from stable_baselines3.common import distributions
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, MlpExtractor
from torch import nn

from recall_rl.agents.cores.timelines import core_tower
from recall_rl.agents.kernels.autograd import as_array
from recall_rl.agents.kernels.tower import Tower, is_hooked
from recall_rl.agents.policies.encoder import Encoder
from recall_rl.agents.policies.hybrid import HybridDistribution
from recall_rl.agents.policies.network import Network
from recall_rl.base.arrays import Arrays, map_arrays
from recall_rl.base.spaces.observations import ObservationSpec

_DISTRIBUTIONS = (
    distributions.DiagGaussianDistribution,
    distributions.CategoricalDistribution,
    distributions.MultiCategoricalDistribution,
    distributions.BernoulliDistribution,
    HybridDistribution,
)
NO_MASKS = np.zeros((0, 0), np.bool_)


@dataclass
class Towers:
    network: Network
    cores: list[Tower]  # as in the network
    actor: Tower
    critic: Tower  # reads its own core, the actor's, or the features
    log_std: np.ndarray
    flatteners: list[Any]  # NumPy twins of the actor's and the critic's extractors, or None

    @classmethod
    def of(cls, network: Network) -> "Towers | None":
        """None unless kernels can run everything after the features extractor."""
        policy, mlp = network.policy, network.policy.mlp_extractor
        if network.is_foreign or type(mlp) is not MlpExtractor or type(policy.action_dist) not in _DISTRIBUTIONS:
            return None
        cores = [core_tower(core, index * network.layout.size) for index, core in enumerate(network.cores)]
        actor = Tower.of([mlp.policy_net, policy.action_net])
        critic = Tower.of([*([] if policy.critic is None else [policy.critic]), mlp.value_net, policy.value_net])
        if actor is None or critic is None or None in cores or is_hooked(policy):
            return None
        spec = network.actions
        if actor.output_size != (spec.width if spec.is_binary else spec.encoded_size) or critic.output_size != 1:
            return None
        log_std = policy.log_std.detach().numpy() if spec.continuous else np.zeros(0, np.float32)
        if log_std.shape != (spec.continuous,) or log_std.dtype != np.float32 or not log_std.flags.c_contiguous:
            return None  # torch would broadcast it
        extractors = policy.pi_features_extractor, policy.vf_features_extractor
        flatteners = [flattener(one, network.observations, policy.normalize_images) for one in extractors]
        return cls(network, [core for core in cores if core], actor, critic, log_std, flatteners)

    def features(self, obs: Arrays, critic: bool = False) -> tuple[np.ndarray, torch.Tensor | None]:
        """The features, and their tensor if torch made them."""
        if flatten := self.flatteners[critic]:
            return flatten(obs), None
        tensor = self.network.features(map_arrays(as_tensor, obs), critic)
        return as_array(tensor), tensor

    def logits(self, outputs: np.ndarray) -> np.ndarray:
        """The actor's outputs with a logit for every choice: a binary action's one logit is set against zero."""
        if not self.network.actions.is_binary:
            return outputs
        return np.stack([np.zeros_like(outputs), outputs], axis=2).reshape(len(outputs), -1)


def flattener(extractor: nn.Module, spec: ObservationSpec, normalize_images: bool) -> Any:
    """A NumPy function that does what the extractor does, if that has no weights."""
    if any(True for _ in extractor.parameters()) or any(map(is_hooked, extractor.modules())):
        return None
    if type(extractor) is Encoder:
        return extractor.flat_features
    if type(extractor) in (FlattenExtractor, CombinedExtractor):
        return lambda obs: spec.features(obs, normalize_images)
    return None


def as_tensor(array: np.ndarray, device: torch.device | None = None) -> torch.Tensor:
    """Torch takes neither reversed nor read-only views."""
    is_awkward = not array.flags.writeable or min(array.strides, default=0) < 0
    return torch.as_tensor(array.copy() if is_awkward else array, device=device)
