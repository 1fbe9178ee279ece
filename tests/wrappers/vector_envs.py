"""Small vector envs in each autoreset mode."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space

each_mode = pytest.mark.parametrize("mode", list(AutoresetMode), ids=lambda mode: mode.value)


def sync(factory, n, mode):
    return SyncVectorEnv([factory] * n, autoreset_mode=mode)


class Clock(gym.Env):
    """Shows [episode, step] and pays the step's number. Even episodes time out, and odd ones end."""

    observation_space, action_space = spaces.Box(0, np.inf, (2,)), spaces.Discrete(2)

    def __init__(self, length=3):
        self.length, self.episode, self.steps, self.real_steps = length, -1, 0, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.steps = self.episode + 1, 0
        return np.float32([self.episode, 0]), {"began": self.episode}

    def step(self, action):
        self.steps, self.real_steps = self.steps + 1, self.real_steps + 1
        ends, is_odd = self.steps == self.length, self.episode % 2 == 1
        info = {"step": self.steps} | ({"is_success": is_odd} if ends else {})
        return np.float32([self.episode, self.steps]), float(self.steps), ends and is_odd, ends, info


class Clocks(VectorEnv):
    """`Clock` in NumPy, with lengths 2, 3 and so on. It writes everything into the same arrays at every step."""

    single_observation_space, single_action_space = Clock.observation_space, Clock.action_space

    def __init__(self, n, mode):
        self.num_envs, self.metadata, self.mode = n, {"autoreset_mode": mode}, mode
        self.observation_space = batch_space(self.single_observation_space, n)
        self.action_space = batch_space(self.single_action_space, n)
        self.length, self.obs, self.rewards = np.arange(n) + 2, np.float32([[-1, 0]] * n), np.zeros(n)
        self.ended, self.steps = np.zeros(n, bool), np.zeros(n, int)

    def reset(self, *, seed=None, options=None):
        return self.obs, self._restart((options or {}).get("reset_mask", np.ones(self.num_envs, bool)))

    def step(self, actions):
        assert self.action_space.contains(actions)
        idle = self.ended.copy()
        assert self.mode is AutoresetMode.NEXT_STEP or not idle.any()
        self.obs[:, 1] += 1
        self.rewards[:] = self.steps[:] = self.obs[:, 1]
        infos = {"step": self.steps, "_step": ~idle} | self._restart(idle)
        self.ended[:] = ends = self.obs[:, 1] == self.length
        is_odd = self.obs[:, 0] % 2 == 1
        infos |= {"is_success": is_odd, "_is_success": ends}
        if self.mode is AutoresetMode.SAME_STEP and ends.any():
            final = {"final_obs": self.obs.copy(), "_final_obs": ends, "final_info": infos, "_final_info": ends}
            infos = final | {"step": self.steps, "_step": ~ends} | self._restart(ends)
        return self.obs, self.rewards, ends & is_odd, ends, infos

    def _restart(self, rows):
        self.obs[rows, 0] += 1
        self.obs[rows, 1], self.ended[rows] = 0, False
        return {"began": self.obs[:, 0].astype(int), "_began": rows}
