"""Freeze a torch policy as an `Agent`."""

import copy
from typing import Any

import torch

from recall_rl.agents.acting.agent import Agent
from recall_rl.agents.acting.predict import requires_masks
from recall_rl.agents.acting.runners import runner_of
from recall_rl.base.normalizer import Normalizer


def snapshot(policy: Any, normalizer: Normalizer | None) -> Agent:
    """Draws no random numbers."""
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
    frozen.set_training_mode(False)
    frozen.zero_grad()
    return Agent(runner_of(frozen), normalizer, requires_masks(policy))
