"""A tower as one node of a torch graph."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from recall_rl.agents.kernels.obstacles import Obstacle
from recall_rl.agents.kernels.tower import Tower

TwinOf = Callable[[nn.Module], Tower | None]


def twin_of(module: nn.Module) -> Tower | None:
    """Building one takes as long as a small update, so a loop of them wraps this in a cache."""
    try:
        return Tower.of([module])
    except Obstacle:
        return None


def run_tower(tower: Tower, inputs: torch.Tensor, state: torch.Tensor, sizes: np.ndarray) -> torch.Tensor:
    """`tower.forward`, with gradients for the inputs and the weights. A tower serves one graph at a time."""
    return _TowerNode.apply(tower, (as_array(inputs), as_array(state), sizes), inputs, *tower.parameters)


class _TowerNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tower: Tower, arguments: tuple[np.ndarray, ...], *_: torch.Tensor) -> torch.Tensor:
        ctx.tower, ctx.arguments, ctx.is_spent = tower, arguments, False
        return torch.from_numpy(tower.forward(*arguments).copy())

    @staticmethod
    def backward(ctx: Any, *d_outputs: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("Kernels have no second derivatives. Set use_kernels=False to use create_graph.")
        if ctx.is_spent:  # a backward pass overwrites what the forward pass left for it
            ctx.tower.forward(*ctx.arguments)
        ctx.is_spent, needs = True, ctx.needs_input_grad[2:]
        d_inputs = torch.from_numpy(ctx.tower.backward(as_array(d_outputs[0]), needs[0], any(needs[1:])))
        gradients = zip([d_inputs, *ctx.tower.gradients()], needs, strict=True)
        return None, None, *(d.clone() if is_needed else None for d, is_needed in gradients)


def as_array(tensor: torch.Tensor) -> np.ndarray:
    return np.ascontiguousarray(tensor.detach().numpy(), np.float32)
