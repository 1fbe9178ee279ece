"""The passes over all slots of all rows. Arrays are [rows × slots, width], and a slot has 16 cells."""

import numpy as np

from recall_rl.agents.kernels.compile import kernel, routine
from recall_rl.agents.kernels.instructions import LANES
from recall_rl.agents.kernels.matmul import multiply_at, pack_at, panels_size
from recall_rl.agents.kernels.vectors import (
    address,
    exp,
    flush,
    load,
    maximum,
    relu,
    store,
    total,
    where_positive,
    zeros,
)

CELLS = 16
ZERO, ONE = -2, -1  # in a table of the inputs' columns: those constants


@routine
def _written(write: np.ndarray, shared: np.ndarray, held: np.ndarray, row: int, slot: int, j: int) -> tuple:
    """A slot's values and gates, from cell j on. `write` is [own inputs and a bias, values and gates]."""
    width, at = len(write) - 1, address(write) + j
    values, gates = load(at + width * 2 * CELLS, LANES), load(at + width * 2 * CELLS + CELLS, LANES)
    for i in range(width):
        x = held[slot, CELLS + i]
        values = values + x * load(at + i * 2 * CELLS, LANES)
        gates = gates + x * load(at + i * 2 * CELLS + CELLS, LANES)
    chosen, at = held[slot, CELLS + width - 1], address(shared) + row * shared.shape[1] + j
    return values + chosen * load(at, LANES), 1 / (1 + exp(0 - gates - chosen * load(at + CELLS, LANES)))


@kernel
def remember(
    x: np.ndarray, columns: np.ndarray, marks: np.ndarray, rates: np.ndarray, write: np.ndarray, shared: np.ndarray,
    first: np.ndarray, sizes: np.ndarray, held: np.ndarray,
) -> None:  # fmt: skip
    """Fill `held` with each slot's cells, its own inputs and whether it was chosen, along packed pieces."""
    (count, width), stride, row = columns.shape, held.shape[1], 0
    for slot in range(len(held)):
        own, k = divmod(slot, count)
        for i in range(width):
            held[slot, CELLS + i] = x[own, columns[k, i]] if columns[k, i] >= 0 else columns[k, i] == ONE
        held[slot, CELLS + width] = x[own, marks[k, 0]] * x[own, marks[k, 1]] if marks[k, 0] >= 0 else 0
    for t in range(len(sizes)):
        for _ in range(sizes[t]):
            for slot in range(row * count, (row + 1) * count):
                before = address(held) + (slot - sizes[t - 1] * count) * stride if t else address(first) + slot * CELLS
                for j in range(0, CELLS, LANES):
                    (values, gates), cells = _written(write, shared, held, row, slot, j), load(before + j, LANES)
                    cells = cells + gates * load(address(rates) + j, LANES) * (values - cells)
                    store(address(held) + slot * stride + j, flush(cells), LANES)
            row += 1


@routine
def _add(target: int, value: object) -> None:
    store(target, load(target, LANES) + value, LANES)


@kernel
def remember_backward(
    rates: np.ndarray, write: np.ndarray, shared: np.ndarray, first: np.ndarray, sizes: np.ndarray, held: np.ndarray,
    d_held: np.ndarray, d_write: np.ndarray, d_shared: np.ndarray,
) -> None:  # fmt: skip
    """Add to `d_write` and `d_shared`. `d_held` also carries each step's gradient to the one before."""
    row, stride, width, count = len(shared), held.shape[1], len(write) - 1, len(held) // len(shared)
    for t in range(len(sizes) - 1, -1, -1):
        for _ in range(sizes[t]):
            row -= 1
            for slot in range(row * count, (row + 1) * count):
                earlier = (slot - sizes[t - 1] * count) * stride
                before = address(held) + earlier if t else address(first) + slot * CELLS
                for j in range(0, CELLS, LANES):
                    values, gates = _written(write, shared, held, row, slot, j)
                    d = load(address(d_held) + slot * stride + j, LANES)
                    d_values = flush(d * gates * load(address(rates) + j, LANES))
                    d_gates = flush(d_values * (values - load(before + j, LANES)) * (1 - gates))
                    if t:
                        _add(address(d_held) + earlier + j, flush(d - d_values))
                    _add(address(d_write) + width * 2 * CELLS + j, d_values)
                    _add(address(d_write) + width * 2 * CELLS + CELLS + j, d_gates)
                    for i in range(width):
                        x = held[slot, CELLS + i]
                        _add(address(d_write) + i * 2 * CELLS + j, x * d_values)
                        _add(address(d_write) + i * 2 * CELLS + CELLS + j, x * d_gates)
                    chosen = held[slot, CELLS + width - 1]
                    _add(address(d_shared) + row * shared.shape[1] + j, chosen * d_values)
                    _add(address(d_shared) + row * shared.shape[1] + CELLS + j, chosen * d_gates)


