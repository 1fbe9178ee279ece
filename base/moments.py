"""Running mean and variance."""

from typing import Any

import numpy as np


def merge_moments(mean: Any, variance: Any, count: float, rows: np.ndarray) -> tuple[Any, Any, float]:
    """The mean, variance and count once `rows` have been seen too."""
    total = count + len(rows)
    share, shift = len(rows) / total, rows.mean(axis=0, dtype=np.float64) - mean
    merged = (1 - share) * variance + share * rows.var(axis=0, dtype=np.float64) + share * (1 - share) * shift**2
    return mean + share * shift, merged, total
