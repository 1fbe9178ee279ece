"""How long a cue `make` learns to hold, beside a control, sb3-contrib and frame stacking.

python benchmarks/long_memory.py [--parts lengths controls peers longest cost]
"""

import os
import time
import tracemalloc

os.environ["OMP_NUM_THREADS"] = "1"

import numpy as np
import sb3_contrib
import stable_baselines3
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from sweep_rows import IMAGES, print_heading, print_row, read_options, sweep

import recall_rl
from recall_rl.runs.files.progress import MEAN_RETURN, read_progress
from recall_rl.runs.results.curves import draw_groups

TASK, THRESHOLD = "MemoryCue-v0", 0.95
# length, distractors, steps, seeds
LENGTHS = [(200, 0, 144_000, 10), (200, 4, 144_000, 10), (1500, 0, 720_000, 5)]
# peer, length, distractors, most steps
PEERS = [
    ("frame stack", 200, 0, 150_000),
    ("sb3-contrib", 200, 0, 150_000),
    ("frame stack", 200, 4, 500_000),
]
PEER_SETTINGS = {"gae_lambda": 0.85, "ent_coef": 0.001, "n_epochs": 4, "normalize_advantage": False}
LONGEST = [10_000, 50_000, 250_000]
HALF_AN_HOUR = 1800


def sweep_row(options, task, core, length, distractors, steps, seeds):
    """Repeating the last action would need no memory, so the memory does not see that. Returns the runs' folders."""
    flags = "--steps", steps, "--env-arg", f"length={length}", "--env-arg", f"distractors={distractors}"
    flags += "--set", "policy_kwargs.previous_action=false"
    name = task.rpartition(":")[2]
    runs = sweep(options, f"memory/{name}-{core}-{length}-{distractors}", seeds, "core", [core], task, *flags)[core]
    scores, steps = np.array([run.score for run in runs]), max(run.steps for run in runs)
    # An untrained network can be right by luck, so its last training episodes must be good too.
    sampled = np.array([read_progress(run.folder.progress)[-1][MEAN_RETURN] for run in runs])
    solved = f"{((scores > THRESHOLD) & (sampled > 0.8)).sum()} of {len(scores)}"
    ranges = (f"{values.min():.2f} to {values.max():.2f}" for values in (scores, sampled))
    print_row(name, core, f"{length:,}", distractors, f"{steps:,}", solved, *ranges)
    return [run.folder for run in runs]


def lengths(options):
    print_heading("Task", "Core", "Length", "Distractors", "Steps", "Solved", "Scores", "Sampled")
    groups = {f"length {row[0]:,}, {row[1]} distractors": sweep_row(options, TASK, "dual", *row) for row in LENGTHS}
    draw_groups(groups, "MemoryCue: returns while training", IMAGES / "long_memory.png")


def controls(options):
    print_heading("Task", "Core", "Length", "Distractors", "Steps", "Solved", "Scores", "Sampled")
    sweep_row(options, TASK, "none", 200, 0, 144_000, 3)
    sweep_row(options, "memory_tasks:LateCue-v0", "dual", 200, 0, 144_000, 3)


def train_until_solved(model, make_test_env, is_spent):
    """The last score, and the CPU seconds of training. It tests when recent sampled episodes look promising."""
    seconds, next_test = 0.0, 0
    while True:
        start = time.process_time()
        model.learn(1, reset_num_timesteps=False)  # one rollout
        seconds += time.process_time() - start
        is_last = is_spent(model.num_timesteps + model.n_envs * model.n_steps, seconds)
        recent = [episode["r"] for episode in model.ep_info_buffer][-32:]
        if is_last or (len(recent) == 32 and np.mean(recent) > 0.6 and model.num_timesteps >= next_test):
            with torch.random.fork_rng([]):
                score, next_test = recall_rl.evaluate(model, make_test_env(), 100)[0], 1.2 * model.num_timesteps
            if is_last or score > THRESHOLD:
                return score, seconds


def peer_row(peer, length, distractors, budget):
    """Peers get normalised inputs and rewards, whole episodes, and a discount that spans them."""
    env_kwargs = {"length": length, "distractors": distractors}

    def envs(count, seed):
        venv = make_vec_env(TASK, count, seed=seed, env_kwargs=env_kwargs)
        return VecFrameStack(venv, length) if peer == "frame stack" else venv

    settings = PEER_SETTINGS | {"gamma": 1 - 1 / length, "n_steps": length}
    settings |= {"env": VecNormalize(envs(16, 0), gamma=settings["gamma"]), "batch_size": 4 * length, "seed": 0}
    if peer == "frame stack":
        model = stable_baselines3.PPO("MlpPolicy", learning_rate=7e-4, **settings)
    else:
        network = {"lstm_hidden_size": 64, "net_arch": [64]}
        model = sb3_contrib.RecurrentPPO("MlpLstmPolicy", learning_rate=2e-3, policy_kwargs=network, **settings)
    score, seconds = train_until_solved(model, lambda: envs(100, 1_000_000), lambda steps, _: steps > budget)
    print_row(peer, f"{length:,}", distractors, f"{model.num_timesteps:,}", f"{score:.2f}", f"{seconds:.0f}")


def peers(options):
    print_heading("Peer", "Length", "Distractors", "Steps", "Score", "CPU s")
    for row in PEERS:
        peer_row(*row)


def longest_row(length):
    options = {"env_kwargs": {"length": length}, "policy_kwargs": {"previous_action": False}}
    model = recall_rl.make(TASK, seed=0, **options, **{"sequence_length": length} if length > 30_000 else {})
    score, seconds = train_until_solved(
        model,
        lambda: make_vec_env(TASK, 100, seed=1_000_000, env_kwargs={"length": length}),
        lambda _, seconds: seconds > HALF_AN_HOUR,
    )
    print_row(f"{length:,}", f"{model.num_timesteps:,}", f"{score:.2f}", f"{seconds:.0f}")


def longest(options):
    print_heading("Length", "Steps", "Score", "CPU s")
    for length in LONGEST:
        longest_row(length)


def cost(options):
    """Acting and updating together. Memory is the peak of what NumPy and Python allocate, over a rollout's steps."""
    print_heading("Length", "CPU µs a step", "Bytes a rollout step")
    recall_rl.make(TASK).learn(1)  # loads the kernels
    for length in 150, 1500, 15_000:
        model = recall_rl.make(TASK, seed=0, env_kwargs={"length": length})
        start = time.process_time()
        model.learn(24_000)
        micros = 1e6 * (time.process_time() - start) / model.num_timesteps
        tracemalloc.start()
        model = recall_rl.make(TASK, seed=0, env_kwargs={"length": length}, memory_horizon=length).learn(1)
        print_row(f"{length:,}", f"{micros:.0f}", f"{tracemalloc.get_traced_memory()[1] / model.num_timesteps:,.0f}")
        tracemalloc.stop()


PARTS = {part.__name__: part for part in (lengths, controls, peers, longest, cost)}

if __name__ == "__main__":
    options = read_options(__doc__, PARTS)
    IMAGES.mkdir(exist_ok=True)
    for part in options.parts:
        PARTS[part](options)
