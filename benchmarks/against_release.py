"""Steps per CPU second of `learn` beside an earlier release's, on one thread, in short alternating turns.

python benchmarks/against_release.py --release PYTHON [--workloads tiny sac] [--rounds 7]

PYTHON imports the release. The first four workloads are those of speed.py. The others are `make`'s defaults: "make" on
CartPole, "vector" on 256 NumPy CartPoles, and "sac" on Pendulum.
"""

import argparse
import contextlib
import statistics
import subprocess
import sys
import time

import speed  # first, as it sets one thread

# isort: split
import gymnasium as gym

import recall_rl

STEPS = {name: settings[-1] for name, settings in speed.WORKLOADS.items()} | {"make": 4096, "vector": 8192, "sac": 60}


def build(workload):
    if workload == "sac":
        return recall_rl.make("Pendulum-v1", "sac", seed=0).learn(520)
    if workload in ("make", "vector"):
        env = "CartPole-v1" if workload == "make" else gym.make_vec("CartPole-v1", 256, "vector_entry_point")
        return recall_rl.make(env, seed=0).learn(1)
    return speed.build("recall", workload, 0).learn(1)


def serve():
    """For each workload named on stdin, take a turn, and print the rate and the number of weights."""
    models = {}
    for workload in map(str.strip, sys.stdin):
        model = models[workload] = models.get(workload) or build(workload)
        before, start = model.num_timesteps, time.process_time()
        model.learn(STEPS[workload], reset_num_timesteps=False)
        rate = (model.num_timesteps - before) / (time.process_time() - start)
        print(rate, sum(weight.numel() for weight in model.policy.parameters()), flush=True)


def take_turns(sides, workload):
    rates, weights = [], set()
    for side in sides:
        print(workload, file=side.stdin, flush=True)
        rate, count = side.stdout.readline().split()
        rates.append(float(rate)), weights.add(count)
    if len(weights) > 1:
        sys.exit(f"The networks of {workload} differ: they have {weights} weights")
    return rates


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--release", metavar="PYTHON", required=True)
    parser.add_argument("--workloads", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve()
    print("| Workload | Release, steps/s | Now, steps/s | Median ratio (range) |\n|---|---|---|---|")
    with contextlib.ExitStack() as stack:
        sides, pipes = [], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        for python in options.release, sys.executable:
            command = [python, __file__, "--release", options.release, "--serve"]
            sides.append(stack.enter_context(subprocess.Popen(command, **pipes)))
        for workload in options.workloads:
            rounds = [take_turns(sides, workload) for _ in range(options.rounds)]
            (old, new), ratios = map(statistics.median, zip(*rounds, strict=True)), [b / a for a, b in rounds]
            spread = f"{statistics.median(ratios):.2f}× ({min(ratios):.2f}–{max(ratios):.2f})"
            print(f"| {workload} | {old:,.0f} | {new:,.0f} | {spread} |", flush=True)


if __name__ == "__main__":
    main()
