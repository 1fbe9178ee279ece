"""Time one step of an exported 64-wide GRU beside sb3-contrib's `predict` at that width: alternating, one thread.

python benchmarks/onnx_step.py [--rounds 31]
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

import gymnasium as gym
import numpy as np
import sb3_contrib

import recall_rl

WIDTH = 64
TASKS = "CartPole-v1", "Pendulum-v1"


def peers(task, folder):
    """Functions that take one observation and keep their own memory."""
    model = recall_rl.make(task, n_envs=1, core="gru", memory_size=WIDTH, policy_kwargs={"net_arch": [WIDTH]}, seed=0)
    model.export(folder / "policy.onnx")
    sizes = {"lstm_hidden_size": WIDTH, "net_arch": [WIDTH]}
    stock = sb3_contrib.RecurrentPPO("MlpLstmPolicy", task, policy_kwargs=sizes, seed=0, device="cpu")
    state, starts = None, np.zeros(1, bool)

    def predict(obs):
        nonlocal state
        action, state = stock.predict(obs, state, starts, deterministic=True)
        return action

    return {"sb3-contrib": predict, "ONNX": recall_rl.Agent.load(folder / "policy.onnx").act}


def microseconds(act, observations):
    start = time.thread_time()
    for obs in observations:
        act(obs)
    return (time.thread_time() - start) / len(observations) * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=31)
    rounds = parser.parse_args().rounds
    for task in TASKS:
        with tempfile.TemporaryDirectory() as folder:
            actors = peers(task, Path(folder))
        env = gym.make(task)
        observations = [env.reset(seed=seed)[0] for seed in range(200)]
        # The first round warms up.
        times = [[microseconds(act, observations) for act in actors.values()] for _ in range(rounds + 1)][1:]
        low, median, high = statistics.quantiles([stock / ours for stock, ours in times], n=4)
        each = ", ".join(f"{name} {value:.1f} µs" for name, value in zip(actors, np.median(times, 0), strict=True))
        print(f"{task}: {each}; {median:.1f}× (quartiles {low:.1f} to {high:.1f})")


if __name__ == "__main__":
    main()
