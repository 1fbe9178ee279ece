"""How sure a score over seeds is. All intervals are at 95%."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

RESAMPLES = 10_000


class Estimate(NamedTuple):
    value: float
    low: float | None = None  # None with only one seed
    high: float | None = None


def half_interval(values: np.ndarray) -> np.ndarray:
    """Half the width of Student's interval for the mean along axis 0. Needs two rows."""
    from scipy import stats  # slow to import

    return stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)


def interquartile_mean(scores: Sequence[float], baseline: Sequence[float] | None = None) -> Estimate:
    """The mean of the middle half, less that of `baseline`, with a percentile bootstrap that always draws the same."""
    from scipy import stats

    def statistic(*samples: np.ndarray, axis: int = -1) -> np.ndarray:
        own, *others = (stats.trim_mean(sample, 0.25, axis) for sample in samples)
        return own - sum(others)

    samples = [np.array(sample) for sample in (scores, baseline) if sample is not None]
    if min(map(len, samples)) < 2:
        return Estimate(float(statistic(*samples)))
    rng = np.random.default_rng(0)
    result = stats.bootstrap(samples, statistic, n_resamples=RESAMPLES, batch=1000, method="percentile", rng=rng)
    return Estimate(float(statistic(*samples)), *map(float, result.confidence_interval))
