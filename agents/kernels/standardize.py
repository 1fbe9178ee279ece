"""Observations by their running statistics, as `Encoder.forward` does it."""

import math

import numpy as np

from recall_rl.agents.kernels.compile import kernel

NORMALIZED_LIMIT = 10.0


@kernel
def standardize(
    rows: np.ndarray, mean: np.ndarray, variance: np.ndarray, smallest_variance: float, rounding: float,
    deviation: np.ndarray, standard: np.ndarray,
) -> None:  # fmt: skip
    """`deviation` is room for one row."""
    limit = np.float32(NORMALIZED_LIMIT)
    for j in range(len(mean)):
        is_constant = variance[j] <= smallest_variance + (rounding * mean[j]) ** 2
        deviation[j] = max(abs(mean[j]), 1.0) if is_constant else math.sqrt(variance[j] + 1e-8)
    for row in range(len(rows)):
        for j in range(len(mean)):
            standard[row, j] = min(max((rows[row, j] - mean[j]) / deviation[j], -limit), limit)
