"""Working memory for kernels."""

import math

import numpy as np

CACHE_LINE = 16  # float32 values


class Scratch:
    """Named float32 arrays, aligned, and zero at first. A name with rows of the same shape reuses its memory.

    Fresh arrays of a few megabytes would cost more in page faults than the arithmetic done in them. What pads a panel
    is multiplied too, and stray subnormal numbers there would make that many times slower.
    """

    def __init__(self) -> None:
        self._blocks: dict[tuple[object, ...], np.ndarray] = {}

    def __call__(self, name: str, rows: int, *shape: int) -> np.ndarray:
        block = self._blocks.get(key := (name, shape))
        if block is None or len(block) < rows:
            size = rows * math.prod(shape)
            flat = np.zeros(size + CACHE_LINE, np.float32)
            block = self._blocks[key] = flat[-flat.ctypes.data // 4 % CACHE_LINE :][:size].reshape(rows, *shape)
        return block if len(block) == rows else block[:rows]