@routine
def _sum_around(neighbours: np.ndarray, k: int, kind: int, source: int, stride: int) -> object:
    sums = zeros()
    for index in range(4):
        if neighbours[k, kind, index] < len(neighbours):
            sums = sums + load(source + neighbours[k, kind, index] * stride, LANES)
    return sums


@kernel
def sum_neighbours(neighbours: np.ndarray, x: np.ndarray, y: np.ndarray) -> None:
    for top in range(0, len(x), len(neighbours)):
        for k in range(len(neighbours)):
            for j in range(0, 3 * CELLS, LANES):
                sums = _sum_around(neighbours, k, j // CELLS, address(x) + top * CELLS + j % CELLS, np.int64(CELLS))
                store(address(y) + (top + k) * 3 * CELLS + j, sums, LANES)


@kernel
def add_neighbours(neighbours: np.ndarray, d_y: np.ndarray, d_x: np.ndarray) -> None:
    """The backward pass of `sum_neighbours`. A slot is its neighbours' neighbour."""
    for top in range(0, len(d_x), len(neighbours)):
        for k in range(len(neighbours)):
            for j in range(0, 3 * CELLS, LANES):
                sums = _sum_around(neighbours, k, j // CELLS, address(d_y) + top * 3 * CELLS + j, np.int64(3 * CELLS))
                _add(address(d_x) + (top + k) * CELLS + j % CELLS, sums)


@kernel
def pool(x: np.ndarray, pooled: np.ndarray) -> None:
    """Each row's means, and then its maxima."""
    count = len(x) // len(pooled)
    for row in range(len(pooled)):
        for j in range(0, CELLS, LANES):
            at = address(x) + row * count * CELLS + j
            sums, top = zeros(), load(at, LANES)
            for k in range(count):
                sums, top = sums + load(at + k * CELLS, LANES), maximum(top, load(at + k * CELLS, LANES))
            store(address(pooled) + row * 2 * CELLS + j, sums / count, LANES)
            store(address(pooled) + row * 2 * CELLS + CELLS + j, top, LANES)


@kernel
def pool_backward(x: np.ndarray, pooled: np.ndarray, d_pooled: np.ndarray, d_x: np.ndarray) -> None:
    """Adds to `d_x`. Slots that tie for a maximum share its gradient."""
    count, ones = len(x) // len(pooled), zeros() + 1
    for row in range(len(pooled)):
        for j in range(0, CELLS, LANES):
            at, own = row * count * CELLS + j, row * 2 * CELLS + j
            top, ties = load(address(pooled) + own + CELLS, LANES), zeros() + count
            for k in range(count):
                ties = ties - where_positive(top - load(address(x) + at + k * CELLS, LANES), ones)
            d_mean = load(address(d_pooled) + own, LANES) / count
            d_top = load(address(d_pooled) + own + CELLS, LANES) / ties
            for k in range(count):
                lacked = where_positive(top - load(address(x) + at + k * CELLS, LANES), d_top)
                _add(address(d_x) + at + k * CELLS, d_mean + (d_top - lacked))


@kernel
def score(hidden: np.ndarray, context: np.ndarray, scores: np.ndarray) -> None:
    """relu(hidden + shifts) · weights, where `context` has each row's shifts and then its weights."""
    rows, count = scores.shape
    for row in range(rows):
        for k in range(count):
            at, own, sums = address(hidden) + (row * count + k) * CELLS, address(context) + row * 2 * CELLS, zeros()
            for j in range(0, CELLS, LANES):
                sums = sums + relu(load(at + j, LANES) + load(own + j, LANES)) * load(own + CELLS + j, LANES)
            scores[row, k] = total(sums)


@kernel
def score_backward(
    hidden: np.ndarray, context: np.ndarray, d_scores: np.ndarray, d_hidden: np.ndarray, d_context: np.ndarray
) -> None:
    rows, count = d_scores.shape
    for row in range(rows):
        for j in range(0, CELLS, LANES):
            own, d_shifts, d_weights = row * 2 * CELLS + j, zeros(), zeros()
            shifts, weights = load(address(context) + own, LANES), load(address(context) + own + CELLS, LANES)
            for k in range(count):
                at = (row * count + k) * CELLS + j
                active = relu(load(address(hidden) + at, LANES) + shifts)
                d = flush(where_positive(active, d_scores[row, k] * weights))
                store(address(d_hidden) + at, d, LANES)
                d_shifts, d_weights = d_shifts + d, d_weights + d_scores[row, k] * active
            store(address(d_context) + own, d_shifts, LANES)
            store(address(d_context) + own + CELLS, d_weights, LANES)


def room_for(count: int) -> int:
    """For the attention of one row: two [count, count] matrices, a [count, cells] one, and panels."""
    return 2 * count * count + count * CELLS + panels_size(max(count, CELLS), max(count, CELLS))


@routine
def _product(
    rows: int, columns: int, depth: int, a: int, a_row: int, a_column: int, b: int, b_row: int, b_column: int,
    panels: int, c: int,
) -> None:  # fmt: skip
    """c = a @ b, by addresses and strides. One of b's strides is 1."""
    pack_at(depth, columns, b, b_row, b_column, panels, 0)
    multiply_at(rows, columns, depth, a, a_row, a_column, panels, 0, 0, c, 0, 0)


@routine
def _weigh(count: int, queries: int, panels: int, weights: int) -> None:
    """weights[key, query], a softmax down each column."""
    one, cells, stride = np.int64(1), np.int64(CELLS), np.int64(3 * CELLS)
    _product(count, count, cells, queries + CELLS, stride, one, queries, one, stride, panels, weights)
    for j in range(0, count, LANES):
        n, at = count - j, weights + j
        top, sums = load(at, n), zeros()
        for k in range(count):
            top = maximum(top, load(at + k * count, n))
        for k in range(count):
            power = exp(load(at + k * count, n) - top)
            store(at + k * count, power, n)
            sums = sums + power
        share = 1 / sums
        for k in range(count):
            store(at + k * count, load(at + k * count, n) * share, n)


@kernel
def attend(count: int, projections: np.ndarray, room: np.ndarray, outputs: np.ndarray) -> None:
    """`projections` has each slot's query, key and value."""
    one, cells, stride, weights = np.int64(1), np.int64(CELLS), np.int64(3 * CELLS), address(room)
    panels = weights + 2 * count * count + count * CELLS
    for top in range(0, len(outputs), count):
        queries, target = address(projections) + top * stride, address(outputs) + top * CELLS
        _weigh(count, queries, panels, weights)
        _product(count, cells, count, weights, one, count, queries + 2 * CELLS, stride, one, panels, target)


@kernel
def attend_backward(
    count: int, projections: np.ndarray, room: np.ndarray, d_outputs: np.ndarray, d_projections: np.ndarray
) -> None:
    """The weights are worked out again, as keeping them would take memory as the square of the slots."""
    one, cells, stride, weights = np.int64(1), np.int64(CELLS), np.int64(3 * CELLS), address(room)
    d_weights, result = weights + count * count, weights + 2 * count * count
    panels = result + count * CELLS
    for top in range(0, len(d_outputs), count):
        queries, d_output = address(projections) + top * stride, address(d_outputs) + top * CELLS
        _weigh(count, queries, panels, weights)
        _product(count, count, cells, queries + 2 * CELLS, stride, one, d_output, one, cells, panels, d_weights)
        for j in range(0, count, LANES):
            n, mean = count - j, zeros()
            for at in range(j, count * count, count):
                mean = mean + load(weights + at, n) * load(d_weights + at, n)
            for at in range(j, count * count, count):
                store(d_weights + at, flush(load(weights + at, n) * (load(d_weights + at, n) - mean)), n)
        for part in range(3):
            if part == 0:
                _product(count, cells, count, d_weights, one, count, queries + CELLS, stride, one, panels, result)
            elif part == 1:
                _product(count, cells, count, d_weights, count, one, queries, stride, one, panels, result)
            else:
                _product(count, cells, count, weights, count, one, d_output, cells, one, panels, result)
            for j in range(0, count * CELLS, LANES):
                target = address(d_projections) + (top + j // CELLS) * stride + part * CELLS + j % CELLS
                store(target, load(result + j, LANES), LANES)
