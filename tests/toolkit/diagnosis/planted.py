"""Small envs with a fault that an argument turns on."""

import gymnasium as gym
import numpy as np


class Sign(gym.Env):
    """Each step shows ±1, and pays for naming the one that it showed `delay` steps ago. Beside it is noise."""

    action_space = gym.spaces.Discrete(2)
    waited = 0.0  # the `seconds` of all steps so far, which the tests add to the clock

    def __init__(self, delay=0, length=8, pay=1.0, scale=1.0, bound=np.inf, shows="sign", seconds=0.0):
        self.observation_space = gym.spaces.Box(-bound, bound, (2,))
        self.delay, self.length, self.pay, self.scale = delay, length, pay, scale
        self.shows, self.seconds = shows, seconds

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.signs = []
        return self.observe(), {}

    def observe(self):
        sign, other, noise = (2 * self.np_random.integers(2, size=3) - 1).tolist()
        self.signs.append(sign)
        values = {"sign": [sign, noise], "noise": [other, noise], "half": [0, noise], "nothing": [0, 0]}
        values["blurred"] = [sign + other, noise]  # says nothing half of the time, so no run looks solved
        return self.scale * np.float32(values[self.shows])

    def step(self, action):
        Sign.waited += self.seconds
        age = len(self.signs)
        reward = self.pay * (2 * action - 1) * self.signs[-1 - self.delay] if age > self.delay else 0.0
        return self.observe(), float(reward), age == self.length, False, {}


class Bait(Sign):
    """The third action always pays 0.5, and naming the sign pays 1."""

    action_space = gym.spaces.Discrete(3)

    def step(self, action):
        obs, reward, *rest = super().step(min(action, 1))
        return obs, 0.5 if action == 2 else reward, *rest


class Dice(Sign):
    """The reward is chance."""

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, self.np_random.normal(), *rest


class Weather(Sign):
    """The second value is fixed for an episode, and is paid at every step whatever the agent does."""

    def observe(self):
        obs = super().observe()
        if len(self.signs) == 1:
            self.weather = obs[1]
        return np.float32([obs[0], self.weather])

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward + 3 * self.weather, *rest


class Trap(Sign):
    """The third action ends the episode at a cost, which is less than that of playing on. It is no success."""

    action_space = gym.spaces.Discrete(3)

    def step(self, action):
        obs, reward, done, *_ = super().step(min(action, 1))
        return obs, -1.0 if action == 2 else reward - 3, done or action == 2, False, {"is_success": done}


class Pedals(Sign):
    """Only a change of action pays, and the observation does not show the last one: without memory, chance is best.

    The third action costs, so that there is something to learn.
    """

    action_space = gym.spaces.Discrete(3)
    last = 0

    def step(self, action):
        obs, _, *rest = super().step(0)
        reward, self.last = -2.0 if action == 2 else float(action != self.last), action
        return obs, reward, *rest

    def observe(self):
        super().observe()
        return np.float32([len(self.signs) == 1, len(self.signs) > 1])
