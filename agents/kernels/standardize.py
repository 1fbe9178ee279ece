"""Observations by their running statistics, as `Encoder.forward` and `Standardizer.forward` do it."""

import math

import numpy as np

from recall_rl.agents.kernels.compile import kernel

LIMIT = 10.0


@kernel
def standardize(
    rows: np.ndarray, mean: np.ndarray, variance: np.ndarray, smallest_variance: float, rounding: float,
    deviation: np.ndarray, standard: np.ndarray,
) -> None:  # fmt: skip
    """`deviation` is room for one row."""
    limit = np.float32(LIMIT)
    for j in range(len(mean)):
        is_constant = variance[j] <= smallest_variance + (rounding * mean[j]) ** 2
        deviation[j] = max(abs(mean[j]), 1.0) if is_constant else math.sqrt(variance[j] + 1e-8)
    for row in range(len(rows)):
        for j in range(len(mean)):
            standard[row, j] = min(max((rows[row, j] - mean[j]) / deviation[j], -limit), limit)


@kernel
def standardize_by_units(values: np.ndarray, units: np.ndarray, standard: np.ndarray) -> None:
    limit = np.float32(LIMIT)
    for row in range(len(values)):
        for j in range(values.shape[1]):
            centred = np.float32(values[row, j] - units[0, j]) - units[1, j]
            standard[row, j] = min(max(centred / units[2, j], -limit), limit)
