"""Time one decision of the network that `make` builds, in each export that can run here, on one thread.

python benchmarks/exports.py [--algos ppo predictive] [--tasks CartPole-v1] [--godot build/godot/godot]

Each figure is the median of many short bursts, so that other work on the machine hardly counts.
"""

import argparse
import os
import runpy
import subprocess
import tempfile
import time
from pathlib import Path
from string import Template

os.environ["OMP_NUM_THREADS"] = "1"

import gymnasium as gym
import numpy as np
import torch

import recall_rl

BURSTS, CALLS = 200, 10
C_MAIN = Template("""
#include <stdio.h>
#include <time.h>
#include "policy.h"
int main(void) {
    float obs[] = {$obs}, action[POLICY_ACTION_SIZE];
    policy_state s;
    policy_reset(&s);
    for (int burst = 0; burst < $bursts; burst++) {
        clock_t start = clock();
        for (int call = 0; call < 10 * $calls; call++) policy_act(&s, obs, NULL, action), obs[0] = 0.1f * action[0];
        printf("TIME %f\\n", (clock() - start) * 1e6 / CLOCKS_PER_SEC / (10 * $calls));
    }
}
""")
GDSCRIPT_MAIN = Template("""extends SceneTree
func _init():
	var policy = load("res://policy.gd").new()
	var obs := [$obs]
	for burst in $bursts:
		var start := Time.get_ticks_usec()
		for call in $calls:
			policy.act(obs)
		print("TIME ", (Time.get_ticks_usec() - start) / float($calls))
	quit()
""")


def in_python(act, obs):
    times = []
    for _ in range(BURSTS):
        start = time.perf_counter()
        for _ in range(CALLS):
            act(obs)
        times.append((time.perf_counter() - start) / CALLS * 1e6)
    return np.median(times)


def printed_by(*command):
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    return np.median([float(line.split()[1]) for line in lines if line.startswith("TIME ")])


def microseconds(model, obs, folder, godot):
    for target, suffix in {"onnx": "onnx", "python": "py", "c": "h", "gdscript": "gd"}.items():
        model.export(folder / f"policy.{suffix}", target=target)
    fields = {"obs": ", ".join(map(str, obs.tolist())), "bursts": BURSTS, "calls": CALLS}
    (folder / "main.c").write_text(C_MAIN.substitute(fields))
    (folder / "main.gd").write_text(GDSCRIPT_MAIN.substitute(fields))
    subprocess.run(["cc", "-O2", folder / "main.c", "-o", folder / "main", "-lm"], check=True)
    return {
        "onnx": in_python(recall_rl.Agent.load(folder / "policy.onnx").act, obs),
        "python": in_python(runpy.run_path(str(folder / "policy.py"))["Policy"]().act, obs),
        "c": printed_by(folder / "main"),
        "gdscript": printed_by(godot, "--headless", "--path", folder, "--script", "main.gd"),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algos", nargs="+", default=["ppo", "predictive"])
    parser.add_argument("--tasks", nargs="+", default=["CartPole-v1", "Pendulum-v1"])
    parser.add_argument("--godot", default="build/godot/godot")
    options = parser.parse_args()
    for algo in options.algos:
        for task in options.tasks:
            model = recall_rl.make(task, algo, seed=0)
            for tensor in model.learner.actor.parameters():  # some start at zero, and would be left out of the graph
                tensor.data += 0.01 * torch.randn_like(tensor)
            with tempfile.TemporaryDirectory() as folder:
                times = microseconds(model, gym.make(task).reset(seed=0)[0], Path(folder), options.godot)
                size = Path(folder, "policy.gd").stat().st_size
            each = ", ".join(f"{target} {value:.1f} µs" for target, value in times.items())
            print(f"{algo} on {task}: {each}; the script has {size / 1e6:.1f} MB", flush=True)


if __name__ == "__main__":
    main()
