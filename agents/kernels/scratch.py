"""Working memory for kernels."""

import math

import numpy as np

CACHE_LINE = 16  # float32 values


class Scratch:
    """Named float32 arrays, aligned and uninitialised. Asking for a name again reuses its memory.

    Fresh arrays of a few megabytes would cost more in page faults than the arithmetic done in them.
    """

    def __init__(self) -> None:
        self._blocks: dict[str, np.ndarray] = {}
        self._latest: dict[str, np.ndarray] = {}

    def __call__(self, name: str, *shape: int) -> np.ndarray:
        array = self._latest.get(name)
        if array is None or array.shape != shape:
            size = math.prod(shape)
            if name not in self._blocks or len(self._blocks[name]) < size:
                block = np.empty(size + CACHE_LINE, np.float32)
                self._blocks[name] = block[-block.ctypes.data // 4 % CACHE_LINE :]
            array = self._latest[name] = self._blocks[name][:size].reshape(shape)
        return array
