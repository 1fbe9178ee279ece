"""The one record of a step, from the envs to a learner's store."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from recall_rl.base.arrays import Arrays, EnvValue
from recall_rl.base.protocols import Decision


class Observed(NamedTuple):
    """What a step acts on. The fields are those of a `Transition`."""

    obs: Arrays
    raw_obs: Arrays
    masks: np.ndarray | None
    active: np.ndarray


class Transition(NamedTuple):
    """One step of every env, a row each. What is `raw` is as it was before VecNormalize."""

    obs: Arrays
    raw_obs: Arrays
    starts: np.ndarray  # bool: `obs` is an episode's first
    state: np.ndarray  # before the step, and zero where an episode starts
    masks: np.ndarray | None  # None allows everything
    active: np.ndarray  # bool: the row is a real step. Any other is not learned from, counted or remembered.
    size: int  # how many rows are active
    decision: Decision
    env_actions: EnvValue
    rewards: np.ndarray
    raw_rewards: np.ndarray
    dones: np.ndarray
    truncated: np.ndarray  # done because of a time limit alone, so `final_obs` still has a value
    final_obs: Arrays  # what each action led to, before any reset
    raw_final_obs: Arrays
    infos: Sequence[dict[str, Any]]
    episodes: list[dict[str, Any]] | None  # Monitor's figures of those that ended, or None if only `infos` has them
    following: Observed  # what the next step acts on

    @property
    def terminated(self) -> np.ndarray:
        return self.dones & ~self.truncated
