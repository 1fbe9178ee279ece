"""Gradient clipping and Adam in two passes, on the state of a torch optimiser."""

import math
from itertools import chain
from operator import is_

import numpy as np
import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from recall_rl.agents.kernels.compile import kernel
from recall_rl.agents.kernels.helper import HELPER, fork, join
from recall_rl.agents.kernels.instructions import LANES
from recall_rl.agents.kernels.vectors import flush, load, sqrt, store, total, zeros

_UNUSUAL = ("weight_decay", "amsgrad", "maximize", "capturable", "differentiable")
# The columns of the kernels' table: five addresses, the number of values and the parameter group.
GRADIENTS, WEIGHTS, MEANS, SQUARES, STEP, SIZE, GROUP = range(7)
WEIGHT_WORK = 3  # for `fork`. It is low, as halves gain only once the arrays outgrow one core's cache.


class ClippedStep:
    """Clips by the joint norm, then steps. Any optimiser but plain Adam takes its own step."""

    def __init__(self, optimizer: torch.optim.Optimizer, use_kernels: bool) -> None:
        self.optimizer = optimizer
        self.parameters = [tensor for group in optimizer.param_groups for tensor in group["params"]]
        self._groups = [index for index, group in enumerate(optimizer.param_groups) for _ in group["params"]]
        self._rows: dict[int, tuple[int, ...]] = {}
        self._held: list[torch.Tensor] = []
        self._gradients: list[torch.Tensor | None] = []
        self._dense: list[torch.Tensor] = []
        self._was_plain = is_plain_adam(optimizer)
        self.uses_kernels = (
            use_kernels
            and self._was_plain
            and all(p.is_cpu and p.dtype == torch.float32 and p.is_contiguous() for p in self.parameters)
        )
        self._members = self._read_members()

    def is_current(self) -> bool:
        """False once the optimiser's kind of step, its parameters or the tensors of its state are not those known."""
        members = self._read_members()
        is_same = len(members) == len(self._members) and all(map(is_, members, self._members))
        return is_same and is_plain_adam(self.optimizer) == self._was_plain

    def clear_gradients(self) -> None:
        for tensor in self.parameters:
            tensor.grad = None

    def __call__(self, max_norm: float) -> None:
        """Raises FloatingPointError, before any weight changes, if a gradient is not finite."""
        if not self.uses_kernels:
            check_gradient_norm(float(torch.nn.utils.clip_grad_norm_(self.parameters, max_norm)))
            self.optimizer.step()
            return
        gradients = [tensor.grad for tensor in self.parameters]
        if len(gradients) != len(self._gradients) or not all(map(is_, gradients, self._gradients)):
            self._tabulate(gradients)
        options = np.array([(g["lr"], *g["betas"], g["eps"]) for g in self.optimizer.param_groups], np.float64)
        scale = min(max_norm / (check_gradient_norm(_norm(self._table)) + 1e-6), 1.0)
        _adam(HELPER.desk, WEIGHT_WORK * self._size, self._table, options, scale)

    def _tabulate(self, gradients: list[torch.Tensor | None]) -> None:
        """A row for each parameter that has a gradient. What its addresses point to is held here."""
        rows, self._gradients, self._dense, known = [], gradients, [], len(self._rows)
        for index, gradient in enumerate(gradients):
            if gradient is not None:
                self._dense.append(gradient.contiguous())
                rows.append((self._dense[-1].data_ptr() // 4, *(self._rows.get(index) or self._row(index))))
        if not all(tensor.is_contiguous() for tensor in gradients if tensor is not None):
            self._gradients = []  # copies go stale
        self._table = np.array(rows, np.int64).reshape(-1, 7)
        self._size = int(self._table[:, SIZE].sum())
        if len(self._rows) > known:
            self._members = self._read_members()

    def _read_members(self) -> list[object]:
        groups, states = self.optimizer.param_groups, self.optimizer.state.values()
        return [*groups, *chain(*(group["params"] for group in groups)), *chain(*map(dict.values, states))]

    def _row(self, index: int) -> tuple[int, ...]:
        tensor = self.parameters[index]
        state = self.optimizer.state[tensor]
        if not state:
            state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(tensor), exp_avg_sq=torch.zeros_like(tensor))
        if not state["exp_avg"].shape == state["exp_avg_sq"].shape == tensor.shape or state["step"].numel() != 1:
            raise ValueError(f"The optimiser's state does not fit a parameter of shape {tuple(tensor.shape)}")
        names = "exp_avg", "exp_avg_sq", "step"
        state.update({name: state[name].to("cpu", torch.float32).contiguous() for name in names})
        held = tensor.detach(), *(state[name] for name in names)
        self._held += held
        self._rows[index] = (*(part.data_ptr() // 4 for part in held), tensor.numel(), self._groups[index])
        return self._rows[index]


def is_plain_adam(optimizer: torch.optim.Optimizer) -> bool:
    """With no option that changes its step, no hook, and no `step` of its own, as a scheduler gives it."""
    if type(optimizer) is not torch.optim.Adam or "step" in vars(optimizer):
        return False
    hooks = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    is_hooked = any(hooks) or _global_optimizer_pre_hooks or _global_optimizer_post_hooks
    return not is_hooked and not any(group.get(option) for group in optimizer.param_groups for option in _UNUSUAL)


def check_gradient_norm(norm: float) -> float:
    if not math.isfinite(norm):
        raise FloatingPointError(
            "The gradient is NaN or infinite, so the update was not applied. "
            "Rewards or observations may be too large: scale or normalise them. Check any loss of your own too."
        )
    return norm


@kernel
def _norm(table: np.ndarray) -> float:
    result = 0.0
    for row in range(len(table)):
        gradients, size = table[row, GRADIENTS], table[row, SIZE]
        for block in range(0, size, 4096):  # short float32 sums keep the rounding small
            squares = zeros()
            for j in range(block, block + 4096 if block + 4096 < size else size, LANES):
                value = load(gradients + j, size - j)
                squares = squares + value * value
            result += total(squares)
    return math.sqrt(result)


@kernel
def _adam(desk: int, work: int, table: np.ndarray, options: np.ndarray, scale: float) -> None:
    part, parts = fork(desk, work)
    for row in range(len(table)):
        gradients, weights = table[row, GRADIENTS], table[row, WEIGHTS]
        means, squares, size, group = table[row, MEANS], table[row, SQUARES], table[row, SIZE], table[row, GROUP]
        rate, beta1, beta2, epsilon = options[group, 0], options[group, 1], options[group, 2], options[group, 3]
        step = np.float64(total(load(table[row, STEP], 1))) + 1
        step_size, correction = rate / (1 - beta1**step), 1 / math.sqrt(1 - beta2**step)
        vectors = (size + LANES - 1) // LANES
        for j in range(vectors * part // parts * LANES, vectors * (part + 1) // parts * LANES, LANES):
            n = size - j
            gradient = load(gradients + j, n) * scale
            mean, square = load(means + j, n), load(squares + j, n)
            mean = flush(mean + (1 - beta1) * (gradient - mean))
            square = flush(beta2 * square + (1 - beta2) * gradient * gradient)
            store(gradients + j, gradient, n)
            store(means + j, mean, n)
            store(squares + j, square, n)
            store(weights + j, load(weights + j, n) - step_size * mean / (sqrt(square) * correction + epsilon), n)
    join(desk)
    for row in range(0 if part else len(table)):
        store(table[row, STEP], load(table[row, STEP], 1) + 1, 1)
