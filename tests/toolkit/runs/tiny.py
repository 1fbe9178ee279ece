"""A run that takes a fraction of a second, in an env whose score says how it was built."""

from pathlib import Path

import gymnasium as gym
import numpy as np

import recall_rl
from recall_rl.runs.files.folder import RunFolder

FOLDER = RunFolder(Path("a"))
TINY = {"core": "gru", "memory_size": 8, "memory_horizon": 8, "n_steps": 32, "batch_size": 32, "n_epochs": 1}
TINY |= {"seed": 0, "out": "a", "steps": 32, "n_envs": 1, "eval_episodes": 2, "verbose": 0}


class Pay(gym.Env):
    """Each step pays the sum of `pay`."""

    observation_space, action_space = gym.spaces.Box(0, 1, (2,)), gym.spaces.Discrete(2)

    def __init__(self, pay=1.0, length=1):
        self.pay, self.length = pay, length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.np_random.random(2, np.float32), {}

    def step(self, action):
        self.age += 1
        return self.np_random.random(2, np.float32), float(np.sum(self.pay)), self.age == self.length, False, {}


NAME = f"{__name__}:Pay"


def train(env=Pay, **settings):
    return recall_rl.train(env, **TINY | settings)


def resume(env=Pay, **settings):
    return recall_rl.train(env, **{"out": "a", "steps": 64, "resume": True, "verbose": 0} | settings)


def score():
    return FOLDER.read_summary()["score"]["mean_return"]


def contents():
    return {path: path.read_bytes() for path in FOLDER.files()}
