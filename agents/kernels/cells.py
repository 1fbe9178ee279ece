"""One row of each of torch's recurrent cells, forward and backward, with gates in torch's order.

`gates` holds the input's projection and `recurrent` the state's; for all but the GRU they are one summed array.
Forward leaves there what backward needs, and backward replaces that with the projections' gradients.
"""

from recall_rl.agents.kernels.compile import routine
from recall_rl.agents.kernels.instructions import LANES
from recall_rl.agents.kernels.squash import sigmoid, tanh
from recall_rl.agents.kernels.vectors import flush, load, store

LSTM, GRU, RNN = range(3)


@routine
def cell_forward(
    kind: int, size: int, gates: int, recurrent: int, h_before: int, c_before: int, h: int, c: int
) -> None:
    candidates = gates + 2 * size
    if kind == LSTM:
        sigmoid(gates, 2 * size, gates)
        tanh(candidates, size, candidates)
        sigmoid(gates + 3 * size, size, gates + 3 * size)
        for j in range(0, size, LANES):
            n = size - j
            write, keep = load(gates + j, n), load(gates + size + j, n)
            store(c + j, flush(keep * load(c_before + j, n) + write * load(candidates + j, n)), n)
        tanh(c, size, h)
    elif kind == GRU:
        for j in range(0, 2 * size, LANES):
            n = 2 * size - j
            store(gates + j, load(gates + j, n) + load(recurrent + j, n), n)
        sigmoid(gates, 2 * size, gates)
        for j in range(0, size, LANES):
            n = size - j
            store(candidates + j, load(candidates + j, n) + load(gates + j, n) * load(recurrent + 2 * size + j, n), n)
        tanh(candidates, size, candidates)
    else:
        tanh(gates, size, gates)
    for j in range(0, size, LANES):
        n = size - j
        if kind == LSTM:
            output = load(gates + 3 * size + j, n) * load(h + j, n)
        elif kind == GRU:
            candidate = load(candidates + j, n)
            output = candidate + load(gates + size + j, n) * (load(h_before + j, n) - candidate)
        else:
            output = load(gates + j, n)
        store(h + j, flush(output), n)


@routine
def cell_backward(
    kind: int, size: int, gates: int, recurrent: int, h_before: int, c_before: int, c: int, d_output: int, d_h: int,
    d_c: int,
) -> None:  # fmt: skip
    """`d_h` and `d_c` come from the next step and leave for the previous one, less what flows through the weights."""
    if kind == LSTM:
        tanh(c, size, c)  # the next step has had its use of it
    for j in range(0, size, LANES):
        n, at = size - j, gates + j
        d = flush(load(d_output + j, n) + load(d_h + j, n))
        if kind == LSTM:
            write, keep = load(at, n), load(at + size, n)
            candidate, show = load(at + 2 * size, n), load(at + 3 * size, n)
            squashed = load(c + j, n)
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
