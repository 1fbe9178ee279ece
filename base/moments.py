"""Running mean and variance."""

import numpy as np

from recall_rl.base.arrays import Rows
from recall_rl.base.peers import ALONE, Peers

# A value counts as constant while it varies by less than the root of the first, or than that share of its mean.
SMALLEST_VARIANCE, ROUNDING = 1e-12, 1e-7
Moments = tuple[Rows, Rows, Rows]  # the mean, variance and count


def deviation_of(mean: Rows, variance: Rows) -> Rows:
    """What a value is divided by, for arrays or tensors. One that has never varied has no scale but its own size."""
    is_constant = variance <= SMALLEST_VARIANCE + (ROUNDING * mean) ** 2
    return is_constant * abs(mean).clip(min=1) + ~is_constant * (variance + 1e-8) ** 0.5


def merge_moments(mean: Rows, variance: Rows, count: float, rows: np.ndarray, peers: Peers = ALONE) -> Moments:
    """The mean, variance and count once every worker's `rows` have been seen too. A worker may have none."""
    new = moments_of(rows, peers)
    return merged((mean, variance, count), new) if new[2] else (mean, variance, count)


def merged(old: Moments | np.ndarray, new: Moments) -> Moments:
    """Those of two sets of rows together."""
    (mean, variance, count), (new_mean, new_variance, size) = old, new
    share, shift = size / (count + size), new_mean - mean
    variance = (1 - share) * variance + share * new_variance + share * (1 - share) * shift**2
    return mean + share * shift, variance, count + size


def moments_of(rows: np.ndarray, peers: Peers = ALONE) -> Moments:
    """The mean, variance and number of all workers' rows. With no rows, zeros."""
    totals = peers.sum(np.append(rows.sum(axis=0, dtype=np.float64), len(rows)))
    size = int(totals[-1])
    mean = totals[:-1].reshape(rows.shape[1:]) / max(size, 1)
    return mean, peers.sum(np.square(np.subtract(rows, mean, dtype=np.float64)).sum(axis=0)) / max(size, 1), size
