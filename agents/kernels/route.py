"""One step of a whole network as a table of operations, which a single kernel call runs.

For a few envs, a call for each layer would cost several times as much as the arithmetic.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, cast

import numpy as np

from recall_rl.agents.kernels.cells import GRU, cell_forward
from recall_rl.agents.kernels.compile import kernel, routine
from recall_rl.agents.kernels.dense import Dense, apply_layer
from recall_rl.agents.kernels.instructions import LANES
from recall_rl.agents.kernels.linear import Averages, advance
from recall_rl.agents.kernels.precision import PRECISION
from recall_rl.agents.kernels.recurrent import Recurrent
from recall_rl.agents.kernels.scratch import Scratch
from recall_rl.agents.kernels.tower import Layer
from recall_rl.agents.kernels.vectors import load, store, zeros

COPY, LAYER, CELL, MARK, AVERAGE = range(5)
_OPERANDS = 9  # the most that an operation has


class Route:
    """Its methods add operations, and return the [capacity, width] arrays that `run` will fill.

    Inputs are written into `state` and into arrays from `new`. Any array given may be a range of another's columns.
    """

    def __init__(self, capacity: int, state_size: int) -> None:
        self.capacity, self._table = capacity, np.zeros((0, 1 + _OPERANDS), np.int64)
        self._stages: list[Callable[[int], object]] = []  # what comes before the table
        self._held: list[object] = []  # what the table's addresses point into
        self.state, self.next_state = self.new(state_size), self.new(state_size)

    def run(self, rows: int) -> None:
        for stage in self._stages:
            stage(min(rows, self.capacity))
        _run_table(self._table, min(rows, self.capacity))

    def call(self, function: Callable[[int], object]) -> None:
        """An operation in Python, which is given the number of rows."""
        self._stages += [partial(_run_table, self._table), function]
        self._table = self._table[:0]

    def new(self, width: int) -> np.ndarray:
        self._held.append(array := Scratch()("rows", self.capacity, width))
        return array

    def joined(self, *parts: np.ndarray) -> np.ndarray:
        """Side by side."""
        parts = tuple(part for part in parts if part.size)
        if len(parts) == 1:
            return parts[0]
        whole, column = self.new(sum(part.shape[1] for part in parts)), 0
        for part in parts:
            self._add(COPY, part.shape[1], *_strided(part), *_strided(whole[:, column:]))
            column += part.shape[1]
        return whole

    def through(self, layers: Iterable[Layer], x: np.ndarray) -> np.ndarray:
        for layer in layers:
            if x.shape[1] != layer.input_size or self.state.shape[1] < layer.state_end:
                raise ValueError(
                    f"Expected {layer.input_size} inputs and at least {layer.state_end} state values, "
                    f"not {x.shape[1]} and {self.state.shape[1]}"
                )
            self._held.append(layer)
            if isinstance(layer, Dense):
                x = self._dense(layer, x)
            elif isinstance(layer, Recurrent):
                x = self._cell(layer, x)
            elif isinstance(layer, Averages):
                x = self._averages(layer, x)
            else:
                x = cast(Any, layer).wire(self, x)
        return x

    def _dense(self, layer: Dense, x: np.ndarray) -> np.ndarray:
        y, weights = self.new(layer.output_size), map(_address, (layer.weight, layer.bias, layer.forward_panels))
        self._add(LAYER, *layer.weight.shape, *_strided(x), *weights, layer.activation, _address(y))
        return y

    def _cell(self, layer: Recurrent, x: np.ndarray) -> np.ndarray:
        own = slice(layer.column, layer.column + layer.output_size)
        before, after = self.state[:, own], self.next_state[:, own]
        gates, recurrent = self._dense(layer.input, x), self._dense(layer.hidden, before)
        states = *_strided(before), _address(after)
        self._add(CELL, layer.kind, layer.output_size, *_strided(gates), _address(recurrent), *states)
        return after

    def _averages(self, layer: Averages, x: np.ndarray) -> np.ndarray:
        fresh, y, begun = self.new(1), self.new(layer.output_size), layer.state_end - 1
        self._add(MARK, _address(fresh), *_strided(self.state[:, begun:]), _address(self.next_state[:, begun:]))
        projections = self._dense(layer.affine, self.joined(x, fresh))
        states = *_strided(self.state[:, layer.column :]), _address(self.next_state[:, layer.column :])
        self._add(AVERAGE, layer.output_size, _address(layer.constants), *_strided(projections), *states, _address(y))
        return y

    def _add(self, *operation: int) -> None:
        self._table = np.vstack([self._table, operation + (0,) * (1 + _OPERANDS - len(operation))])


def _address(array: np.ndarray) -> int:
    return array.ctypes.data // 4


def _strided(array: np.ndarray) -> tuple[int, int]:
    """With the distance between its rows."""
    return _address(array), array.strides[0] // 4


def _run_table(table: np.ndarray, rows: int) -> None:
    _run(table, rows, PRECISION.narrow)


@kernel
def _run(table: np.ndarray, rows: int, narrow: int) -> None:
    for index in range(len(table)):
        operation, a, b, c, d, e, f, g, h, i = table[index]
        if operation == COPY:
            _copy(rows, a, b, c, d, e)
        elif operation == LAYER:
            apply_layer(0, 1, rows, a, b, c, d, e, f, g, h, i, narrow)
        elif operation == CELL:
            _cell(rows, a, b, c, d, e, f, g, h)
        elif operation == MARK:
            _mark(rows, a, b, c, d)
        else:
            _average(rows, a, b, c, d, e, f, g, h)


@routine
def _copy(rows: int, width: int, source: int, source_row: int, target: int, target_row: int) -> None:
    for i in range(rows):
        for j in range(0, width, LANES):
            store(target + i * target_row + j, load(source + i * source_row + j, width - j), width - j)


@routine
def _cell(
    rows: int, kind: int, size: int, gates: int, width: int, recurrent: int, before: int, state_row: int, after: int
) -> None:
    for j in range(0, 0 if kind == GRU else rows * width, LANES):
        count = rows * width - j
        store(gates + j, load(recurrent + j, count) + load(gates + j, count), count)
    for i in range(rows):
        old, new = before + i * state_row, after + i * state_row
        cell_forward(kind, size, gates + i * width, recurrent + i * width, old, old + size, new, new + size)


@routine
def _mark(rows: int, fresh: int, begun: int, state_row: int, has_begun: int) -> None:
    for i in range(rows):
        store(fresh + i, 1 - load(begun + i * state_row, 1), 1)
        store(has_begun + i * state_row, zeros() + 1, 1)


@routine
def _average(
    rows: int, size: int, constants: int, projections: int, width: int, before: int, state_row: int, after: int, y: int
) -> None:
    for i in range(rows):
        advance(size, constants, projections + i * width, before + i * state_row, after + i * state_row, y + i * size)
