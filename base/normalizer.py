"""VecNormalize's treatment of observations, frozen and without SB3."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from recall_rl.base.arrays import Arrays, named, unnamed


@dataclass(frozen=True)
class Normalizer:
    means: dict[str, np.ndarray]  # by sensor key; other sensors pass unchanged
    deviations: dict[str, np.ndarray]
    limit: float

    @classmethod
    def of(cls, vec_normalize: Any) -> "Normalizer | None":
        if vec_normalize is None or not vec_normalize.norm_obs:
            return None
        statistics = named(vec_normalize.obs_rms)
        means = {key: moments.mean.copy() for key, moments in statistics.items()}
        deviations = {key: np.sqrt(moments.var + vec_normalize.epsilon) for key, moments in statistics.items()}
        return cls(means, deviations, vec_normalize.clip_obs)

    def then(self, outer: "Normalizer") -> "Normalizer":
        """The one that does this and then `outer`, which normalises the same sensors."""
        if np.isfinite(self.limit):
            raise ValueError("Observations are normalised, clipped and normalised again. Use only one normaliser.")
        means = {key: mean + outer.means[key] * self.deviations[key] for key, mean in self.means.items()}
        deviations = {key: one * outer.deviations[key] for key, one in self.deviations.items()}
        return Normalizer(means, deviations, outer.limit)

    def __call__(self, observations: Arrays) -> Arrays:
        arrays = dict(named(observations))
        for key, mean in self.means.items():
            standard = (arrays[key] - mean) / self.deviations[key]
            arrays[key] = np.clip(standard, -self.limit, self.limit).astype(np.float32)
        return unnamed(arrays)
