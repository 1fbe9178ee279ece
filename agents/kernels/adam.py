"""Gradient clipping and Adam in two passes, on the state of a torch optimiser."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from recall_rl.agents.kernels.compile import kernel
from recall_rl.agents.kernels.instructions import LANES
from recall_rl.agents.kernels.vectors import address, flush, load, sqrt, store, total, zeros

_UNUSUAL = ("weight_decay", "amsgrad", "maximize", "capturable", "differentiable")


class ClippedStep:
    """Clips by the joint norm, then steps. Build it anew whenever the optimiser's state may have been loaded."""

    def __init__(self, optimizer: torch.optim.Optimizer, use_kernels: bool) -> None:
        self.optimizer = optimizer
        self.parameters = [tensor for group in optimizer.param_groups for tensor in group["params"]]
        self._views: dict[torch.Tensor, tuple[Any, ...]] = {}
        self._use_kernels = (
            use_kernels
            and type(optimizer) is torch.optim.Adam
            and not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
            and not any(group.get(option) for group in optimizer.param_groups for option in _UNUSUAL)
            and all(p.is_cpu and p.dtype == torch.float32 and p.is_contiguous() for p in self.parameters)
        )

    def __call__(self, max_norm: float, both: Callable[..., Any] | None = None) -> None:
        """Raises FloatingPointError, before any weight changes, if a gradient is not finite.

        `both` runs two functions at once, which then share the parameters between them.
        """
        if not self._use_kernels:
            _check(float(torch.nn.utils.clip_grad_norm_(self.parameters, max_norm)))
            self.optimizer.step()
            return
        work = [
            (group, self._views.get(tensor) or self._view(tensor), tensor.grad.numpy().reshape(-1))
            for group in self.optimizer.param_groups
            for tensor in group["params"]
            if tensor.grad is not None
        ]
        norm = _check(math.sqrt(sum(_sum_of_squares(gradient) for _, _, gradient in work)))
        scale = min(max_norm / (norm + 1e-6), 1.0)

        def step(share: list[Any]) -> None:
            for group, views, gradient in share:
                _adam(*views, gradient, scale, float(group["lr"]), *map(float, group["betas"]), float(group["eps"]))

        if both is None:
            step(work)
        else:
            work.sort(key=lambda item: item[2].size)
            both(lambda: step(work[::2]), lambda: step(work[1::2]))

    def _view(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        state = self.optimizer.state[tensor]
        if not state:
            state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(tensor), exp_avg_sq=torch.zeros_like(tensor))
        if not state["exp_avg"].shape == state["exp_avg_sq"].shape == tensor.shape:
            raise ValueError(f"The optimiser's state does not fit a parameter of shape {tuple(tensor.shape)}")
        arrays = tensor.detach(), state["exp_avg"], state["exp_avg_sq"], state["step"]
        self._views[tensor] = tuple(array.view(-1).numpy() for array in arrays)
        return self._views[tensor]


def _check(norm: float) -> float:
    if not math.isfinite(norm):
        raise FloatingPointError(
            "The gradient is NaN or infinite, so the update was not applied. "
            "Rewards or observations may be too large: scale or normalise them."
        )
    return norm


@kernel
def _sum_of_squares(values: np.ndarray) -> float:
    result = 0.0
    for block in range(0, values.size, 4096):  # short float32 sums keep the rounding small
        squares = zeros()
        for j in range(block, block + 4096 if block + 4096 < values.size else values.size, LANES):
            value = load(address(values) + j, values.size - j)
            squares = squares + value * value
        result += total(squares)
    return result


@kernel
def _adam(
    weights: np.ndarray, means: np.ndarray, squares: np.ndarray, step: np.ndarray, gradients: np.ndarray,
    scale: float, rate: float, beta1: float, beta2: float, epsilon: float,
) -> None:  # fmt: skip
    step[0] += 1
    step_size = rate / (1 - beta1 ** np.float64(step[0]))
    correction = 1 / math.sqrt(1 - beta2 ** np.float64(step[0]))
    for j in range(0, weights.size, LANES):
        n = weights.size - j
        gradient = load(address(gradients) + j, n) * scale
        mean, square = load(address(means) + j, n), load(address(squares) + j, n)
        mean = flush(mean + (1 - beta1) * (gradient - mean))
        square = flush(beta2 * square + (1 - beta2) * gradient * gradient)
        store(address(gradients) + j, gradient, n)
        store(address(means) + j, mean, n)
        store(address(squares) + j, square, n)
        change = step_size * mean / (sqrt(square) * correction + epsilon)
        store(address(weights) + j, load(address(weights) + j, n) - change, n)
