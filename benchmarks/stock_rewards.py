"""Reward providers under SB3's own classes beside Recall's, with the same settings, and what a wrapped step costs.

python -m benchmarks.stock_rewards learn [--tasks lock dial] [--learners stock recall control] [--seeds 0 1]
python -m benchmarks.stock_rewards step
"""

import argparse
import itertools
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

os.environ.setdefault("OMP_NUM_THREADS", "1")

import gymnasium as gym
import numpy as np
import sb3_contrib
import stable_baselines3
from stable_baselines3.common.env_util import make_vec_env

import recall_rl
from benchmarks.exploration import Lock
from benchmarks.imitation import EXPERT_SEED, TEST_SEED, Walker, swing_up

LEARNERS = "stock", "recall", "control"
PPO = {
    "n_steps": 32, "batch_size": 128, "n_epochs": 4, "learning_rate": 3e-3, "gamma": 0.95, "gae_lambda": 0.9,
    "ent_coef": 0.01,
    "policy_kwargs": {"lstm_hidden_size": 32, "net_arch": [32], "shared_lstm": False},
}  # fmt: skip
SAC = {
    "learning_starts": 200, "batch_size": 128, "learning_rate": 3e-3, "gamma": 0.95, "tau": 0.05, "ent_coef": 0.003,
    "buffer_size": 20_000, "policy_kwargs": {"net_arch": [64]},
}  # fmt: skip


class Dial(Lock):
    """The lock with a continuous action, whose sign is the choice."""

    def __init__(self, length):
        super().__init__(length)
        self.action_space, self.code = gym.spaces.Box(-1, 1, (1,)), np.random.default_rng(0).integers(2, size=length)

    def step(self, action):
        return super().step(action[0] > 0)


def curiosity(task, seed, is_control, learning_rate=3e-3):
    """The control has no bonus."""
    return [] if is_control else [recall_rl.Curiosity(1.0, 0.95, learning_rate, hidden_size=64)]


def gail(task, seed, is_control, memory_size=None):
    """The control imitates one who walks away from the goal."""
    env = task.make_env()
    walker = Walker(env.unwrapped.discrete)
    demos = recall_rl.record(env, lambda obs: walker(-obs if is_control else obs), 20, seed=EXPERT_SEED + seed)
    return [recall_rl.GAIL(demos, 1.0, 0.95, 3e-3, memory_size=memory_size, hidden_size=32)]


class Task(NamedTuple):
    make_env: Callable
    algorithm: str
    providers: Callable
    steps: int
    interval: int | None  # between tests; None for one test at the end
    extrinsic_strength: float = 1.0


TASKS = {
    "lock": Task(partial(Lock, 12), "ppo", curiosity, 16_384, 1_024),
    "dial": Task(partial(Dial, 14), "sac", partial(curiosity, learning_rate=1e-3), 10_000, 400),
    "memory_gail": Task(partial(gym.make, "Memory1D-v0"), "ppo", partial(gail, memory_size=16), 8_192, 512, 0),
    "simple_gail": Task(partial(gym.make, "Simple1D-v0", discrete=False), "sac", gail, 4_000, 400, 0),
    "memory": Task(partial(gym.make, "Memory1D-v0"), "ppo", curiosity, 8_192, None),  # a bonus must do no harm
}


def build(name, learner, seed):
    task = TASKS[name]
    is_control, is_ppo = learner == "control", task.algorithm == "ppo"
    providers = task.providers(task, seed, is_control)
    env = make_vec_env(task.make_env, 8 if is_ppo else 4, seed=seed)
    env = recall_rl.RewardWrapper(env, providers, extrinsic_strength=task.extrinsic_strength)
    if is_ppo:
        algorithm = recall_rl.RecurrentPPO if learner == "recall" else sb3_contrib.RecurrentPPO
        return algorithm("MlpLstmPolicy", env, seed=seed, device="cpu", **PPO)
    algorithm = recall_rl.RecurrentSAC if learner == "recall" else stable_baselines3.SAC
    return algorithm("MlpPolicy", env, seed=seed, device="cpu", **SAC | ({"ent_coef": 0.02} if name == "dial" else {}))


def measure(model, task, episodes, deterministic=True):
    return recall_rl.evaluate(model, make_vec_env(task.make_env, 10, seed=TEST_SEED), episodes, deterministic)[0]


def is_solved(model, task):
    """Sampled actions count too, as half of all untrained networks solve the line tasks without them."""
    is_promising = np.mean([episode["r"] for episode in model.ep_info_buffer][-30:] or 0) > 0.5
    return is_promising and measure(model, task, 100) > 0.99 and measure(model, task, 100, False) > 0.8


def learn(name, learner, seed):
    """The step at which it was solved, or None; and the last score."""
    task, model = TASKS[name], build(name, learner, seed)
    while model.num_timesteps < task.steps:
        if is_solved(model.learn(task.interval or task.steps, reset_num_timesteps=False), task):
            return model.num_timesteps, measure(model, task, 100)
    return None, measure(model, task, 100)


def step_microseconds(providers, steps=2_048):
    """CPU time for a step of one Pendulum, with the providers' learning."""
    env, action = make_vec_env("Pendulum-v1"), np.zeros((1, 1), np.float32)
    env = recall_rl.RewardWrapper(env, providers) if providers else env
    env.reset()
    for count in 512, steps:  # the first warm up
        start = time.process_time()
        for _ in range(count):
            env.step(action)
    return (time.process_time() - start) / steps * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["learn", "step"])
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=list(TASKS))
    parser.add_argument("--learners", nargs="+", default=LEARNERS, choices=LEARNERS)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
    parser.add_argument("--csv", type=Path, default=Path(__file__).with_name("results") / "stock_rewards.csv")
    options = parser.parse_args()
    if options.part == "step":
        demos, rounds = recall_rl.record("Pendulum-v1", swing_up, 20, seed=EXPERT_SEED), []
        for _ in range(3):
            sets = [], [recall_rl.Curiosity()], [recall_rl.Curiosity(), recall_rl.GAIL(demos, memory_size=32)]
            rounds.append([step_microseconds(providers) for providers in sets])
        print("µs alone, with Curiosity, and with recurrent GAIL too:", np.median(rounds, axis=0).round())
        return
    if not options.csv.exists():
        options.csv.write_text("task,learner,seed,solved_at,score,seconds\n")
    done = options.csv.read_text()
    for name, seed, learner in itertools.product(options.tasks, options.seeds, options.learners):
        if f"\n{name},{learner},{seed}," not in done:
            start = time.process_time()
            step, score = learn(name, learner, seed)
            row = f"{name},{learner},{seed},{step or ''},{score:.3f},{time.process_time() - start:.0f}"
            print(row, flush=True)
            with options.csv.open("a") as file:
                print(row, file=file)


if __name__ == "__main__":
    main()
