"""Fully connected layers that read torch's weights where they lie, and so never go stale."""

import numpy as np
import torch
from numba.extending import register_jitable

from recall_rl.agents.kernels import matmul
from recall_rl.agents.kernels.compile import Shared, kernel, routine
from recall_rl.agents.kernels.helper import HELPER, fork, join
from recall_rl.agents.kernels.instructions import LANES
from recall_rl.agents.kernels.matmul import DEPTH_BLOCK, multiply_at, pack_at, panels_size, rounding
from recall_rl.agents.kernels.obstacles import check_tensor
from recall_rl.agents.kernels.precision import PRECISION
from recall_rl.agents.kernels.scratch import Scratch
from recall_rl.agents.kernels.squash import tanh
from recall_rl.agents.kernels.vectors import address, load, relu, store, where_positive, zeros

IDENTITY, TANH, RELU = range(3)
MANY_ROWS = 16  # from here on, packing the weights pays even for one step
FEW_INPUTS = 48  # fewer fill vectors badly, so their weights' gradient is worked out transposed
_NOTHING = np.zeros((0, 0), np.float32)


class Dense:
    """y = activation(x @ weight.T + bias), as a `Layer` with no state. All other layers keep their weights in these."""

    state_end = 0

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor, activation: int = IDENTITY) -> None:
        """A weight with one axis is a single row."""
        for shared in matmul.pack, matmul.product, _layer, add_gradients:
            shared.link()
        check_tensor(weight)
        check_tensor(bias, (len(weight) if weight.ndim == 2 else 1,))
        self.parameters, self.activation = (weight, bias), activation
        self.weight, self.bias = weight.detach().numpy().reshape(len(bias), -1), bias.detach().numpy()
        self.output_size, self.input_size = outputs, inputs = self.weight.shape
        scratch = self._scratch = Scratch()  # its memory costs nothing until it is written
        # Each of two threads packs the weight for itself, which is quicker than fetching it from the other's cache.
        self.forward_panels = scratch("transposed", 2, panels_size(inputs, outputs))
        self.backward_panels = scratch("packed", 2, panels_size(outputs, inputs))
        # Each also has a row for `add_gradients`. Their total ends in the first or, if it was transposed, in the third.
        size = (inputs + 1) * outputs + panels_size(DEPTH_BLOCK, max(inputs, outputs))
        self.sums = scratch("sums", 3, (size // LANES + 2) * LANES)
        total = self.sums[2 if _is_transposed(inputs, outputs) else 0]
        self.d_weight = total[: inputs * outputs].reshape(outputs, inputs)
        self.d_bias = total[inputs * outputs :][:outputs]

    @property
    def affines(self) -> list["Dense"]:
        return [self]

    def forward(self, x: np.ndarray, *_: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
        self._x, self._y = x, self._scratch("y", len(x), self.output_size)
        bias = self.bias if bias is None else bias
        _forward(HELPER.desk, self.activation, x, self.weight, bias, self.forward_panels, self._y, PRECISION.narrow)
        return self._y

    def backward(self, d_y: np.ndarray, to_input: bool, to_weights: bool, x: np.ndarray | None = None) -> np.ndarray:
        """With no activation, `x` may stand in for a forward pass."""
        d_x = self._scratch("d_x", len(d_y), self.input_size) if to_input else _NOTHING
        self.d_sums = d_y if self.activation == IDENTITY else self._scratch("d_sums", *d_y.shape)
        saved = (self._x, self._y) if x is None else (x, d_y)
        arrays = self.weight, self.backward_panels, d_y, self.d_sums, d_x, self.sums if to_weights else _NOTHING
        _backward(HELPER.desk, self.activation, *saved, *arrays, PRECISION.narrow)
        return d_x

    def gradients(self) -> list[torch.Tensor]:
        """Views of `d_weight` and `d_bias`, which stay where they are."""
        arrays = self.d_weight, self.d_bias
        return [torch.from_numpy(d).view_as(p) for d, p in zip(arrays, self.parameters, strict=True)]


@routine
def _work(rows: int, inputs: int, outputs: int) -> int:
    return rows * (inputs + LANES) * (outputs + LANES) if rows >= 2 * MANY_ROWS else 0


@routine
def activate(activation: int, y: int, size: int) -> None:
    if activation == TANH:
        tanh(y, size, y)
    for j in range(0, size if activation == RELU else 0, LANES):
        store(y + j, relu(load(y + j, size - j)), size - j)


@Shared
def _layer(
    part: int, parts: int, rows: int, columns: int, depth: int, x: int, x_row: int, weight: int, bias: int, panels: int,
    activation: int, y: int, narrow: int,
) -> None:  # fmt: skip
    """A part of y[rows, columns] from x[rows, depth], by addresses."""
    top, count = rows * part // parts, rows * (part + 1) // parts - rows * part // parts
    x, y, narrow = x + top * x_row, y + top * columns, rounding(narrow, part, rows, columns, depth)
    if rows < MANY_ROWS:
        matmul.multiply_unpacked(count, columns, depth, x, x_row, weight, bias, y)
    else:
        panels += part * panels_size(depth, columns)
        pack_at(depth, columns, weight, 1, depth, panels, narrow)
        multiply_at(count, columns, depth, x, x_row, 1, panels, bias, 0, y, 0, narrow)
    activate(activation, y, count * columns)


apply_layer = _layer.call


@kernel
def _forward(
    desk: int, activation: int, x: np.ndarray, weight: np.ndarray, bias: np.ndarray, panels: np.ndarray, y: np.ndarray,
    narrow: int,
) -> None:  # fmt: skip
    (rows, columns), depth = y.shape, x.shape[1]
    part, parts = fork(desk, _work(rows, depth, columns))
    layer = address(weight), address(bias), address(panels), activation
    apply_layer(part, parts, rows, columns, depth, address(x), depth, *layer, address(y), narrow)
    join(desk)


@register_jitable
def _is_transposed(inputs: int, outputs: int) -> bool:
    return inputs < FEW_INPUTS and inputs < outputs


@Shared
def add_gradients(
    rows: int, inputs: int, outputs: int, activation: int, x: int, y: int, d_y: int, d_sums: int, sums: int,
    is_first: int, narrow: int,
) -> None:  # fmt: skip
    """For up to DEPTH_BLOCK rows, write the gradient before the activation to `d_sums`, which may be `d_y`.

    Unless `sums` is 0, add to the gradients of the weight and the bias that lie there. Room for panels follows them.
    """
    d_bias = sums + inputs * outputs
    for j in range(0, outputs, LANES):
        n = outputs - j
        total = load(d_bias + j, n) if sums and not is_first else zeros()
        for at in range(j, rows * outputs, outputs):
            d = load(d_y + at, n)
            if activation != IDENTITY:
                value = load(y + at, n)
                d = d * (1 - value * value) if activation == TANH else where_positive(value, d)
                store(d_sums + at, d, n)
            total = total + d
        if sums:
            store(d_bias + j, total, n)
    if sums:
        panels = (d_bias + outputs + LANES - 1) // LANES * LANES
        a, high, b, wide = d_sums, outputs, x, inputs
        if _is_transposed(inputs, outputs):
            a, high, b, wide = x, inputs, d_sums, outputs
        pack_at(rows, wide, b, wide, 1, panels, narrow)
        multiply_at(high, wide, rows, a, 1, high, panels, 0 if is_first else sums, wide, sums, 0, narrow)


add_gradients_at = add_gradients.call


@routine
def total_gradients(sums: np.ndarray, parts: int, inputs: int, outputs: int) -> None:
    """Bring what each part has added up to where `Dense` shows it."""
    first, size = address(sums), (inputs + 1) * outputs
    for j in range(0, size if parts > 1 else 0, LANES):
        store(first + j, load(first + j, size - j) + load(first + sums.shape[1] + j, size - j), size - j)
    for i in range(outputs if _is_transposed(inputs, outputs) else 0):
        for j in range(inputs):
            sums[2, i * inputs + j] = sums[0, j * outputs + i]
        sums[2, size - outputs + i] = sums[0, size - outputs + i]


@kernel
def _backward(
    desk: int, activation: int, x: np.ndarray, y: np.ndarray, weight: np.ndarray, room: np.ndarray, d_y: np.ndarray,
    d_sums: np.ndarray, d_x: np.ndarray, sums: np.ndarray, narrow: int,
) -> None:  # fmt: skip
    """Results that are empty are left out. With no activation, `d_sums` is `d_y`."""
    rows, (outputs, inputs) = len(d_y), weight.shape
    part, parts = fork(desk, _work(rows, inputs, outputs))
    first, end, narrow = rows * part // parts, rows * (part + 1) // parts, rounding(narrow, part, rows, inputs, outputs)
    panels, own = address(room) + part * room.shape[1], address(sums) + part * sums.shape[1] if sums.size else 0
    if d_x.size:
        pack_at(outputs, inputs, address(weight), inputs, 1, panels, narrow)
    # Block by block, so that rows are fetched from memory once, and in order.
    top = first
    for blocks_left in range((end - first + DEPTH_BLOCK - 1) // DEPTH_BLOCK, 0, -1):
        count, at = (end - top) // blocks_left, top * outputs
        d, block = address(d_sums) + at, (address(x) + top * inputs, address(y) + at, address(d_y) + at)
        add_gradients_at(count, inputs, outputs, activation, *block, d, own, top == first, narrow)
        if d_x.size:
            multiply_at(count, inputs, outputs, d, outputs, 1, panels, 0, 0, address(d_x) + top * inputs, 0, narrow)
        top += count
    join(desk)
    if own and not part:
        total_gradients(sums, parts, inputs, outputs)
