"""Envs, spaces and a core that several test modules share."""

from copy import deepcopy

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

import recall_rl
from recall_rl import Core


class Trace(Core):
    """A user's core: a fading sum."""

    def __init__(self, input_size, memory_size, memory_horizon):
        super().__init__(input_size, memory_size, memory_horizon)
        self.state_size = memory_size
        self.write = torch.nn.Linear(input_size, memory_size)

    def forward(self, inputs, state, starts):
        outputs = []
        for step, start in zip(self.write(inputs), starts, strict=True):
            state = 0.9 * state.masked_fill(start[:, None], 0) + step
            outputs.append(state.tanh())
        return torch.stack(outputs), state


class Anything(gym.Env):
    """Random observations and rewards for any spaces. Episodes end both ways, and it insists on valid actions."""

    def __init__(self, observation_space=None, action_space=None, limit=9, end_chance=0.15):
        self.observation_space = deepcopy(spaces.Box(-1, 1, (3,)) if observation_space is None else observation_space)
        self.action_space = deepcopy(spaces.Discrete(3) if action_space is None else action_space)
        self.limit, self.end_chance = limit, end_chance
        self.actions = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        is_box = isinstance(self.action_space, spaces.Box)
        assert self.action_space.contains(np.asarray(action) if is_box else action), action
        self.actions.append(action)
        self.steps += 1
        ends = self.np_random.random() < self.end_chance
        return self.observation_space.sample(), self.np_random.normal(), ends, self.steps >= self.limit, {}


class Counter(gym.Env):
    """Counts to `last` in one array, which it hands out every time."""

    observation_space, action_space = spaces.Box(0, 9, (1,)), spaces.Discrete(2)

    def __init__(self, last=3):
        self.last, self.obs = last, np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        self.obs[:] = 0
        return self.obs, {}

    def step(self, action):
        self.obs += 1
        return self.obs, 1.0, False, bool(self.obs[0] == self.last), {}


class Gates(gym.Env):
    """The mask changes at every step, and a forbidden action raises. The allowed one nearest the cue pays.

    `source` is where the mask is offered: "method", "info" or "observation".
    """

    def __init__(self, source="method", action_space=None, length=4):
        self.source, self.length = source, length
        self.action_space = spaces.Discrete(4) if action_space is None else action_space
        self.first = np.reshape(getattr(self.action_space, "start", 0), -1)
        if isinstance(self.action_space, spaces.MultiBinary):
            self.branches = [2] * self.action_space.n
        else:
            self.branches = np.reshape(getattr(self.action_space, "nvec", getattr(self.action_space, "n", 0)), -1)
        self.observation_space = spaces.Box(-1, 1, (1,))
        if source == "observation":
            self.observation_space = spaces.Dict(
                cue=self.observation_space, action_mask=spaces.MultiBinary(int(sum(self.branches)))
            )
        if source == "method":
            self.action_masks = lambda: self.masks

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.cue = 0, self.np_random.choice([-1, 1])
        return self._observe()

    def step(self, action):
        choices = np.reshape(action, -1) - self.first
        assert all(mask[choice] for mask, choice in zip(self.masks, choices, strict=True)), (
            "a forbidden action was taken"
        )
        best = np.flatnonzero(self.masks[0])[0 if self.cue < 0 else -1]
        self.steps += 1
        observation, info = self._observe()
        return observation, float(choices[0] == best) / self.length, self.steps == self.length, False, info

    def _observe(self):
        self.masks = [self.np_random.permutation(size) < max(1, size // 2) for size in self.branches]
        cue, flat = (
            np.array([self.cue if self.steps == 0 else 0], np.float32),
            np.concatenate(self.masks).astype(np.int8),
        )
        if self.source == "observation":
            return {"cue": cue, "action_mask": flat}, {}
        return cue, {"action_mask": flat} if self.source == "info" else {}


OBSERVATION_SPACES = {
    "scalar box": spaces.Box(-1, 1, ()),
    "float64 matrix": spaces.Box(-1, 1, (2, 3), np.float64),
    "integer box": spaces.Box(-5, 5, (3,), np.int32),
    "bool box": spaces.Box(0, 1, (2,), np.bool_),
    "small image": spaces.Box(0, 255, (20, 20, 3), np.uint8),
    "tiny image": spaces.Box(0, 255, (7, 7, 3), np.uint8),
    "deep grid": spaces.Box(0, 255, (9, 9, 12), np.uint8),
    "float image": spaces.Box(0, 1, (1, 10, 12)),
    "discrete": spaces.Discrete(4),
    "discrete from 5": spaces.Discrete(3, start=5),
    "multidiscrete": spaces.MultiDiscrete([2, 3]),
    "multidiscrete matrix": spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[-1, 0], [3, 0]]),
    "multibinary": spaces.MultiBinary((2, 2)),
    "dict": spaces.Dict(a=spaces.MultiDiscrete([2, 3]), b=spaces.Box(-1, 1, (2,))),
    "tuple": spaces.Tuple([spaces.Discrete(2), spaces.Box(-1, 1, (2,))]),
    "nested": spaces.Dict(
        arm=spaces.Tuple([spaces.Discrete(2, start=-1), spaces.Dict(x=spaces.Box(-1, 1, ()))]),
        eye=spaces.Box(0, 255, (12, 12, 1), np.uint8),
    ),
}
ACTION_SPACES = {
    "box": spaces.Box(np.float32([-2, 3]), np.float32([0, 7])),
    "scalar box": spaces.Box(-1, 1, ()),
    "float64 matrix": spaces.Box(-0.1, 0.1, (2, 2), np.float64),
    "integer box": spaces.Box(0, 5, (2,), np.int64),
    "pinned box": spaces.Box(np.float32([1, -1]), np.float32([1, 1])),
    "discrete": spaces.Discrete(3),
    "discrete from 5": spaces.Discrete(3, start=5),
    "multidiscrete": spaces.MultiDiscrete([2, 3], start=[-4, 1]),
    "multidiscrete matrix": spaces.MultiDiscrete([[2, 3], [4, 2]]),
    "multibinary": spaces.MultiBinary(3),
    "multibinary matrix": spaces.MultiBinary((2, 2)),
    "hybrid tuple": spaces.Tuple([spaces.Discrete(3, start=1), spaces.Box(2, 4, (2,)), spaces.MultiBinary(2)]),
    "hybrid nested": spaces.Dict(a=spaces.Tuple([spaces.Box(-1, 1, ()), spaces.Discrete(2)]), b=spaces.Box(0, 1, (1,))),
    "dict of choices": spaces.Dict(a=spaces.Discrete(2), b=spaces.MultiDiscrete([3, 2])),
    "tuple of boxes": spaces.Tuple([spaces.Box(-1, 0, (1,)), spaces.Box(5, 6, (2,))]),
}


def quick_model(algo, env, policy="MemoryPolicy", policy_kwargs=None, **settings):
    """Small, and updated within 32 steps."""
    options = ({"memory_size": 8} if policy == "MemoryPolicy" else {}) | {"net_arch": [8]} | (policy_kwargs or {})
    common = {"batch_size": 8, "seed": 0, "device": "cpu", "policy_kwargs": options}
    if algo == "ppo":
        return recall_rl.RecurrentPPO(policy, env, **common | {"n_steps": 16, "n_epochs": 1} | settings)
    return recall_rl.RecurrentSAC(policy, env, **common | {"learning_starts": 12, "train_freq": 4} | settings)
