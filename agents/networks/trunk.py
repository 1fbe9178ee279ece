"""Encoder, previous action, core: what every head reads. Here in torch, and in `kernel_trunk` on kernels."""

from dataclasses import dataclass

import numpy as np
import torch
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import preprocess_obs
from torch import nn

from recall_rl.agents.cores.core import Core
from recall_rl.agents.networks.encoder import Encoder
from recall_rl.agents.networks.timelines import Timeline
from recall_rl.base.arrays import Rows, map_arrays


@dataclass
class Trunk:
    """Its state is the core's, followed by `action_size` values of the encoded previous action."""

    policy: BasePolicy
    extractor: nn.Module
    core: Core | None = None
    action_size: int = 0
    shows_features: bool = False  # whether heads read the features too, after the memory

    def __post_init__(self) -> None:
        self.core_size = 0 if self.core is None else self.core.state_size
        self.state_size = self.core_size + self.action_size

    def encode(self, obs: Rows) -> torch.Tensor:
        """Features from raw tensors. SB3's extractors, and users' own, expect SB3's preprocessing first."""
        if not isinstance(self.extractor, Encoder):
            obs = preprocess_obs(obs, self.policy.observation_space, self.policy.normalize_images)
        return self.extractor(obs)

    def recall(
        self, features: torch.Tensor, state: torch.Tensor, timeline: Timeline, taken: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """What heads read at each row, and the core's last state. `taken` is each row's encoded action."""
        if self.core is None:
            return features, state
        inputs, size = features, self.core_size
        if self.action_size:  # no empty slice is used, here or below: Unity refuses an export that has one
            inputs = torch.cat([features, timeline.shift(taken, state[:, size:] if size else state)], dim=1)
            state = state[:, :size]
        memory, after = timeline.run(self.core, inputs, state)
        return torch.cat([memory, features], dim=1) if self.shows_features else memory, after if size else state

    def remember(self, core_state: torch.Tensor, encoded: torch.Tensor) -> torch.Tensor:
        """The next state, from `recall`'s and the encoded action."""
        if not self.action_size:
            return core_state
        return torch.cat([core_state, encoded], dim=1) if self.core_size else encoded


def as_tensors(arrays: Rows, device: torch.device | None = None) -> Rows:
    """An array or a dict of them as tensors. Anything else passes unchanged."""

    def convert(array: object) -> object:
        if not isinstance(array, np.ndarray):
            return array
        if array.dtype == np.float64 and device is not None and device.type == "mps":  # Apple's GPUs have none
            array = array.astype(np.float32)
        is_awkward = not array.flags.writeable or min(array.strides, default=0) < 0  # torch takes neither
        return torch.as_tensor(array.copy() if is_awkward else array, device=device)

    return map_arrays(convert, arrays)
