"""One LSTM, GRU or tanh layer over packed pieces: `sizes[t]` rows for step t, longest pieces first."""

import numpy as np
from torch import nn

from recall_rl.agents.kernels.cells import GRU, LSTM, RNN, cell_backward, cell_forward
from recall_rl.agents.kernels.compile import kernel
from recall_rl.agents.kernels.dense import Dense
from recall_rl.agents.kernels.helper import HELPER, fork, join, pieces_of
from recall_rl.agents.kernels.instructions import LANES
from recall_rl.agents.kernels.matmul import multiply_at, pack_at, rounding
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

    def forward(
        self, x: np.ndarray, state: np.ndarray, sizes: np.ndarray, y: np.ndarray | None = None, first: int = 0
    ) -> np.ndarray:
        """Given `y`, it fills the columns from `first` on."""
        scratch, rows, size, hidden = self._scratch, len(x), self.output_size, self.hidden
        gates = self.input.forward(x, bias=None if self.kind == GRU else self.input.bias + hidden.bias)
        recurrent = scratch("recurrent", *gates.shape) if self.kind == GRU else gates
        h_before, c = scratch("h_before", rows, size), scratch("c", rows if self.kind == LSTM else 0, size)
        y = scratch("y", rows, size) if y is None else y
        self._saved = self.kind, hidden.weight, sizes, state, self.column, gates, recurrent, h_before, c
        _forward(HELPER.desk, hidden.forward_panels, hidden.bias, y, first, *self._saved, PRECISION.narrow)
        return y

    def backward(self, d_y: np.ndarray, to_input: bool, to_weights: bool, first: int = 0) -> np.ndarray:
        (*_, state, _, d_gates, d_recurrent, h_before, _), hidden = self._saved, self.hidden
        carried = self._scratch("carried", 2 * len(state), self.output_size)
        carried.fill(0)
        _backward(HELPER.desk, hidden.backward_panels, carried, d_y, first, *self._saved, PRECISION.narrow)
        if to_weights:
            hidden.backward(d_recurrent, False, True, h_before)
        return self.input.backward(d_gates, to_input, to_weights)


@kernel
def _forward(
    desk: int, room: np.ndarray, bias: np.ndarray, h: np.ndarray, first: int, kind: int, weight: np.ndarray,
    sizes: np.ndarray, state: np.ndarray, column: int, gates: np.ndarray, recurrent: np.ndarray, h_before: np.ndarray,
    c: np.ndarray, narrow: int,
) -> None:  # fmt: skip
    part, parts = fork(desk, len(h) * weight.size)
    (width, size), (low, high), h_row = weight.shape, pieces_of(part, parts, sizes), h.shape[1]
    panels, narrow = address(room) + part * room.shape[1], rounding(narrow, part, len(h), width, size)
    pack_at(size, width, address(weight), 1, size, panels, narrow)
    last_h_row = last_c_row = state.shape[1]
    row, last_h = low, address(state) + low * last_h_row + column
    last_c = last_h + size
    for t in range(len(sizes)):
        count = (high if high < sizes[t] else sizes[t]) - low
        before, product = address(h_before) + row * size, address(recurrent) + row * width
        for i in range(count):
            for j in range(0, size, LANES):
                store(before + i * size + j, load(last_h + i * last_h_row + j, size - j), size - j)
        start, start_row = (address(bias), 0) if kind == GRU else (product, width)
        multiply_at(count, width, size, before, size, 1, panels, start, start_row, product, t % 2, narrow)
        next_h, next_c = address(h) + row * h_row + first, address(c) + row * size
        for i in range(count):
            cell_forward(
                kind, size, address(gates) + (row + i) * width, product + i * width,
                before + i * size, last_c + i * last_c_row, next_h + i * h_row, next_c + i * size,
            )  # fmt: skip
        row, last_h, last_c, last_h_row, last_c_row = row + sizes[t], next_h, next_c, h_row, size
    join(desk)


@kernel
def _backward(
    desk: int, room: np.ndarray, carried: np.ndarray, d_y: np.ndarray, first: int, kind: int,
    weight: np.ndarray, sizes: np.ndarray, state: np.ndarray, column: int, gates: np.ndarray, recurrent: np.ndarray,
    h_before: np.ndarray, c: np.ndarray, narrow: int,
) -> None:  # fmt: skip
    part, parts = fork(desk, len(d_y) * weight.size)
    (width, size), (low, high) = weight.shape, pieces_of(part, parts, sizes)
    panels, narrow = address(room) + part * room.shape[1], rounding(narrow, part, len(d_y), width, size)
    pack_at(width, size, address(weight), size, 1, panels, narrow)
    row, d_h, d_c = len(d_y) + low, address(carried) + low * size, address(carried) + (len(state) + low) * size
    for t in range(len(sizes) - 1, -1, -1):
        row, count = row - sizes[t], (high if high < sizes[t] else sizes[t]) - low
        last_c, stride = address(state) + low * state.shape[1] + column + size, state.shape[1]
        if t:
            last_c, stride = address(c) + (row - sizes[t - 1]) * size, size
        product = address(recurrent) + row * width
        for i in range(count):
            at, d_output = (row + i) * size, address(d_y) + (row + i) * d_y.shape[1] + first
            cell_backward(
                kind, size, address(gates) + (row + i) * width, product + i * width, address(h_before) + at,
                last_c + i * stride, address(c) + at, d_output, d_h + i * size, d_c + i * size,
            )  # fmt: skip
        if t:
            start = d_h if kind == GRU else 0
            multiply_at(count, size, width, product, width, 1, panels, start, size, d_h, t % 2, narrow)
    join(desk)
