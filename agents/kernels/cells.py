"""One row of each of torch's recurrent cells, forward and backward, with gates in torch's order.

`gates` holds the input's projection and `recurrent` the state's; for all but the GRU they are one summed array.
Forward leaves there what backward needs, and backward replaces that with the projections' gradients.
"""

from recall_rl.agents.kernels.compile import routine
from recall_rl.agents.kernels.instructions import LANES
from recall_rl.agents.kernels.vectors import flush, load, sigmoid, store, tanh

LSTM, GRU, RNN = range(3)


@routine
def cell_forward(
    kind: int, size: int, gates: int, recurrent: int, h_before: int, c_before: int, h: int, c: int
) -> None:
    for j in range(0, size, LANES):
        n, at = size - j, gates + j
        if kind == LSTM:
            write, keep = sigmoid(load(at, n)), sigmoid(load(at + size, n))
            candidate, show = tanh(load(at + 2 * size, n)), sigmoid(load(at + 3 * size, n))
            cell = flush(keep * load(c_before + j, n) + write * candidate)
            store(at, write, n)
            store(at + size, keep, n)
            store(at + 2 * size, candidate, n)
            store(at + 3 * size, show, n)
            store(c + j, cell, n)
            output = show * tanh(cell)
        elif kind == GRU:
            reset = sigmoid(load(at, n) + load(recurrent + j, n))
            keep = sigmoid(load(at + size, n) + load(recurrent + size + j, n))
            candidate = tanh(load(at + 2 * size, n) + reset * load(recurrent + 2 * size + j, n))
            store(at, reset, n)
            store(at + size, keep, n)
            store(at + 2 * size, candidate, n)
            output = candidate + keep * (load(h_before + j, n) - candidate)
        else:
            output = tanh(load(at, n))
            store(at, output, n)
        store(h + j, flush(output), n)


@routine
def cell_backward(
    kind: int, size: int, gates: int, recurrent: int, h_before: int, c_before: int, c: int, d_output: int, d_h: int,
    d_c: int,
) -> None:  # fmt: skip
    """`d_h` and `d_c` come from the next step and leave for the previous one, less what flows through the weights."""
    for j in range(0, size, LANES):
        n, at = size - j, gates + j
        d = flush(load(d_output + j, n) + load(d_h + j, n))
        if kind == LSTM:
            write, keep = load(at, n), load(at + size, n)
            candidate, show = load(at + 2 * size, n), load(at + 3 * size, n)
            squashed = tanh(load(c + j, n))
            d_cell = flush(load(d_c + j, n) + d * show * (1 - squashed * squashed))
            store(at, d_cell * candidate * write * (1 - write), n)
            store(at + size, d_cell * load(c_before + j, n) * keep * (1 - keep), n)
            store(at + 2 * size, d_cell * write * (1 - candidate * candidate), n)
            store(at + 3 * size, d * squashed * show * (1 - show), n)
            store(d_c + j, d_cell * keep, n)
        elif kind == GRU:
            reset, keep, candidate = load(at, n), load(at + size, n), load(at + 2 * size, n)
            d_candidate = d * (1 - keep) * (1 - candidate * candidate)
            d_reset = d_candidate * load(recurrent + 2 * size + j, n) * reset * (1 - reset)
            d_keep = d * (load(h_before + j, n) - candidate) * keep * (1 - keep)
            store(at, d_reset, n)
            store(at + size, d_keep, n)
            store(at + 2 * size, d_candidate, n)
            store(recurrent + j, d_reset, n)
            store(recurrent + size + j, d_keep, n)
            store(recurrent + 2 * size + j, d_candidate * reset, n)
            store(d_h + j, d * keep, n)
        else:
            output = load(at, n)
            store(at, d * (1 - output * output), n)
