"""Observations as they were before VecNormalize."""

import contextlib
from collections.abc import Iterator
from typing import Any

from stable_baselines3.common.vec_env import VecNormalize

from recall_rl.base.arrays import Arrays, named, unnamed


def unnormalized(normalizer: VecNormalize | None, obs: Arrays, original: Any) -> Arrays:
    """`obs` with the parts that VecNormalize changed put back. Others may have been transposed since."""
    if normalizer is None or not normalizer.norm_obs:
        return obs
    return unnamed(named(obs) | {key: named(original)[key] for key in named(normalizer.obs_rms)})


@contextlib.contextmanager
def originals(normalizer: Any) -> Iterator[list[Any]]:
    """What VecNormalize is given in a step: the batch, then each final observation, which it keeps only clipped."""
    seen: list[Any] = []
    if normalizer is None:
        yield seen
        return

    def normalize_obs(obs: Any) -> Any:
        seen.append(obs)
        return type(normalizer).normalize_obs(normalizer, obs)

    normalizer.normalize_obs = normalize_obs
    try:
        yield seen
    finally:
        del normalizer.normalize_obs
