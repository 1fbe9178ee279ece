"""A tower as one node of a torch graph."""

from typing import Any

import numpy as np
import torch

from recall_rl.agents.kernels.tower import Tower


def run_tower(tower: Tower, inputs: torch.Tensor, state: torch.Tensor, sizes: np.ndarray) -> torch.Tensor:
    """`tower.forward`, with gradients for the inputs and the weights. A tower serves one graph at a time."""
    return _TowerNode.apply(tower, sizes, state, inputs, *tower.parameters)


class _TowerNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tower: Tower, sizes: np.ndarray, state: torch.Tensor, inputs: torch.Tensor, *_: Any) -> Any:
        ctx.tower, ctx.arguments, ctx.is_spent = tower, (as_array(inputs), as_array(state), sizes), False
        return torch.from_numpy(tower.forward(*ctx.arguments).copy())

    @staticmethod
    def backward(ctx: Any, *d_outputs: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("Kernels have no second derivatives. Set use_kernels=False to use create_graph.")
        if ctx.is_spent:  # a backward pass overwrites what the forward pass left for it
            ctx.tower.forward(*ctx.arguments)
        ctx.is_spent, (to_input, *to_weights) = True, ctx.needs_input_grad[3:]
        d_inputs = ctx.tower.backward(as_array(d_outputs[0]), to_input, any(to_weights))
        gradients = [d.clone() if is_due else None for d, is_due in zip(ctx.tower.gradients(), to_weights, strict=True)]
        return None, None, None, None if d_inputs is None else torch.from_numpy(d_inputs.copy()), *gradients


def as_array(tensor: torch.Tensor) -> np.ndarray:
    return np.ascontiguousarray(tensor.detach().numpy(), np.float32)
