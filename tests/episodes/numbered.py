"""Episodes and envs whose every value says where it came from: 1000 × episode number + step + 1."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from recall_rl.base.arrays import named


def episode(number, length, parts=False, masks=False, extras=False):
    """Arguments for `add_episode`. Even numbers terminate and odd ones are truncated."""
    code = 1000 * number + np.arange(length + 1) + 1
    last = np.arange(length) == length - 1
    obs, actions = np.stack([code, -code], axis=1).astype(np.float32), code[:-1].astype(np.int32)
    if parts:
        obs = {"state": obs, "arm/camera": np.tile((code % 251).astype(np.uint8)[:, None, None, None], (1, 4, 5, 3))}
        actions = {"discrete": actions, "continuous": actions[:, None] / 2}
    return {
        "obs": obs,
        "actions": actions,
        "rewards": code[:-1].astype(np.float32) / 4,
        "terminated": last & (number % 2 == 0),
        "truncated": last & (number % 2 == 1),
        "action_masks": code[:, None] % 3 != np.arange(3) if masks else None,
        "extras": {"value": code[:-1] / 8, "pose": np.stack([code[1:]] * 3, axis=1)} if extras else None,
    }


def assert_same(actual, expected):
    """Equal in structure, shape, dtype and value."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_same(actual[key], expected[key])
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def codes(obs):
    """The numbers in observations of either form, as integers."""
    parts = named(obs)
    return np.asarray(parts.get("state", parts.get("")))[..., 0].round().astype(int)


class NumberedEnv(gym.Env):
    """Even episodes terminate after 3 steps; odd ones are truncated after 5. The reward is the next observation."""

    def __init__(self, first=0, parts=False):
        self.number, self.parts = first - 1, parts
        state = spaces.Box(0, np.inf, (1,), np.float32)
        self.observation_space = spaces.Dict({"state": state, "step": spaces.Discrete(6)}) if parts else state
        self.action_space = spaces.Box(-2, 2, (2,), np.float32)

    def reset(self, *, seed=None, options=None):
        self.number, self.steps = self.number + 1, 0
        return self._observe(), {}

    def step(self, action):
        self.steps += 1
        obs = self._observe()
        return obs, float(codes(obs)), self.steps == 3 and self.number % 2 == 0, self.steps == 5, {}

    def _observe(self):
        state = np.float32([1000 * self.number + self.steps + 1])
        return {"state": state, "step": self.steps} if self.parts else state
