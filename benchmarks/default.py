"""`make`'s default on tasks whose id it is not told. Each run adds a row to results/default.csv as it ends, and a run
that is there already is skipped, so stop it at any time.

python benchmarks/default.py suite popgym control slots sac ablation [--tasks ...] [--steps N] [--seeds 34 35 36]
python benchmarks/default.py report    # the tables and the plot in docs/results/default.md and slots.md

All of it takes many hours of one core, and needs: pip install ".[benchmarks]"
"""

import argparse
import csv
import os
import time

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import stable_baselines3
from default_report import FIELDS, RUNS, read_runs, write_report
from default_tasks import ABLATED, CONTROL, FOR_SAC, LEARNERS, OWN, PUBLISHED, SLOTTED, STACKED_SAC, build
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecFrameStack

import recall_rl
from recall_rl.wrappers.vectorize import SerialVecEnv, monitored

SEEDS = 34, 35, 36  # for reports; tuning uses seeds from 100 up
# Tasks, learners and steps.
PARTS = {
    "suite": (OWN, ["default"], 500_000),
    "popgym": (list(PUBLISHED), ["default"], 2_000_000),
    "control": (list(CONTROL), ["default"], 1_000_000),
    "slots": (list(SLOTTED), ["default"], 300_000),
    "sac": (FOR_SAC, ["SAC", STACKED_SAC], 100_000),
    "ablation": (ABLATED, [name for name in LEARNERS if name not in ("SAC", "no slots")], 80_000),
}


def envs(task, count, seed, frames=1):
    venv = SerialVecEnv([lambda: monitored(build(task))] * count)
    venv.seed(seed)
    return venv if frames == 1 else VecFrameStack(venv, frames)


def episodes_for(task):
    """More where returns are noisy beside the margin, and episodes cheap."""
    if task == "KeyDoor":
        return 2000
    if task.startswith("ta0"):  # each is one fixed shop
        return 50
    return 500 if task.startswith(("Battleship", "HigherLower", "MineSweeper", "Multiarmed", "Noisy")) else 100


def measure(task, learner, steps, seed):
    """The final model's mean return with deterministic and with sampled actions, and training's CPU time."""
    start, frames = time.process_time(), 4 if learner == STACKED_SAC else 1
    if learner == STACKED_SAC:
        model = stable_baselines3.SAC("MlpPolicy", envs(task, 1, seed, frames), seed=seed).learn(steps)
    else:
        # "Repeat the last action" needs no memory.
        options = {"policy_kwargs": {"previous_action": False}} if task == "MemoryCue" else {}
        model = recall_rl.make(lambda: build(task), seed=seed, **options | LEARNERS[learner]).learn(steps)
    seconds, episodes = time.process_time() - start, episodes_for(task)
    scores = (
        recall_rl.evaluate(model, envs(task, 50, 1_000_000, frames), episodes, deterministic=is_deterministic)[0]
        for is_deterministic in (True, False)
    )
    return *(f"{score:.3f}" for score in scores), f"{seconds:.0f}"


def run(part, tasks=None, steps=None, seeds=SEEDS[:1], learners=None):
    for seed in seeds:
        for task in tasks or PARTS[part][0]:
            for learner in learners or PARTS[part][1]:
                key = [part, task, learner, str(steps or PARTS[part][2]), str(seed)]
                if key in [[row[name] for name in FIELDS[:5]] for row in read_runs()]:
                    continue
                if learner == STACKED_SAC and not isinstance(build(task).action_space, spaces.Box):
                    continue
                row = [*key, *measure(task, learner, int(key[3]), seed)]
                with RUNS.open("a", encoding="utf-8", newline="") as file:
                    csv.writer(file, lineterminator="\n").writerow(row)
                print(*row, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=[*PARTS, "report"])
    parser.add_argument("--tasks", nargs="+")
    parser.add_argument("--learners", nargs="+", choices=[*LEARNERS, STACKED_SAC])
    parser.add_argument("--steps", type=int)
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS[:1])
    options = vars(parser.parse_args())
    for name in options.pop("parts"):
        write_report() if name == "report" else run(name, **options)
