"""The linear core over packed pieces: one matrix product for all steps, then one pass that carries the state."""

import numpy as np

from recall_rl.agents.cores.linear import LinearRecurrence
from recall_rl.agents.kernels.compile import kernel, routine
from recall_rl.agents.kernels.dense import Dense
from recall_rl.agents.kernels.helper import HELPER, fork, join, pieces_of
from recall_rl.agents.kernels.instructions import LANES
from recall_rl.agents.kernels.obstacles import Obstacle, check_tensor
from recall_rl.agents.kernels.scratch import Scratch
from recall_rl.agents.kernels.squash import sigmoid, tanh
from recall_rl.agents.kernels.vectors import address, flush, load, store

UNIT_WORK = 64  # a step of one unit takes as long as so many multiply-adds of a product


class Averages:
    """A `LinearRecurrence`, whose state lies in the columns from `column` on."""

    def __init__(self, core: LinearRecurrence, column: int) -> None:
        self.affine = Dense(core.projection.weight, core.projection.bias)
        self.affines = [self.affine]
        self.input_size, self.output_size, pairs = core.input_size, core.memory_size, -(-core.memory_size // 2)
        check_tensor(core.projection.weight, (3 * pairs, self.input_size + 1))
        check_tensor(core.constants, (3, pairs))
        if core.constants.requires_grad:
            raise Obstacle("the linear core's constants are trained")
        self.constants = core.constants.numpy()
        self.column, self.state_end = column, column + 2 * pairs + 1
        self._scratch = Scratch()

    def forward(self, x: np.ndarray, state: np.ndarray, sizes: np.ndarray, y: np.ndarray | None = None) -> np.ndarray:
        """Given `y`, it fills the first columns."""
        marked = self._scratch("marked", len(x), self.input_size + 1)
        marked[:, :-1], marked[:, -1] = x, 0
        marked[: len(state), -1] = 1 - state[:, self.state_end - 1]
        carried = self._scratch("carried", len(state), self.state_end - 1 - self.column)
        carried[:] = state[:, self.column : self.state_end - 1]
        y = self._scratch("y", len(x), self.output_size) if y is None else y
        self._saved = self.output_size, self.constants, sizes, carried, self.affine.forward(marked), y
        _forward(HELPER.desk, *self._saved)
        return y

    def backward(self, d_y: np.ndarray, to_input: bool, to_weights: bool) -> np.ndarray:
        *_, carried, d_projections, _ = self._saved
        carried.fill(0)
        _backward(HELPER.desk, d_y, *self._saved)
        d_marked = self.affine.backward(d_projections, to_input, to_weights)
        if not to_input:
            return d_marked
        d_x = self._scratch("d_x", len(d_y), self.input_size)
        d_x[:] = d_marked[:, :-1]
        return d_x


@routine
def advance(size: int, constants: int, projections: int, before: int, after: int, y: int) -> None:
    """One row. It replaces the projections with what backward needs: each unit's way to its target, and the gate."""
    pairs = (size + 1) // 2
    sigmoid(projections + 2 * pairs, pairs, projections + 2 * pairs)
    for j in range(0, pairs, LANES):
        n, at = pairs - j, projections + j
        cos, sin, gain = load(constants + j, n), load(constants + pairs + j, n), load(constants + 2 * pairs + j, n)
        first, second = load(before + j, n), load(before + pairs + j, n)
        first, second = cos * first - sin * second, cos * second + sin * first
        first_way, second_way = gain * load(at, n) - first, gain * load(at + pairs, n) - second
        write = load(at + 2 * pairs, n)
        first, second = flush(first + write * first_way), flush(second + write * second_way)
        store(at, first_way, n)
        store(at + pairs, second_way, n)
        store(after + j, first, n)
        store(after + pairs + j, second, n)
    tanh(after, size, y)  # an odd size hides the last unit


@kernel
def _forward(
    desk: int, size: int, constants: np.ndarray, sizes: np.ndarray, carried: np.ndarray,
    projections: np.ndarray, y: np.ndarray,
) -> None:  # fmt: skip
    part, parts = fork(desk, UNIT_WORK * size * len(y))
    (low, high), pairs, top = pieces_of(part, parts, sizes), constants.shape[1], 0
    for t in range(len(sizes)):
        for i in range(low, high if high < sizes[t] else sizes[t]):
            units, own = address(carried) + i * 2 * pairs, address(projections) + (top + i) * 3 * pairs
            advance(size, address(constants), own, units, units, address(y) + (top + i) * y.shape[1])
        top += sizes[t]
    join(desk)


@kernel
def _backward(
    desk: int, d_y: np.ndarray, size: int, constants: np.ndarray, sizes: np.ndarray, carried: np.ndarray,
    projections: np.ndarray, y: np.ndarray,
) -> None:  # fmt: skip
    """Leaves the projections' gradients in their place."""
    part, parts = fork(desk, UNIT_WORK * size * len(y))
    (low, high), pairs, top = pieces_of(part, parts, sizes), constants.shape[1], len(y)
    for t in range(len(sizes) - 1, -1, -1):
        top -= sizes[t]
        for i in range((high if high < sizes[t] else sizes[t]) - 1, low - 1, -1):
            row = top + i
            for j in range(0, pairs, LANES):
                n, shown, fixed = pairs - j, size - pairs - j, address(constants) + j
                at, d_units = address(projections) + row * 3 * pairs + j, address(carried) + i * 2 * pairs + j
                output, d_output = address(y) + row * y.shape[1] + j, address(d_y) + row * d_y.shape[1] + j
                first, second = load(output, n), load(output + pairs, shown)
                d_first = flush(load(d_units, n) + load(d_output, n) * (1 - first * first))
                d_second = flush(load(d_units + pairs, n) + load(d_output + pairs, shown) * (1 - second * second))
                cos, sin, gain = load(fixed, n), load(fixed + pairs, n), load(fixed + 2 * pairs, n)
                write = load(at + 2 * pairs, n)
                keep, d_write = 1 - write, d_first * load(at, n) + d_second * load(at + pairs, n)
                store(at, flush(d_first * write * gain), n)
                store(at + pairs, flush(d_second * write * gain), n)
                store(at + 2 * pairs, flush(d_write * write * keep), n)
                store(d_units, keep * (cos * d_first + sin * d_second), n)
                store(d_units + pairs, keep * (cos * d_second - sin * d_first), n)
    join(desk)
