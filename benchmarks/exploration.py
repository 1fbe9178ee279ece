"""Exploration bonuses on sparse tasks, and what Curiosity costs in speed.

python benchmarks/exploration.py lock|doorkey|speed [--bonuses none Curiosity RND EpisodicNovelty] [--seeds 0 1 2]
"""

import argparse
import itertools
import os
import statistics
import time

os.environ.setdefault("OMP_NUM_THREADS", "1")

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

import recall_rl

BONUSES = "none", "Curiosity", "RND", "EpisodicNovelty"
TEST_SEED = 2_000


class Lock(gym.Env):
    """Only the last of `length` right choices in a row pays, and a wrong one leads back to the start.

    Random play opens it about once in 3 ** length steps.
    """

    def __init__(self, length=14):
        self.observation_space, self.action_space = spaces.Discrete(length + 1), spaces.Discrete(3)
        self.code = np.random.default_rng(0).integers(3, size=length)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.steps = 0
        return 0, {}

    def step(self, action):
        self.position = self.position + 1 if action == self.code[self.position] else 0
        self.steps += 1
        is_open = self.position == len(self.code)
        return self.position, float(is_open), is_open, self.steps == 2 * len(self.code), {}


def door_key():
    import minigrid.wrappers

    return minigrid.wrappers.ImgObsWrapper(gym.make("MiniGrid-DoorKey-8x8-v0"))


class Cells(BaseFeaturesExtractor):
    """MiniGrid's numbers are names, not amounts, so each cell's object and state become one-hot."""

    def __init__(self, observation_space, features_dim=64):
        super().__init__(observation_space, features_dim)
        self.layers = torch.nn.Sequential(torch.nn.Linear(7 * 7 * (9 + 2), features_dim), torch.nn.ReLU())

    def forward(self, observations):
        objects, _, states = observations[..., None].unbind(dim=1)
        parts = objects == torch.arange(2, 11), states == torch.arange(1, 3)  # unseen and empty cells are all zero
        return self.layers(torch.cat(parts, dim=3).flatten(1).float())


# For each task: the env, the budget, the steps between tests, and the arguments of `make` and of each bonus.
PPO = {
    "core": "gru",
    "n_epochs": 4,
    "ent_coef": 0.01,
    "normalize_advantage": True,
    "vf_coef": 0.5,
    "novelty_bonus": 0.0,
}
POLICY = {"activation_fn": torch.nn.Tanh, "shared_lstm": False, "previous_action": False}
TASKS = {
    "lock": (
        Lock, 30_000, 1_024,
        PPO | {"n_envs": 8, "n_steps": 32, "batch_size": 64, "learning_rate": 2e-3, "gamma": 0.95, "gae_lambda": 0.9,
               "normalize_reward": True, "memory_size": 32, "memory_horizon": 16,
               "policy_kwargs": POLICY | {"net_arch": [32]}},
        {"learning_rate": 3e-3, "hidden_size": 64},
    ),
    "doorkey": (
        door_key, 500_000, 4_096,
        PPO | {"n_envs": 16, "n_steps": 256, "batch_size": 256, "learning_rate": 1e-3, "gamma": 0.99,
               "gae_lambda": 0.95, "normalize_reward": False, "memory_size": 64, "memory_horizon": 2,
               "sequence_length": 16, "ent_coef": 0.02,
               "policy_kwargs": POLICY | {"net_arch": [64], "features_extractor_class": Cells,
                                          "normalize_images": False}},
        {"strength": 0.05, "gamma": 0.95, "hidden_size": 64},
    ),
}  # fmt: skip


def measure(model, make_env, episodes):
    return recall_rl.evaluate(model, make_vec_env(make_env, 10, seed=TEST_SEED), episodes)[0]


def explore(task, bonus, seed, budget=None):
    """The step at which deterministic actions first scored above 0.9 over 100 episodes, or None; and the last score."""
    make_env, steps, interval, settings, options = TASKS[task]
    providers = [] if bonus == "none" else [getattr(recall_rl, bonus)(**options)]
    model = recall_rl.make(make_env, seed=seed, reward_providers=providers, **settings)
    while model.num_timesteps + interval <= (budget or steps):
        model.learn(interval, reset_num_timesteps=False)
        is_promising = np.mean([episode["r"] for episode in model.ep_info_buffer] or 0) > 0.8
        if is_promising and (score := measure(model, make_env, 100)) > 0.9:
            return model.num_timesteps, score
    return None, measure(model, make_env, 100)


def steps_per_second(bonus, seed):
    """On the zoo workload of speed.py, by CPU time."""
    import popgym  # noqa: F401

    model = recall_rl.RecurrentPPO(
        "MlpLstmPolicy", make_vec_env("popgym-PositionOnlyCartPoleEasy-v0", 8), n_steps=32, batch_size=256, n_epochs=20,
        policy_kwargs={"lstm_hidden_size": 64, "net_arch": [64]}, seed=seed, device="cpu",
        reward_providers=[] if bonus == "none" else [getattr(recall_rl, bonus)()],
    )  # fmt: skip
    model.learn(1)
    start = time.process_time()
    return model.learn(4096).num_timesteps / (time.process_time() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=[*TASKS, "speed"])
    parser.add_argument("--bonuses", nargs="+", default=BONUSES, choices=BONUSES)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
    parser.add_argument("--budget", type=int, help="env steps, instead of the task's")
    options = parser.parse_args()
    if options.task == "speed":
        rounds = [[steps_per_second(bonus, seed) for bonus in BONUSES] for seed in options.seeds]
        speeds = list(map(statistics.median, zip(*rounds, strict=True)))
        print("| Bonus | Steps/s | Share |\n|---|---|---|")
        for bonus, speed in zip(BONUSES, speeds, strict=True):
            print(f"| {bonus} | {speed:,.0f} | {speed / speeds[0]:.0%} |")
        return
    print("| Bonus | Seed | Solved at step | Return | CPU seconds |\n|---|---|---|---|---|")
    for bonus, seed in itertools.product(options.bonuses, options.seeds):
        start = time.process_time()
        step, score = explore(options.task, bonus, seed, options.budget)
        print(f"| {bonus} | {seed} | {step or 'never'} | {score:.3f} | {time.process_time() - start:.0f} |", flush=True)


if __name__ == "__main__":
    main()
