"""Freeze a torch policy as an `Agent`."""

import copy
import inspect
from typing import Any

import numpy as np
import torch
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy

from recall_rl.agents.acting.agent import Agent
from recall_rl.agents.acting.predict import requires_masks
from recall_rl.agents.acting.runners import runner_of
from recall_rl.base.arrays import Arrays
from recall_rl.base.normalizer import Normalizer
from recall_rl.base.spaces.actions import ActionSpec
from recall_rl.base.spaces.observations import ObservationSpec


class StockRunner:
    """The `Policy` protocol over the `predict` of a stock policy that has no memory."""

    state_size = 0

    def __init__(self, policy: Any) -> None:
        self.policy, self._takes_masks = policy, "action_masks" in inspect.signature(policy.predict).parameters
        self.observations, self.actions = ObservationSpec(policy.observation_space), ActionSpec(policy.action_space)

    def act(
        self, obs: Arrays, state: np.ndarray, masks: np.ndarray | None, deterministic: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        if masks is not None and not self._takes_masks:
            raise ValueError(f"A stock {type(self.policy).__name__} cannot obey action masks")
        options = {} if masks is None else {"action_masks": masks}
        return self.actions.from_env(self.policy.predict(obs, deterministic=deterministic, **options)[0]), state


def snapshot(policy: Any, normalizer: Normalizer | None) -> Agent:
    """Draws no random numbers."""
    policy = uncompiled(policy)
    is_known = isinstance(policy, RecurrentActorCriticPolicy) or hasattr(getattr(policy, "actor", None), "memories")
    return Agent((runner_of if is_known else StockRunner)(frozen_copy(policy)), normalizer, requires_masks(policy))


def uncompiled(module: Any) -> Any:
    """What is inside torch.compile's wrapper, which would hide it from the kernels and prefix its weights' names."""
    return getattr(module, "_orig_mod", module)


def frozen_copy(policy: Any) -> Any:
    """A copy for acting, without optimisers or gradients."""
    replacements: dict[int, Any] = {}
    for module in policy.modules():
        for value in vars(module).values():
            if isinstance(value, torch.optim.Optimizer):
                replacements[id(value)] = None
        # SB3's distributions keep their last tensors, which are part of a graph and cannot be copied.
        for value in vars(module.action_dist).values() if "action_dist" in vars(module) else ():
            if isinstance(value, torch.Tensor):
                replacements[id(value)] = value.detach().clone()
            for part in value if isinstance(value, list) else [value]:
                if isinstance(part, torch.distributions.Distribution):
                    replacements[id(part)] = None
    frozen = copy.deepcopy(policy, replacements)
    getattr(frozen, "set_training_mode", frozen.train)(False)
    frozen.zero_grad()
    return frozen
