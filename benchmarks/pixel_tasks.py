"""Learn MiniGrid's Memory tasks, ViZDoom's MyWayHome and Pong with the default settings, beside sb3-contrib.

python benchmarks/pixel_tasks.py [MemoryS9 Pong ...] [--peer sb3-contrib] [--minutes 60] [--out runs/pixels]
python benchmarks/pixel_tasks.py MemoryS9 --plot memory_s9.png

Run the same command again to carry on: finished runs are skipped, and Recall's others resume from a checkpoint.
A run ends with its steps or its minutes, whichever come first. Its score is the mean of 100 episodes, or Pong's 20.
"""

import argparse
import json
import os
import time
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

os.environ["OMP_NUM_THREADS"] = "1"

import envpool
import gymnasium as gym
import matplotlib.figure
import numpy as np
import sb3_contrib
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

import recall_rl
from recall_rl.wrappers.families import family_of


class Task(NamedTuple):
    env: str
    steps: int
    seeds: tuple[int, ...] = (1,)
    pooled_envs: int = 0  # from EnvPool, whose MiniGrid is ten times as fast
    episodes: int = 100


TASKS = {
    "MemoryS9": Task("MiniGrid-MemoryS9-v0", 2_000_000, seeds=(1, 2, 3)),
    "MemoryS11": Task("MiniGrid-MemoryS11-v0", 2_000_000, pooled_envs=8),
    "MemoryS13": Task("MiniGrid-MemoryS13-v0", 2_000_000, pooled_envs=8),
    "MyWayHome": Task("VizdoomMyWayHome-v1", 3_000_000, seeds=(2,)),
    "Pong": Task("ALE/Pong-v5", 3_000_000, episodes=20),
}
COLOURS = {"recall": "tab:blue", "sb3-contrib": "tab:orange"}


class Log(BaseCallback):
    """Keeps [steps, minutes, mean training return] for each rollout in a file, and ends the run on time."""

    def __init__(self, path, minutes, clock):
        super().__init__()
        self.path, self._minutes, self._clock = path, minutes, clock
        self.record = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {"curve": []}

    def _on_training_start(self):
        curve = self.record["curve"] = [row for row in self.record["curve"] if row[0] <= self.model.num_timesteps]
        self._start = self._clock() - 60 * (curve[-1][1] if curve else 0)

    def _on_rollout_end(self):
        if returns := [episode["r"] for episode in self.model.ep_info_buffer]:
            self.record["curve"].append([self.model.num_timesteps, self._elapsed(), float(np.mean(returns))])
            self.write()

    def _on_step(self):
        return self._elapsed() < self._minutes

    def _elapsed(self):
        return (self._clock() - self._start) / 60

    def write(self, **results):
        self.record |= results
        self.path.with_suffix(".part").write_text(json.dumps(self.record), encoding="utf-8")
        self.path.with_suffix(".part").replace(self.path)


def train_recall(task, seed, log):
    out = log.path.with_suffix("")
    settings = {"seed": seed, "checkpoint_every": 100_000, "eval_episodes": task.episodes}
    resume = (out / "run.json").exists()
    env = task.env
    if task.pooled_envs:
        env = partial(envpool.make_gymnasium, task.env, num_envs=task.pooled_envs, num_threads=1, seed=seed)
    model = recall_rl.train(env, steps=task.steps, out=out, resume=resume, callback=log, verbose=0, **settings)
    model.get_env().close()
    return json.loads((out / "run.json").read_text(encoding="utf-8"))["score"]["mean_return"]


class GridEncoder(BaseFeaturesExtractor):
    """For the peer, whose own CNN needs 36 pixels. It has the shape that MiniGrid's manual advises for SB3."""

    def __init__(self, space):
        super().__init__(space, features_dim=128)
        channels, height, width = space.shape
        self.layers = nn.Sequential()
        for inputs, outputs in pairwise([channels, 16, 32, 64]):
            self.layers.extend([nn.Conv2d(inputs, outputs, 2), nn.ReLU()])
        self.layers.extend([nn.Flatten(), nn.Linear(64 * (height - 3) * (width - 3), self.features_dim), nn.ReLU()])

    def forward(self, grids):
        return self.layers(grids)


def train_peer(task, seed, log):
    """With its default settings and 8 envs, on the same frames. MiniGrid's small codes are not divided by 255."""
    family = family_of(task.env)

    def build():
        if family == "minigrid":
            from minigrid.wrappers import ImgObsWrapper

            return ImgObsWrapper(gym.make(task.env))
        return recall_rl.make_env(task.env)

    policy = "MultiInputLstmPolicy" if family == "vizdoom" else "CnnLstmPolicy"
    shape = {"features_extractor_class": GridEncoder, "normalize_images": False} if family == "minigrid" else {}
    model = sb3_contrib.RecurrentPPO(policy, make_vec_env(build, 8), policy_kwargs=shape, seed=seed, device="cpu")
    model.learn(task.steps, log)
    return float(evaluate_policy(model, make_vec_env(build, 20, seed=10_000), 100)[0])


def plot(name, folder, path):
    figure = matplotlib.figure.Figure((6, 3.4), layout="constrained")
    axes = figure.subplots()
    for peer, colour in COLOURS.items():
        for index, file in enumerate(sorted(folder.glob(f"{name}-{peer}-*.json"))):
            _, minutes, returns = np.array(json.loads(file.read_text(encoding="utf-8"))["curve"]).T
            axes.plot(minutes, returns, color=colour, linewidth=1, label=None if index else peer)
    axes.set(title=TASKS[name].env, xlabel="Minutes", ylabel="Mean return of the last 100 episodes")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=", ".join(TASKS))
    parser.add_argument("--peer", default="recall", choices=list(COLOURS))
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--steps", type=int, help="in place of the task's")
    parser.add_argument("--seeds", type=int, nargs="+", help="in place of the task's")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine; it misses ViZDoom's processes")
    parser.add_argument("--out", type=Path, default=Path("runs/pixels"))
    parser.add_argument("--plot", type=Path, help="draw the first task's runs instead")
    options = parser.parse_args()
    if options.plot:
        return plot(options.tasks[0], options.out, options.plot)
    options.out.mkdir(parents=True, exist_ok=True)
    for name in options.tasks:
        task = TASKS[name]._replace(steps=options.steps or TASKS[name].steps)
        for seed in options.seeds or task.seeds:
            clock = time.process_time if options.cpu_time else time.monotonic
            log = Log(options.out / f"{name}-{options.peer}-{seed}.json", options.minutes, clock)
            if "score" not in log.record:
                log.write(score=(train_recall if options.peer == "recall" else train_peer)(task, seed, log))
            steps, minutes, _ = log.record["curve"][-1] if log.record["curve"] else (0, options.minutes, None)
            print(
                f"{name}, {options.peer}, seed {seed}: {log.record['score']:.3f} ({steps:,} steps, {minutes:.1f} min)"
            )


if __name__ == "__main__":
    main()
