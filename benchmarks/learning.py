"""How many env steps the default needs, on seeds that played no part in tuning them.

A task is solved at the first check where 100 fresh episodes with deterministic actions average above its threshold.
An untrained network can pass that by luck on the line tasks, so there sampled actions must average above 0.8 too.
Repeating the last action would solve them, so the memory does not see that.

python benchmarks/learning.py line | popgym | line-sac | pendulum [--seeds 0 1 2]
"""

import argparse
import json
import os
import statistics
import time

os.environ["OMP_NUM_THREADS"] = "1"

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback

import recall_rl
from recall_rl.builder import env_factory
from recall_rl.wrappers.vectorize import SerialVecEnv, monitored

gym.register(
    "PendulumNoVelocity-v1",
    lambda: gym.wrappers.TransformObservation(
        gym.make("Pendulum-v1").unwrapped, lambda obs: obs[:2], gym.spaces.Box(-1, 1, (2,))
    ),
    max_episode_steps=200,
)


def score(model, task, env_kwargs, deterministic=True, episodes=100):
    """The mean return on episodes that training never saw. It leaves training's random numbers alone."""
    factory = env_factory(task, env_kwargs)
    env = SerialVecEnv([lambda: monitored(factory())] * episodes)
    env.seed(1_000_000)
    with torch.random.fork_rng([]):
        return recall_rl.evaluate(model, env, episodes, deterministic)[0]


class Checks(BaseCallback):
    """Scores the model between updates, every `every` steps, off the clock."""

    def __init__(self, task, env_kwargs, threshold, every, stop):
        super().__init__()
        self.task, self.threshold, self.every, self.stop = (task, env_kwargs), threshold, every, stop
        self.next_check, self.solved_at, self.seconds_to_solve, self.seconds = every, None, None, 0.0

    def passes(self):
        self.score = score(self.model, *self.task)
        is_line = self.task[0].endswith("1D-v0")
        return self.score > self.threshold and (not is_line or score(self.model, *self.task, False) > 0.8)

    def _on_training_start(self):
        self.clock = time.process_time()

    def _on_rollout_start(self):
        if self.model.num_timesteps >= self.next_check and self.solved_at is None:
            self.next_check += self.every
            self.check()

    def _on_training_end(self):
        if self.solved_at is None or not self.stop:
            self.check()

    def check(self):
        self.seconds += time.process_time() - self.clock
        self.passed = self.passes()
        if self.passed and self.solved_at is None:
            self.solved_at, self.seconds_to_solve = self.model.num_timesteps, self.seconds
        self.clock = time.process_time()

    def _on_step(self):
        return not (self.stop and self.solved_at)


def report(label, runs):
    solved = [run for run in runs if run.solved_at is not None]
    steps = [run.solved_at for run in solved] or [np.nan]
    print(
        f"| {label} | {len(solved)} of {len(runs)} | {statistics.median(steps):,.0f} | {max(steps):,.0f} "
        f"| {statistics.median([run.seconds_to_solve for run in solved] or [np.nan]):.1f} "
        f"| {sum(run.passed for run in runs)} of {len(runs)} | {min(run.score for run in runs):.3f} |",
        flush=True,
    )


def run_row(label, seeds, task, budget, threshold, every, stop, algo="ppo", env_kwargs=None, **settings):
    runs = []
    for seed in seeds:
        unaided = {"policy_kwargs": {"previous_action": False}} if task.endswith("1D-v0") else {}
        runs.append(Checks(task, env_kwargs, threshold, every, stop))
        recall_rl.make(task, algo, seed=seed, env_kwargs=env_kwargs, **unaided | settings).learn(budget, runs[-1])
    report(label, runs)


def line_rows(algo, budgets, cores):
    for task, budget in zip(["Simple1D-v0", "Memory1D-v0"], budgets, strict=True):
        for core in [*cores, "none"] if task == "Memory1D-v0" else cores[:1]:
            for discrete in True, False:
                label = f"{task}, {core}, {'discrete' if discrete else 'continuous'}"
                options = {"algo": algo, "core": core, "env_kwargs": {"discrete": discrete}}
                yield label, range(10), (task, budget, 0.99, 250 if core != "none" else budget, False), options


def popgym_rows():
    for name in "PositionOnlyCartPoleEasy", "RepeatPreviousEasy":
        yield name, range(3), (f"popgym-{name}-v0", 500_000, 0.95, 10_000, True), {}
        yield f"{name}, none", range(1), (f"popgym-{name}-v0", 500_000, 0.95, 100_000, True), {"core": "none"}


def pendulum_rows():
    yield "Pendulum, no velocity", range(5), ("PendulumNoVelocity-v1", 20_000, -200, 1000, True), {"algo": "sac"}
    options = {"algo": "sac", "core": "none"}
    yield "Pendulum, no velocity, none", range(1), ("PendulumNoVelocity-v1", 20_000, -200, 2000, True), options


TABLES = {
    "line": lambda: line_rows("ppo", (3000, 3000), ["dual", "lstm", "gru", "rnn"]),
    "popgym": popgym_rows,
    "line-sac": lambda: line_rows("sac", (1000, 1000), [None]),
    "pendulum": pendulum_rows,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("--seeds", type=int, nargs="+")
    parser.add_argument("--rows", default="", help="only the rows whose label holds this text")
    parser.add_argument("--settings", type=json.loads, default={}, help="arguments of make, as JSON")
    options = parser.parse_args()
    print("| Task | Solved | Median steps | Most steps | CPU s | Passes at the end | Lowest last score |")
    print("|---|---|---|---|---|---|---|")
    for label, seeds, arguments, settings in TABLES[options.table]():
        if options.rows in label:
            run_row(label, options.seeds or seeds, *arguments, **settings | options.settings)


if __name__ == "__main__":
    main()
