"""Episodes are reported in the task's own reward, which a wrapper that only helps learning hides."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import vector
from stable_baselines3.common.atari_wrappers import ClipRewardEnv

# Any other wrapper that changes the reward defines the task. The vector RecordEpisodeStatistics marks where the task
# ends, but its own figures are wrong unless envs reset on the next step.
_FOR_LEARNING = gym.wrappers.NormalizeReward, gym.wrappers.ClipReward, ClipRewardEnv
_FOR_VECTORS = vector.NormalizeReward, vector.ClipReward, vector.RecordEpisodeStatistics


class TaskRewards(gym.Wrapper[Any, Any, Any, Any]):
    """Adds up what passes through, as a wrapper further out may repeat an action."""

    _total = 0.0

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self._total += float(result[1])
        return result

    def take(self) -> float:
        total, self._total = self._total, 0.0
        return total


class VectorTaskRewards(gym.vector.VectorWrapper):
    latest: np.ndarray

    def step(self, actions: Any) -> Any:
        result = self.env.step(actions)
        self.latest = np.array(result[1], np.float64)
        return result


def tap_task_rewards(env: Any) -> Any:
    """Puts one of the above under the innermost such wrapper, and returns it. None if there is no such wrapper."""
    innermost = None
    while isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        innermost, env = env if isinstance(env, (*_FOR_LEARNING, *_FOR_VECTORS)) else innermost, env.env
    if innermost is None:
        return None
    kind: Any = TaskRewards if isinstance(innermost, gym.Wrapper) else VectorTaskRewards
    if not isinstance(innermost.env, kind):
        innermost.env = kind(innermost.env)
    return innermost.env
