"""GAIL alone, with no task reward and no cloning, from 20 expert episodes.

python benchmarks/imitation.py [--tasks Simple1D-v0 Memory1D-v0 Pendulum-v1] [--algos ppo sac] [--seeds 0 1 2]
"""

import argparse
import functools
import itertools
import os
import time

os.environ.setdefault("OMP_NUM_THREADS", "1")

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.env_util import make_vec_env

import recall_rl

EXPERT_SEED, TEST_SEED = 1_000, 2_000
LINES = "Simple1D-v0", "Memory1D-v0"
# For each task and algorithm: the budget, the steps between tests, and the arguments of `make` and of GAIL.
LINE_GAIL = {"learning_rate": 3e-3, "gamma": 0.9, "hidden_size": 32}
PENDULUM_GAIL = {"learning_rate": 1e-3, "gamma": 0.95, "hidden_size": 64}
PENDULUM_PPO = {
    "core": "lstm", "memory_size": 32, "memory_horizon": 8, "n_envs": 8, "n_steps": 128, "batch_size": 128,
    "n_epochs": 8, "gamma": 0.95, "gae_lambda": 0.9, "learning_rate": 1e-3, "vf_coef": 0.5,
    "policy_kwargs": {"net_arch": [64], "activation_fn": torch.nn.Tanh, "shared_lstm": False, "previous_action": False},
}  # fmt: skip
SETTINGS = {
    ("Simple1D-v0", "ppo"): (20_000, 512, {}, LINE_GAIL),
    ("Memory1D-v0", "ppo"): (20_000, 512, {}, LINE_GAIL | {"memory_size": 16}),
    ("Simple1D-v0", "sac"): (20_000, 250, {}, LINE_GAIL),
    ("Memory1D-v0", "sac"): (20_000, 250, {}, LINE_GAIL | {"memory_size": 16}),
    ("Pendulum-v1", "ppo"): (200_000, 8_192, PENDULUM_PPO, PENDULUM_GAIL),
    ("Pendulum-v1", "sac"): (20_000, 1_000, {"core": "none"}, PENDULUM_GAIL | {"gamma": 0.97}),
}


class Walker:
    """Walks towards the last goal that it saw."""

    def __init__(self, discrete=True):
        self.discrete, self.goal = discrete, 0

    def __call__(self, obs):
        self.goal = obs[0] or self.goal
        return int(self.goal > 0) if self.discrete else [self.goal]


def swing_up(obs):
    """Pump energy until the pendulum nears the top, and then hold it there."""
    cosine, sine, speed = obs
    if cosine > 0.85:
        return [np.clip(-10 * np.arctan2(sine, cosine) - 2 * speed, -2, 2)]
    energy = speed**2 / 2 + 15 * (cosine - 1)
    return [np.clip(-energy * (speed if abs(speed) > 0.1 else 0.1), -2, 2)]


def means(buffer):
    """Return and length."""
    return np.mean([(episode.rewards.sum(), episode.length) for episode in buffer.episodes.values()], axis=0)


def measure(model, task, env_kwargs, episodes, deterministic=True):
    env = make_vec_env(task, 10, seed=TEST_SEED, env_kwargs=env_kwargs)
    return np.mean(recall_rl.evaluate(model, env, episodes, deterministic, return_episode_rewards=True), axis=1)


def walks_like_the_expert(model, task, env_kwargs, expert_length):
    """Sampled actions are tested too, as half of all untrained networks score full marks without them."""
    if measure(model, task, env_kwargs, 10, deterministic=False)[0] <= 0.8:
        return False
    score, length = measure(model, task, env_kwargs, 100)
    return score > 0.99 and length <= 1.2 * expert_length and measure(model, task, env_kwargs, 100, False)[0] > 0.8


def imitate(task, algo, seed, env_kwargs=None, budget=None, gail=None, **overrides):
    """The step at which the task was solved, or None; and the last test's return and length."""
    env_kwargs = env_kwargs or {}
    steps, interval, settings, options = SETTINGS[task, algo]
    expert = Walker(**env_kwargs) if task in LINES else swing_up
    demos = recall_rl.record(gym.make(task, **env_kwargs), expert, 20, seed=EXPERT_SEED + seed)
    providers = [recall_rl.GAIL(demos, **options | (gail or {}))]
    model = recall_rl.make(
        task, algo, seed=seed, env_kwargs=env_kwargs, reward_providers=providers, extrinsic_strength=0,
        **settings | overrides,
    )  # fmt: skip

    def is_solved():
        if task in LINES:
            return walks_like_the_expert(model, task, env_kwargs, means(demos)[1])
        is_promising = progress(np.mean([one["r"] for one in model.ep_info_buffer or ()][-3:] or -2000)) > 0.7
        return is_promising and progress(measure(model, task, {}, 100)[0]) >= 0.9

    assert not is_solved(), "the untrained model must fail"
    while model.num_timesteps + interval <= (budget or steps):
        model.learn(interval, reset_num_timesteps=False)
        if is_solved():
            return model.num_timesteps, *measure(model, task, env_kwargs, 100)
    return None, *measure(model, task, env_kwargs, 100)


@functools.cache
def pendulum_range():
    """The returns of random actions and of the expert, on the test's episodes."""
    env, rng = make_vec_env("Pendulum-v1", 10), np.random.default_rng(0)
    actors = lambda obs: rng.uniform(-2, 2, 1), swing_up
    return [means(recall_rl.record(env, actor, 100, seed=TEST_SEED))[0] for actor in actors]


def progress(score):
    random, expert = pendulum_range()
    return (score - random) / (expert - random)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", default=[*LINES, "Pendulum-v1"], choices=[*LINES, "Pendulum-v1"])
    parser.add_argument("--algos", nargs="+", default=["ppo", "sac"], choices=["ppo", "sac"])
    parser.add_argument("--seeds", nargs="+", type=int, default=range(10))
    parser.add_argument("--continuous", action="store_true", help="continuous actions on the two line tasks")
    parser.add_argument("--control", action="store_true", help="give GAIL no strength")
    options = parser.parse_args()
    print("| Task | Algorithm | Seed | Solved at step | Return | Length | CPU seconds |\n|---|---|---|---|---|---|---|")
    for task, algo, seed in itertools.product(options.tasks, options.algos, options.seeds):
        start, env_kwargs = time.process_time(), {"discrete": False} if options.continuous and task in LINES else {}
        step, score, length = imitate(task, algo, seed, env_kwargs, gail={"strength": 0} if options.control else None)
        share = "" if task in LINES else f" ({progress(score):.0%})"
        figures = f"{score:.3f}{share} | {length:.1f} | {time.process_time() - start:.0f}"
        print(f"| {task} | {algo} | {seed} | {step or 'never'} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
