"""Show the agent its last reward."""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces

KEY = "previous_reward"


class PreviousReward(gym.Wrapper[Any, Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Add the last step's reward, 0 after a reset, to the observation.

    A one-axis float Box grows by one value and a Dict gains the key "previous_reward".
    Any other observation becomes {"observation": ..., "previous_reward": ...}.
    """

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        if not isinstance(env, gym.Env):
            raise TypeError(f"PreviousReward wraps one Gymnasium env, not a {type(env).__name__}: wrap each env first")
        gym.utils.RecordConstructorArgs.__init__(self)
        gym.Wrapper.__init__(self, env)
        space = env.observation_space
        self._appends = False
        self._was_dict = isinstance(space, spaces.Dict)
        if isinstance(space, spaces.Box) and len(space.shape) == 1 and space.low.dtype.kind == "f":
            self._appends = True
            dtype = space.low.dtype.type
            low, high = np.append(space.low, dtype(-np.inf)), np.append(space.high, dtype(np.inf))
            self.observation_space = spaces.Box(low, high, dtype=dtype)
            return
        parts = space.spaces if isinstance(space, spaces.Dict) else {"observation": space}
        if KEY in parts:
            raise ValueError(f"The observation has a {KEY!r} key already")
        self.observation_space = spaces.Dict([*parts.items(), (KEY, spaces.Box(-np.inf, np.inf, (1,), np.float32))])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return self._join(observation, 0.0), info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._join(observation, float(reward)), reward, terminated, truncated, info

    def _join(self, observation: Any, reward: float) -> Any:
        if self._appends:
            return np.append(observation, reward).astype(self.observation_space.dtype)
        parts = observation if self._was_dict else {"observation": observation}
        return {**parts, KEY: np.array([reward], np.float32)}
