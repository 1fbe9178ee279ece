"""Fully connected layers that read torch's weights where they lie, and so never go stale."""

import numpy as np
import torch

from recall_rl.agents.kernels.compile import kernel, routine
from recall_rl.agents.kernels.instructions import LANES
from recall_rl.agents.kernels.matmul import add_products, multiply, pack, pack_transposed, panels_shape, sum_rows
from recall_rl.agents.kernels.scratch import Scratch
from recall_rl.agents.kernels.tiles import PANEL
from recall_rl.agents.kernels.vectors import address, load, relu, store, tanh, where_positive

IDENTITY, TANH, RELU = range(3)
_NO_BIAS = np.zeros(0, np.float32)


class Affine:
    """y = x @ weight.T + bias. Each result is overwritten by the next call of the method that returned it."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor) -> None:
        self.parameters = weight, bias
        self.weight, self.bias = weight.detach().numpy(), bias.detach().numpy()
        self.output_size, self.input_size = self.weight.shape
        self._transposed_shape = panels_shape(self.input_size, self.output_size)
        self._scratch = Scratch()

    def forward(self, x: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
        self._x, y = x, self._scratch("y", len(x), self.output_size)
        multiply(x, False, self.pack_forward(), self.bias if bias is None else bias, y)
        return y

    def backward(self, d_y: np.ndarray, to_input: bool, to_weights: bool) -> np.ndarray | None:
        if to_weights:
            self.weight_gradients(self._x, d_y)
        if not to_input:
            return None
        d_x = self._scratch("d_x", len(d_y), self.input_size)
        multiply(d_y, False, self.pack_backward(), _NO_BIAS, d_x)
        return d_x

    def weight_gradients(self, x: np.ndarray, d_y: np.ndarray, d_bias: np.ndarray | None = None) -> None:
        """Set `d_weight` and `d_bias`. A caller that knows the latter passes it."""
        self.d_weight = self._scratch("d_weight", *self.weight.shape)
        self.d_bias = self._scratch("d_bias", self.output_size)
        multiply(d_y, True, self._packed(x), _NO_BIAS, self.d_weight)
        if d_bias is None:
            sum_rows(d_y, self.d_bias)
        else:
            self.d_bias[:] = d_bias

    def pack_forward(self) -> np.ndarray:
        panels = self._scratch("transposed", *self._transposed_shape)
        pack_transposed(self.weight, panels)
        return panels

    def pack_backward(self) -> np.ndarray:
        return self._packed(self.weight)

    def _packed(self, matrix: np.ndarray) -> np.ndarray:
        if matrix.shape[1] == PANEL:  # it is one panel already
            return matrix[None]
        panels = self._scratch("packed", *panels_shape(*matrix.shape))
        pack(matrix, panels)
        return panels


class Dense:
    """A linear layer and its activation. It takes a recurrent layer's arguments, and ignores the state."""

    state_end = 0

    def __init__(self, linear: torch.nn.Linear) -> None:
        self.affine = Affine(linear.weight, linear.bias)
        self.affines = [self.affine]
        self.input_size, self.output_size = self.affine.input_size, self.affine.output_size
        self.activation = IDENTITY
        self._scratch = Scratch()

    def step(self, x: np.ndarray, state: np.ndarray, next_state: np.ndarray) -> np.ndarray:
        y = self._scratch("step", len(x), self.output_size)
        _step(self.activation, x, self.affine.weight, self.affine.bias, y)
        return y

    def forward(self, x: np.ndarray, state: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        self._y = self.affine.forward(x)
        if self.activation != IDENTITY:
            _activate(self.activation, self._y)
        return self._y

    def backward(self, d_y: np.ndarray, to_input: bool, to_weights: bool) -> np.ndarray | None:
        if self.activation != IDENTITY:
            d_y, d_activated = self._scratch("d_y", *d_y.shape), d_y
            _activation_gradient(self.activation, self._y, d_activated, d_y)
        return self.affine.backward(d_y, to_input, to_weights)


@routine
def _activate_at(activation: int, y: int, size: int) -> None:
    for j in range(0, size, LANES):
        value = load(y + j, size - j)
        store(y + j, tanh(value) if activation == TANH else relu(value), size - j)


@kernel
def _activate(activation: int, y: np.ndarray) -> None:
    _activate_at(activation, address(y), y.size)


@kernel
def _step(activation: int, x: np.ndarray, weight: np.ndarray, bias: np.ndarray, y: np.ndarray) -> None:
    add_products(address(x), x.shape[1], len(x), weight, bias, address(y), np.bool_(False))
    if activation != IDENTITY:
        _activate_at(activation, address(y), y.size)


@kernel
def _activation_gradient(activation: int, y: np.ndarray, d_y: np.ndarray, result: np.ndarray) -> None:
    for j in range(0, y.size, LANES):
        n = y.size - j
        value, d = load(address(y) + j, n), load(address(d_y) + j, n)
        store(address(result) + j, d * (1 - value * value) if activation == TANH else where_positive(value, d), n)
