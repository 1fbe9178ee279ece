"""The traced graph for one agent, as a list of instructions of two kinds over one flat array of numbers.

A tensor is either a constant, or the addresses of its numbers in that array. So reshaping, slicing and joining only
rearrange addresses here, and cost a printed policy nothing. Flags and integers are held as numbers too.
"""

import math
from dataclasses import dataclass

import numpy as np

# Each instruction's results start at a multiple of this, so that a printer can work on four numbers at a time.
LANES = 4


class Unprintable(ValueError):
    """Names what a source file cannot hold."""


@dataclass(frozen=True)
class Cells:
    """A tensor that depends on the input."""

    addresses: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.addresses.shape


Value = Cells | np.ndarray


@dataclass(frozen=True)
class Map:
    """`function` of each position in the operands, which are [size]."""

    first: int  # the address of the first result
    size: int
    function: str
    operands: list[Value]


@dataclass(frozen=True)
class Dense:
    first: int
    size: int  # rows × outputs
    rows: np.ndarray  # addresses [rows, inputs]
    weights: np.ndarray  # [inputs, outputs]
    bias: np.ndarray  # [outputs]


class Program:
    """The input lies at the start of the array. No address is written twice."""

    def __init__(self, input_size: int) -> None:
        self.instructions: list[Map | Dense] = []
        self.size = 0
        self.input = self._allocate((input_size,))
        self.output = np.zeros(0, np.int64)  # addresses

    def map(self, function: str, *operands: Value | float) -> Cells:
        """The operands broadcast as in NumPy."""
        arrays = np.broadcast_arrays(*(one.addresses if isinstance(one, Cells) else one for one in operands))
        flat: list[Value] = [
            Cells(array.ravel()) if isinstance(one, Cells) else array.ravel().astype(np.float64)
            for one, array in zip(operands, arrays, strict=True)
        ]
        if arrays[0].size:
            self.instructions.append(Map(self.size, arrays[0].size, function, flat))
        return self._allocate(arrays[0].shape)

    def dense(self, inputs: Cells, weights: np.ndarray, bias: np.ndarray | float = 0.0) -> Cells:
        """`inputs @ weights + bias`, along the last axis."""
        rows, width = inputs.addresses.reshape(-1, len(weights)), weights.shape[1]
        bias = np.broadcast_to(np.ravel(bias), width).astype(np.float32)
        self.instructions.append(Dense(self.size, len(rows) * width, rows, weights.astype(np.float32), bias))
        return self._allocate((*inputs.shape[:-1], width))

    def cells(self, value: Value) -> Cells:
        """A constant gets addresses too."""
        return value if isinstance(value, Cells) else self.map("copy", value)

    def _allocate(self, shape: tuple[int, ...]) -> Cells:
        first, count = self.size, math.prod(shape)
        self.size += -(-count // LANES) * LANES
        return Cells(np.arange(first, first + count).reshape(shape))


def is_run(addresses: np.ndarray) -> bool:
    """Whether they follow one another without a gap."""
    return bool((np.diff(addresses.ravel()) == 1).all())
