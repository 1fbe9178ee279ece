"""What a step of the predictive learner costs, in CPU time on one thread.

python benchmarks/few_steps_cost.py flat    # time and peak memory, up to 1,000,000 steps
python benchmarks/few_steps_cost.py peer --command "PROGRAM {steps}"

The peer trains for so many steps on Walker2d-v5, with a GRU of 64, two critics of 128 × 128 that take one update of 128
rows a step, and 0.06 updates of the memory a step. A short run is subtracted from a long one, to leave out compiling.
"""

import argparse
import os
import resource
import shlex
import subprocess
import time

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import recall_rl

SHORT, LONG = 2_000, 17_000


def milliseconds(model, steps):
    began = time.process_time()
    model.learn(steps, reset_num_timesteps=False)
    return 1000 * (time.process_time() - began) / steps


def flat():
    """With a twentieth of the usual updates, whose fixed cost would hide any growth in the rest."""
    model = recall_rl.make("Pendulum-v1", "predictive", seed=0, updates_per_step=0.05, memory_updates_per_step=0.01)
    while model.num_timesteps < 1_000_000:
        pace, peak = milliseconds(model, 100_000), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"| {model.num_timesteps:,} | {pace:.2f} ms | {peak:.0f} MB |", flush=True)


def seconds_of(command):
    before = os.times()
    subprocess.run(shlex.split(command), check=True, capture_output=True)
    return os.times().children_user + os.times().children_system - before.children_user - before.children_system


def peer(command):
    short, long = (seconds_of(command.format(steps=steps)) for steps in (SHORT, LONG))
    theirs = 1000 * (long - short) / (LONG - SHORT)
    for bfloat16 in True, False:
        network = {"core": "gru", "memory_size": 64, "memory_updates_per_step": 0.06, "bfloat16": bfloat16}
        ours = milliseconds(recall_rl.make("Walker2d-v5", "predictive", seed=0, **network).learn(SHORT), LONG - SHORT)
        print(f"{bfloat16=}: {ours:.2f} ms a step, and the peer {theirs:.2f}: {ours / theirs:.0%}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["flat", "peer"])
    parser.add_argument("--command")
    options = parser.parse_args()
    flat() if options.part == "flat" else peer(options.command)
