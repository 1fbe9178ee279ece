"""Many envs: the gain from env workers, and CartPole with 8, 32 and 256 envs.

python benchmarks/vector_envs.py workers
python benchmarks/vector_envs.py solve [--seeds 0 1 2] [--envs numpy id envpool] [--counts 8 32 256]
"""

import argparse
import json
import os
import statistics
import time

os.environ["OMP_NUM_THREADS"] = "1"

import gymnasium as gym
from learning import Checks, report

import recall_rl

TASK, THRESHOLD, BUDGET, CHECK_EVERY = "CartPole-v1", 475, 400_000, 16_000
BURN_SECONDS, BURN_ENVS, BURN_STEPS = 1e-3, 16, 4096


def build(kind, count, seed, **settings):
    if kind == "id":
        return recall_rl.make(TASK, n_envs=count, seed=seed, **settings)
    if kind == "numpy":
        return recall_rl.make(gym.make_vec(TASK, count, "vector_entry_point"), seed=seed, **settings)
    import envpool

    pool = envpool.make_gymnasium(TASK, num_envs=count, num_threads=1, seed=1000 * seed)
    return recall_rl.make(pool, seed=seed, **settings)


def steps_per_second(model, steps):
    """Of `learn`, after a first rollout and update. Steps that an env spends on a reset are not counted."""
    before, start = model.learn(1).num_timesteps, time.perf_counter()
    model.learn(steps, reset_num_timesteps=False)
    return (model.num_timesteps - before) / (time.perf_counter() - start)


class Burning(gym.Wrapper):
    def step(self, action):
        end = time.process_time() + BURN_SECONDS
        while time.process_time() < end:
            pass
        return self.env.step(action)


def workers(options):
    settings = {"n_envs": BURN_ENVS, "n_steps": 128, "memory_horizon": 128, "seed": 0}
    counts = {"1 worker": 1, "2 workers": 2, "No workers": None}
    models = {
        label: recall_rl.make(lambda: Burning(gym.make(TASK)), env_workers=count, **settings)
        for label, count in counts.items()
    }
    rounds = [[steps_per_second(model, BURN_STEPS) for model in models.values()] for _ in options.seeds]
    print_rates(dict(zip(models, zip(*rounds, strict=True), strict=True)))


def print_rates(rates):
    """Each row's median, and its ratio to the first row's."""
    print("| | Steps/s | Ratio (range) |\n|---|---|---|")
    base = next(iter(rates.values()))
    for label, row in rates.items():
        ratios, median = [ours / theirs for ours, theirs in zip(row, base, strict=True)], statistics.median(row)
        ratio = median / statistics.median(base)
        print(f"| {label} | {median:,.0f} | {ratio:.2f}× ({min(ratios):.2f}–{max(ratios):.2f}) |")


def solve(options):
    print("| Envs | Solved | Median steps | Most steps | CPU s | Passes at the end | Lowest last score |")
    print("|---|---|---|---|---|---|---|")
    for kind in options.envs:
        for count in options.counts:
            runs = [Checks(TASK, None, THRESHOLD, CHECK_EVERY, stop=True) for _ in options.seeds]
            for seed, checks in zip(options.seeds, runs, strict=True):
                model = build(kind, count, seed, **options.settings)
                model.learn(BUDGET - model.n_steps * count, checks)  # the last rollout stays within the budget
            report(f"{count}, {kind}", runs)


def main():
    tables = {"workers": workers, "solve": solve}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", choices=tables)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="a round for each")
    parser.add_argument("--envs", nargs="+", choices=["numpy", "id", "envpool"], default=["numpy"])
    parser.add_argument("--counts", type=int, nargs="+", default=[8, 32, 256])
    parser.add_argument("--settings", type=json.loads, default={}, help="arguments of make, as JSON, for solve")
    options = parser.parse_args()
    tables[options.table](options)


if __name__ == "__main__":
    main()
