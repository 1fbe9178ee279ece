"""Time `learn()` beside sb3-contrib's: alternating, one thread each. Also peak memory and the cold compile time.

python benchmarks/speed.py [--workloads tiny zoo] [--rounds 5]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit

os.environ["OMP_NUM_THREADS"] = "1"

import numpy as np
import popgym  # noqa: F401
import sb3_contrib
import torch
from stable_baselines3.common.env_util import make_vec_env

import recall_rl
from recall_rl.agents.kernels.dense import Dense
from recall_rl.agents.kernels.scratch import Scratch

CARTPOLE = "popgym-PositionOnlyCartPoleEasy-v0"
# task, envs, n_steps, batch_size, n_epochs, LSTM width, net_arch, steps timed
WORKLOADS = {
    "tiny": ("Memory1D-v0", 1, 128, 64, 3, 16, [32], 2048),
    "default": (CARTPOLE, 8, 128, 128, 10, 256, None, 1024),
    "zoo": (CARTPOLE, 8, 32, 256, 20, 64, [64], 2048),
    "wide": (CARTPOLE, 64, 128, 2048, 4, 128, [64], 8192),
}
PEERS = ("sb3-contrib", "recall")


def build(peer, workload, seed):
    task, n_envs, n_steps, batch_size, n_epochs, width, net_arch, _ = WORKLOADS[workload]
    return (recall_rl if peer == "recall" else sb3_contrib).RecurrentPPO(
        "MlpLstmPolicy",
        make_vec_env(task, n_envs),
        n_steps=n_steps,
        batch_size=batch_size,
        n_epochs=n_epochs,
        policy_kwargs={"lstm_hidden_size": width, "net_arch": net_arch},
        seed=seed,
        device="cpu",
    )


def steps_per_second(peer, workload, seed, threads=1, bfloat16=False):
    model = build(peer, workload, seed)
    model.bfloat16 = bfloat16
    torch.set_num_threads(threads)
    start = time.perf_counter()
    model.learn(WORKLOADS[workload][-1])
    seconds = time.perf_counter() - start
    torch.set_num_threads(1)
    return model.num_timesteps / seconds


def product_limit(workload):
    """Steps per second if only the matrix products took time, each at the best rate that this core reaches."""
    model, scratch, size = build("recall", workload, 0), Scratch(), 256
    a, c, layer = scratch("a", size, size), scratch("c", size, size), Dense(torch.ones(size, size), torch.ones(size))
    a[:] = 1
    products = lambda: layer.forward(a), lambda: np.matmul(a, layer.weight, out=c)
    multiply_adds_per_second = size**3 / min(min(timeit.repeat(product, number=1, repeat=50)) for product in products)
    weights = sum(tensor.numel() for tensor in model.policy.parameters() if tensor.ndim == 2)
    # One product a weight to act, and three in each epoch: forward, and backward to the inputs and to the weights.
    return multiply_adds_per_second / (weights * (1 + 3 * model.n_epochs))


def report_memory(peer, workload):
    """In a new process: the peak in MB after the tiny workload, which loads every library, and after this one."""
    import resource  # not on Windows

    for name in "tiny", workload:
        build(peer, name, 0).learn(1)
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))


def in_new_process(*arguments, **environment):
    command = [sys.executable, __file__, *arguments]
    output = subprocess.run(command, env=os.environ | environment, check=True, capture_output=True, text=True).stdout
    return [float(line) for line in output.split()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--speed-only", action="store_true")
    parser.add_argument("--memory-of", choices=PEERS, help=argparse.SUPPRESS)
    parser.add_argument("--first-update", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.memory_of:
        return report_memory(options.memory_of, options.workloads[0])
    if options.first_update:
        model, start = build("recall", "tiny", 0), time.perf_counter()
        model.learn(1)
        return print(time.perf_counter() - start)

    # A child starts with its parent's peak, so memory goes first, while this process is still small.
    if not options.speed_only:
        in_new_process("--first-update")  # fills the cache, so that no peak is the compiler's
        print("| Workload | sb3-contrib, peak MB (above tiny) | Recall, peak MB (above tiny) |\n|---|---|---|")
        for workload in options.workloads:
            peaks = [in_new_process("--memory-of", peer, "--workloads", workload) for peer in PEERS]
            print(f"| {workload} |", *(f"{peak:.0f} ({peak - fixed:.0f}) |" for fixed, peak in peaks), flush=True)
        with tempfile.TemporaryDirectory() as cache:
            cold, cached = (in_new_process("--first-update", NUMBA_CACHE_DIR=cache)[0] for _ in range(2))
        print(f"\nFirst rollout and update: {cold:.1f} s with no cache, {cached:.2f} s with it\n")

    for peer in PEERS:
        build(peer, "tiny", 0).learn(1)
    print("| Workload | sb3-contrib, steps/s | Recall, steps/s | Ratio (range) | Share of the limit | Two threads |")
    print("|---|---|---|---|---|---|")
    for workload in options.workloads:
        runs = [("sb3-contrib", 1), ("recall", 1), ("recall", 2)]
        rounds = [
            [*(steps_per_second(peer, workload, seed, threads) for peer, threads in runs), product_limit(workload)]
            for seed in range(options.rounds)
        ]
        theirs, ours, threaded, limit = map(statistics.median, zip(*rounds, strict=True))
        ratios = [figures[1] / figures[0] for figures in rounds]
        print(
            f"| {workload} | {theirs:,.0f} | {ours:,.0f} | {ours / theirs:.1f}× ({min(ratios):.1f}–{max(ratios):.1f}) "
            f"| {ours / limit:.0%} | {threaded / ours:.2f}× |",
            flush=True,
        )


if __name__ == "__main__":
    main()
