"""Copy a policy for acting, with what it has noted of its training."""

import copy
from typing import TypeVar

import torch
from torch import nn

Anything = TypeVar("Anything")
Module = TypeVar("Module", bound=nn.Module)
PLAYS_SAMPLED = "plays_sampled"


def requires_masks(policy: nn.Module) -> bool:
    """Whether it saw an action forbidden in training, and so never learnt to avoid it unaided."""
    return policy.__dict__.get("requires_masks", False)


def plays_sampled(policy: object) -> bool:
    """Whether a run's trial has found its sampled actions better than its likeliest."""
    return bool(getattr(policy, PLAYS_SAMPLED, False))


def uncompiled(module: Anything) -> Anything:
    """What is inside torch.compile's wrapper, which would hide it from the kernels and prefix its weights' names."""
    return getattr(module, "_orig_mod", module)


def frozen_copy(policy: Module) -> Module:
    """A copy for acting, without optimisers or gradients."""
    replacements: dict[int, torch.Tensor | None] = {}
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
