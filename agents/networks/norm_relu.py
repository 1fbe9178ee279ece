"""Layer norm followed by ReLU, in torch and on a kernel."""

import math

import numpy as np
import torch
from torch import nn

from recall_rl.agents.kernels.compile import kernel
from recall_rl.agents.kernels.dense import Dense
from recall_rl.agents.kernels.instructions import LANES
from recall_rl.agents.kernels.scratch import Scratch
from recall_rl.agents.kernels.tower import TWINS
from recall_rl.agents.kernels.vectors import address, load, relu, store, total, where_positive, zeros

EPSILON = 1e-5


class NormReLU(nn.Module):
    """It has no weights: the linear layers on either side can scale and shift."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        centred = x - x.mean(dim=1, keepdim=True)
        return (centred / ((centred * centred).mean(dim=1, keepdim=True) + EPSILON).sqrt()).relu()


class KernelNormReLU:
    state_end = 0

    def __init__(self, size: int) -> None:
        self.input_size = self.output_size = size
        self.affines: list[Dense] = []
        self._scratch = Scratch()

    def forward(self, x: np.ndarray, *_: np.ndarray) -> np.ndarray:
        y, self._saved = self._scratch("y", *x.shape), (x, self._scratch("moments", len(x), 2))
        _forward(*self._saved, y)
        return y

    def backward(self, d_y: np.ndarray, to_input: bool, to_weights: bool) -> np.ndarray:
        d_x = self._scratch("d_x", *d_y.shape)
        _backward(*self._saved, d_y, d_x)
        return d_x


TWINS[NormReLU] = lambda module, _: [KernelNormReLU(module.size)]


@kernel
def _forward(x: np.ndarray, moments: np.ndarray, y: np.ndarray) -> None:
    """`moments` gets each row's mean, and one over its deviation."""
    rows, size = x.shape
    for i in range(rows):
        source, sums = address(x) + i * size, zeros()
        for j in range(0, size, LANES):
            sums = sums + load(source + j, size - j)
        moments[i, 0] = total(sums) / size
    for i in range(rows):
        source, target, squares = address(x) + i * size, address(y) + i * size, zeros()
        for j in range(0, size, LANES):
            store(target + j, load(source + j, size - j) - moments[i, 0], size - j)
            centred = load(target + j, size - j)  # zero beyond the row's end
            squares = squares + centred * centred
        moments[i, 1] = 1 / math.sqrt(total(squares) / size + EPSILON)
    for i in range(rows):
        target = address(y) + i * size
        for j in range(0, size, LANES):
            store(target + j, relu(load(target + j, size - j) * moments[i, 1]), size - j)


@kernel
def _backward(x: np.ndarray, moments: np.ndarray, d_y: np.ndarray, d_x: np.ndarray) -> None:
    rows, size = x.shape
    for i in range(rows):
        source, above, target = address(x) + i * size, address(d_y) + i * size, address(d_x) + i * size
        mean, scale, sums, products = moments[i, 0], moments[i, 1], zeros(), zeros()
        for j in range(0, size, LANES):
            normed = (load(source + j, size - j) - mean) * scale
            d = where_positive(normed, load(above + j, size - j))
            sums, products = sums + d, products + d * normed
        shift, slope = total(sums) / size, total(products) / size
        for j in range(0, size, LANES):
            normed = (load(source + j, size - j) - mean) * scale
            d = where_positive(normed, load(above + j, size - j))
            store(target + j, (d - shift - normed * slope) * scale, size - j)
