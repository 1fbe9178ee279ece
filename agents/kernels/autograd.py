"""A tower as one node of a torch graph."""

from typing import Any

import numpy as np
import torch

from recall_rl.agents.kernels.tower import Tower


def run_tower(
    tower: Tower, inputs: torch.Tensor, state: torch.Tensor, sizes: np.ndarray, trains: bool = True
) -> torch.Tensor:
    """`tower.forward` with gradients for the inputs and, if it `trains`, the weights. It serves one graph at a time."""
    if not torch.is_grad_enabled() or not (trains or inputs.requires_grad):
        return _forward(tower, sizes, state, inputs)
    return _TowerNode.apply(tower, sizes, state, inputs, *(tower.parameters if trains else ()))


def _forward(tower: Tower, sizes: np.ndarray, state: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(tower.forward(as_array(inputs), as_array(state), sizes).copy())


class _TowerNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tower: Tower, sizes: np.ndarray, state: torch.Tensor, inputs: torch.Tensor, *_: Any) -> Any:
        ctx.tower = tower
        return _forward(tower, sizes, state, inputs)

    @staticmethod
    def backward(ctx: Any, *d_outputs: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        tower, ctx.tower = ctx.tower, None
        if tower is None:
            raise RuntimeError("A kernel's backward pass runs only once. Set use_kernels=False to retain graphs.")
        to_input, *to_weights = ctx.needs_input_grad[3:]
        d_inputs = tower.backward(as_array(d_outputs[0]), to_input, any(to_weights))
        gradients = [d_inputs, *(tower.gradients() if any(to_weights) else [None] * len(to_weights))]
        return None, None, None, *(None if d is None else torch.from_numpy(d.copy()) for d in gradients)


def as_array(tensor: torch.Tensor) -> np.ndarray:
    return np.ascontiguousarray(tensor.detach().numpy(), np.float32)
