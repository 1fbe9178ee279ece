"""Speed beside release 0.1.0, in alternating turns. PYTHON imports that release.

python benchmarks/against_release.py PYTHON rates [--rounds 7]    steps a second on 256 NumPy CartPoles, on one thread
python benchmarks/against_release.py PYTHON solve [--seeds 1 2 3] [--settings '{"bfloat16": false}']
python benchmarks/against_release.py PYTHON start [--rounds 3]    a new process's first 3,000 steps

"solve" is the wall time of `make` and `learn` until a task of default.py is at its target, with every core. Each run is
given that task's budget. It is tested off the clock whenever its steps have grown by 15%: on 10 episodes, and if those
pass, on 100 others. Hopper has only the 10. A run that never passes counts with the time of its whole budget.
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import gymnasium as gym
import numpy as np
import torch
from default_tasks import CONTROL, OWN, build, target
from stable_baselines3.common.callbacks import BaseCallback

import recall_rl
from recall_rl.wrappers.vectorize import SerialVecEnv, monitored

# What that release chose for 256 CartPoles. Its network is today's.
UPDATE = {"n_steps": 32, "batch_size": 1024, "sequence_length": 32, "rollout_growth": 1, "normalize_advantage": True}
UPDATE |= {"n_epochs": 3}
START = "import recall_rl; recall_rl.make('CartPole-v1', seed=0).learn(3000)"


@functools.cache
def many_poles(**settings):
    return recall_rl.make(gym.make_vec("CartPole-v1", 256, "vector_entry_point"), seed=0, **UPDATE | settings).learn(1)


def rate(**settings):
    torch.set_num_threads(1)
    model, began = many_poles(**settings), time.perf_counter()
    model.learn(65_536, reset_num_timesteps=False)
    return 65_536 / (time.perf_counter() - began), sum(weight.numel() for weight in model.policy.parameters())


class UntilTarget(BaseCallback):
    _needs_locals = False

    def __init__(self, task):
        super().__init__()
        self.task, self.due, self.test_seconds, self.has_passed = task, 2_000, 0.0, False

    def _on_step(self):
        return not self.has_passed

    def _on_rollout_start(self):
        if self.model.num_timesteps >= self.due:
            began, self.due = time.perf_counter(), 1.15 * self.model.num_timesteps
            self.has_passed = self.passes(10) and (self.task == "Hopper" or self.passes(100))
            self.test_seconds += time.perf_counter() - began

    def passes(self, episodes):
        envs = SerialVecEnv([lambda: monitored(build(self.task))] * 10)
        envs.seed(1_000_000 + 100 * episodes + self.model.num_timesteps)
        return recall_rl.evaluate(self.model, envs, episodes, True)[0] >= target(self.task)


def solve(task, seed, **settings):
    make = functools.partial(recall_rl.make, lambda: build(task), seed=seed, **settings)
    options = {"policy_kwargs": {"previous_action": False}} if task == "MemoryCue" else {}
    make(**options).learn(1)  # loads the kernels
    until, began = UntilTarget(task), time.perf_counter()
    model = make(**options).learn(1_000_000 if task in CONTROL else 500_000, until)
    return time.perf_counter() - began - until.test_seconds, model.num_timesteps, until.has_passed


def ask(side, function, **arguments):
    print(json.dumps([function.__name__, arguments]), file=side.stdin, flush=True)
    return json.loads(side.stdout.readline())


def compare_rates(old, new, options):
    turns = {"0.1.0": (old, {}), "bfloat16": (new, {}), "float32": (new, {"bfloat16": False})}
    rounds = np.array([[ask(side, rate, **own) for side, own in turns.values()] for _ in range(options.rounds)])
    if len(np.unique(rounds[..., 1])) > 1:
        sys.exit(f"The networks differ: they have {rounds[0, :, 1]} weights")
    for name, rates in zip(turns, rounds[..., 0].T, strict=True):
        low, middle, high = np.quantile(rates / rounds[:, 0, 0], [0, 0.5, 1])
        print(f"| {name} | {np.median(rates):,.0f} | {middle:.2f}× ({low:.2f}–{high:.2f}) |")


def compare_solving(old, new, options):
    ratios, sides = [], [(old, {}), *((new, own) for own in options.settings)]
    for task in options.tasks:
        runs = np.array([[ask(side, solve, task=task, seed=n, **own) for side, own in sides] for n in options.seeds])
        (seconds, steps, _), failed = np.median(runs, axis=0).T, (1 - runs[..., 2]).sum(axis=0)
        cells = (f"{a:.1f} s, {b:,.0f}" + f" ({c:.0f} failed)" * bool(c) for a, b, c in np.c_[seconds, steps, failed])
        print("|", " | ".join([task, *cells, f"{seconds[0] / seconds[1]:.1f}×"]), "|", flush=True)
        ratios.append(seconds[0] / seconds[1:])
    print("Geometric mean:", *(f"{statistics.geometric_mean(column):.2f}×" for column in np.transpose(ratios)))


def compare_starts(options):
    def seconds(python):
        """With an empty kernel cache, and then with a full one."""
        with tempfile.TemporaryDirectory() as cache:
            for _ in range(2):
                began, own = time.perf_counter(), os.environ | {"NUMBA_CACHE_DIR": cache}
                subprocess.run([python, "-c", START], env=own, cwd=cache, check=True, capture_output=True)
                yield time.perf_counter() - began

    rounds = [[list(seconds(python)) for python in (options.release, sys.executable)] for _ in range(options.rounds)]
    for name, (old, new) in zip(("Empty cache", "Full cache"), np.median(rounds, axis=0).T, strict=True):
        print(f"| {name} | {old:.1f} s | {new:.1f} s | {old / new:.2f}× |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("release", metavar="PYTHON")
    parser.add_argument("part", choices=["rates", "solve", "start"])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--tasks", nargs="+", default=[*OWN, *CONTROL])
    parser.add_argument("--settings", type=json.loads, nargs="+", default=[{}], help="of today's side; a column each")
    options = parser.parse_args()
    if options.part == "start":
        return compare_starts(options)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen([options.release, __file__, "--serve"], **pipes) as old,
        subprocess.Popen([sys.executable, __file__, "--serve"], **pipes) as new,
    ):
        (compare_rates if options.part == "rates" else compare_solving)(old, new, options)


if __name__ == "__main__" and sys.argv[1:] == ["--serve"]:
    for name, arguments in map(json.loads, sys.stdin):
        print(json.dumps({"rate": rate, "solve": solve}[name](**arguments), default=float), flush=True)
elif __name__ == "__main__":
    main()
