"""Fully connected layers that read torch's weights where they lie, and so never go stale."""

import numpy as np
import torch

from recall_rl.agents.kernels import matmul
from recall_rl.agents.kernels.compile import kernel, routine
from recall_rl.agents.kernels.instructions import LANES
from recall_rl.agents.kernels.matmul import DEPTH_BLOCK, panels_size
from recall_rl.agents.kernels.obstacles import check_tensor
from recall_rl.agents.kernels.precision import PRECISION
from recall_rl.agents.kernels.scratch import Scratch
from recall_rl.agents.kernels.squash import tanh
from recall_rl.agents.kernels.vectors import address, load, relu, store, where_positive

IDENTITY, TANH, RELU = range(3)
MANY_ROWS = 16  # from here on, packing the weights pays even for one step
FEW_INPUTS = 48  # fewer fill vectors badly, so their weights' gradient is worked out transposed
_NO_BIAS, _NO_MATRIX = np.zeros(0, np.float32), np.zeros((0, 0), np.float32)


class Dense:
    """y = activation(x @ weight.T + bias), as a `Layer` with no state. All other layers keep their weights in these."""

    state_end = 0

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor, activation: int = IDENTITY) -> None:
        """A weight with one axis is a single row."""
        matmul.product.link()
        check_tensor(weight)
        check_tensor(bias, (len(weight) if weight.ndim == 2 else 1,))
        self.parameters, self.activation = (weight, bias), activation
        self.weight, self.bias = weight.detach().numpy().reshape(len(bias), -1), bias.detach().numpy()
        self.output_size, self.input_size = self.weight.shape
        scratch = self._scratch = Scratch()  # its memory costs nothing until it is written
        self.d_weight, self.d_bias = scratch("d_weight", *self.weight.shape), scratch("d_bias", self.output_size)
        self.forward_panels = scratch("transposed", panels_size(self.input_size, self.output_size))
        # Room to pack the weight or a block of inputs, and for a block of outputs beside the transposed gradient.
        room = panels_size(max(DEPTH_BLOCK, self.output_size), self.input_size)
        self.backward_panels = scratch("packed", room + panels_size(DEPTH_BLOCK + FEW_INPUTS, self.output_size))

    @property
    def affines(self) -> list["Dense"]:
        return [self]

    def forward(self, x: np.ndarray, *_: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
        self._x, self._y = x, self._scratch("y", len(x), self.output_size)
        bias = self.bias if bias is None else bias
        _forward(self.activation, x, self.weight, bias, self.forward_panels, self._y, PRECISION.narrow)
        return self._y

    def backward(self, d_y: np.ndarray, to_input: bool, to_weights: bool) -> np.ndarray:
        d_x = self._scratch("d_x", len(d_y), self.input_size) if to_input else _NO_MATRIX
        self.d_sums = d_y if self.activation == IDENTITY else self._scratch("d_sums", *d_y.shape)
        d_weight, d_bias = (self.d_weight, self.d_bias) if to_weights else (_NO_MATRIX, _NO_BIAS)
        saved = self.activation, self._x, self.weight, self._y
        _backward(*saved, self.backward_panels, d_y, self.d_sums, d_x, d_weight, d_bias, PRECISION.narrow)
        return d_x

    def weight_gradients(self, x: np.ndarray, d_y: np.ndarray, d_bias: np.ndarray | None = None) -> None:
        """Set `d_weight` and `d_bias`. A caller that knows the latter passes it."""
        gradients = _NO_MATRIX, self.d_weight, self.d_bias if d_bias is None else _NO_BIAS
        _backward(IDENTITY, x, self.weight, d_y, self.backward_panels, d_y, d_y, *gradients, PRECISION.narrow)
        if d_bias is not None:
            self.d_bias[:] = d_bias

    def gradients(self) -> list[torch.Tensor]:
        """Views of `d_weight` and `d_bias`, which stay where they are."""
        arrays = self.d_weight, self.d_bias
        return [torch.from_numpy(d).view_as(p) for d, p in zip(arrays, self.parameters, strict=True)]


@routine
def apply_layer(
    rows: int, columns: int, depth: int, x: int, x_row: int, weight: int, bias: int, panels: int, activation: int,
    y: int, narrow: int,
) -> None:  # fmt: skip
    """y[rows, columns] from x[rows, depth], by addresses."""
    if rows < MANY_ROWS:
        matmul.multiply_unpacked(rows, columns, depth, x, x_row, weight, bias, y)
    else:
        matmul.pack_transposed(weight, columns, depth, panels)
        matmul.multiply_at(rows, columns, depth, x, x_row, 1, panels, bias, 0, y, 0, narrow)
    size = rows * columns
    if activation == TANH:
        tanh(y, size, y)
    for j in range(0, size if activation == RELU else 0, LANES):
        store(y + j, relu(load(y + j, size - j)), size - j)


# One kernel a pass: each call hands the GIL back and forth, which stalls the other thread.
@kernel
def _forward(
    activation: int, x: np.ndarray, weight: np.ndarray, bias: np.ndarray, panels: np.ndarray, y: np.ndarray,
    narrow: int,
) -> None:  # fmt: skip
    (rows, columns), depth = y.shape, x.shape[1]
    layer = address(weight), address(bias), address(panels), activation
    apply_layer(rows, columns, depth, address(x), depth, *layer, address(y), narrow)


@kernel
def _backward(
    activation: int, x: np.ndarray, weight: np.ndarray, y: np.ndarray, panels: np.ndarray, d_y: np.ndarray,
    d_sums: np.ndarray, d_x: np.ndarray, d_weight: np.ndarray, d_bias: np.ndarray, narrow: int,
) -> None:  # fmt: skip
    """Results that are empty are left out. With no activation, `d_sums` is `d_y`."""
    for j in range(0, y.size if activation != IDENTITY else 0, LANES):
        n = y.size - j
        value, d = load(address(y) + j, n), load(address(d_y) + j, n)
        store(address(d_sums) + j, d * (1 - value * value) if activation == TANH else where_positive(value, d), n)
    if d_weight.size:
        _weight_gradients(x, panels, d_sums, d_weight, d_bias, narrow)
    if d_x.size:
        matmul.multiply(d_sums, matmul.packed(weight, address(panels)), np.int64(0), d_x, narrow)


@routine
def _weight_gradients(
    x: np.ndarray, panels: np.ndarray, d_y: np.ndarray, d_weight: np.ndarray, d_bias: np.ndarray, narrow: int
) -> None:
    """Block by block, so that rows are fetched from memory once, and in order."""
    outputs, inputs = d_weight.shape
    is_transposed = inputs < FEW_INPUTS and inputs < outputs
    end = len(panels) - d_weight.size  # where the transpose lies
    for top in range(0, len(x), DEPTH_BLOCK):
        x_block, d_block = x[top : top + DEPTH_BLOCK], d_y[top : top + DEPTH_BLOCK]
        if d_bias.size:
            matmul.add_rows(d_block, address(d_bias), top == 0)
        if is_transposed:
            matmul.add_outer_products(x_block, d_block, address(panels), address(panels) + end, top == 0, narrow)
        else:
            matmul.add_outer_products(d_block, x_block, address(panels), address(d_weight), top == 0, narrow)
    for i in range(outputs if is_transposed else 0):
        for j in range(inputs):
            d_weight[i, j] = panels[end + j * outputs + i]
