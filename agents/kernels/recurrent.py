"""One LSTM, GRU or tanh layer over packed pieces: `sizes[t]` rows for step t, longest pieces first."""

import numpy as np
from torch import nn

from recall_rl.agents.kernels.cells import GRU, LSTM, RNN, cell_backward, cell_forward
from recall_rl.agents.kernels.compile import kernel
from recall_rl.agents.kernels.dense import Dense
from recall_rl.agents.kernels.instructions import LANES
from recall_rl.agents.kernels.matmul import multiply_at, pack_transposed, packed
from recall_rl.agents.kernels.obstacles import check_tensor
from recall_rl.agents.kernels.precision import PRECISION
from recall_rl.agents.kernels.scratch import Scratch
from recall_rl.agents.kernels.vectors import address, load, store

KINDS = {"LSTM": LSTM, "GRU": GRU, "RNN_TANH": RNN}
_GATES = {LSTM: 4, GRU: 3, RNN: 1}


class Recurrent:
    """Layer `index` of a torch module. Its h, and then any c, lie in the state's columns from `column` on."""

    def __init__(self, module: nn.RNNBase, index: int, column: int) -> None:
        self.kind, self.column = KINDS[module.mode], column
        self.input, self.hidden = (
            Dense(getattr(module, f"weight_{side}_l{index}"), getattr(module, f"bias_{side}_l{index}"))
            for side in ("ih", "hh")
        )
        self.affines = [self.input, self.hidden]
        self.input_size, self.output_size = self.input.input_size, self.hidden.input_size
        width = module.hidden_size * _GATES[self.kind]
        check_tensor(self.input.parameters[0], (width, module.hidden_size if index else module.input_size))
        check_tensor(self.hidden.parameters[0], (width, module.hidden_size))
        self.state_end = column + self.output_size * (2 if self.kind == LSTM else 1)
        self._scratch = Scratch()

    def forward(self, x: np.ndarray, state: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        scratch, rows, size = self._scratch, len(x), self.output_size
        gates = self.input.forward(x, bias=None if self.kind == GRU else self.input.bias + self.hidden.bias)
        recurrent = scratch("recurrent", *gates.shape) if self.kind == GRU else gates
        h_before, h = scratch("h_before", rows, size), scratch("h", rows, size)
        c = scratch("c", rows if self.kind == LSTM else 0, size)
        self._saved = sizes, state, self.column, gates, recurrent, h_before, c
        hidden = self.hidden
        _forward(self.kind, hidden.weight, hidden.forward_panels, hidden.bias, h, *self._saved, PRECISION.narrow)
        return h

    def backward(self, d_y: np.ndarray, to_input: bool, to_weights: bool) -> np.ndarray:
        _, state, _, d_gates, d_recurrent, h_before, _ = self._saved
        carried = self._scratch("carried", 2 * len(state), self.output_size)
        carried.fill(0)
        hidden = self.hidden
        _backward(self.kind, hidden.weight, hidden.backward_panels, d_y, carried, *self._saved, PRECISION.narrow)
        d_x = self.input.backward(d_gates, to_input, to_weights)
        if to_weights:
            hidden.weight_gradients(h_before, d_recurrent, None if self.kind == GRU else self.input.d_bias)
        return d_x


@kernel
def _forward(
    kind: int, weight: np.ndarray, panels: np.ndarray, bias: np.ndarray, h: np.ndarray, sizes: np.ndarray,
    state: np.ndarray, column: int, gates: np.ndarray, recurrent: np.ndarray, h_before: np.ndarray, c: np.ndarray,
    narrow: int,
) -> None:  # fmt: skip
    size, width = h.shape[1], gates.shape[1]
    pack_transposed(address(weight), width, size, address(panels))
    last_h, last_c, stride = address(state) + column, address(state) + column + size, state.shape[1]
    row = np.int64(0)
    for t in range(len(sizes)):
        before, product = address(h_before) + row * size, address(recurrent) + row * width
        for i in range(sizes[t]):
            for j in range(0, size, LANES):
                store(before + i * size + j, load(last_h + i * stride + j, size - j), size - j)
        start, start_row = (address(bias), 0) if kind == GRU else (product, width)
        multiply_at(sizes[t], width, size, before, size, 1, address(panels), start, start_row, product, t % 2, narrow)
        next_h, next_c = address(h) + row * size, address(c) + row * size
        for i in range(sizes[t]):
            cell_forward(
                kind, size, address(gates) + (row + i) * width, product + i * width,
                before + i * size, last_c + i * stride, next_h + i * size, next_c + i * size,
            )  # fmt: skip
        last_h, last_c, stride = next_h, next_c, size
        row += sizes[t]


@kernel
def _backward(
    kind: int, weight: np.ndarray, room: np.ndarray, d_y: np.ndarray, carried: np.ndarray, sizes: np.ndarray,
    state: np.ndarray, column: int, gates: np.ndarray, recurrent: np.ndarray, h_before: np.ndarray, c: np.ndarray,
    narrow: int,
) -> None:  # fmt: skip
    (row, size), width = d_y.shape, gates.shape[1]
    panels = packed(weight, address(room))
    d_h, d_c = address(carried), address(carried) + len(state) * size
    for t in range(len(sizes) - 1, -1, -1):
        row -= sizes[t]
        last_c, stride = address(state) + column + size, state.shape[1]
        if t:
            last_c, stride = address(c) + (row - sizes[t - 1]) * size, size
        product = address(recurrent) + row * width
        for i in range(sizes[t]):
            at = (row + i) * size
            cell_backward(
                kind, size, address(gates) + (row + i) * width, product + i * width, address(h_before) + at,
                last_c + i * stride, address(c) + at, address(d_y) + at, d_h + i * size, d_c + i * size,
            )  # fmt: skip
        if t:
            start = d_h if kind == GRU else 0
            multiply_at(sizes[t], size, width, product, width, 1, panels, start, size, d_h, t % 2, narrow)
