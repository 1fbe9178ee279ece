"""A wrapper sets its providers up before there is a model, and so before there is a seed."""

import zlib
from collections.abc import Mapping

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.utils import set_random_seed

from recall_rl.agents.checkpoints.generators import generators_kept
from recall_rl.wrappers.rewards.provider import RewardProvider
from recall_rl.wrappers.rewards.training import set_up


class FreshProvider:
    """Sets a provider up, and can do so anew for as long as its modules are as `setup` left them."""

    def __init__(self, provider: RewardProvider, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        self._provider = provider
        self._set_up(observation_space, action_space)

    def start_over(self, observation_space: spaces.Space, action_space: spaces.Space, seed: int | None) -> None:
        """It draws none of the model's random numbers, nor of another provider's."""
        if self._checksums != _checksums(self._provider.get_modules()):
            return
        attributes = vars(self._provider)
        for name in self._made:
            attributes.pop(name, None)
        attributes.update(self._replaced)
        with generators_kept():
            if seed is not None:
                entropy = np.random.SeedSequence([seed, zlib.crc32(self._provider.name.encode())])
                set_random_seed(int(entropy.generate_state(1)[0]))
            self._set_up(observation_space, action_space)

    def _set_up(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        before = dict(vars(self._provider))
        set_up(self._provider, observation_space, action_space, "cpu")
        self._made = [name for name, one in vars(self._provider).items() if before.get(name, self) is not one]
        self._replaced = {name: before[name] for name in self._made if name in before}
        self._checksums = _checksums(self._provider.get_modules())


def _checksums(value: object) -> object:
    if hasattr(value, "state_dict"):
        return _checksums(value.state_dict())
    if isinstance(value, Mapping | list | tuple):
        return [_checksums(part) for part in (value.items() if isinstance(value, Mapping) else value)]
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().double().numpy()
    return zlib.crc32(value.tobytes()) if isinstance(value, np.ndarray) else repr(value)
