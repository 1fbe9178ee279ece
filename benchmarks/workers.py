"""One run on several workers.

python -m benchmarks.workers wall     seconds and steps per second with 1 and 2 workers; needs two idle cores
python -m benchmarks.workers threads  one process on one thread and on two, in turns; needs two idle cores
python -m benchmarks.workers steps    steps to solve two memory tasks [--workers 1 2 8 --seeds 0 1 2]
python -m benchmarks.workers costs    the compute and communication of an update, and what they project
"""

import argparse
import contextlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium as gym
import numpy as np

import recall_rl

ROOT = Path(__file__).parent.parent
# The env, its arguments, and the mean return of the last 40 training episodes that counts as solved.
TASKS = {
    "cue": ("MemoryCue-v0", {"length": 24, "distractors": 2}, 0.9),
    "cartpole": ("popgym:popgym-PositionOnlyCartPoleEasy-v0", {}, 0.9),
}
# The projection's network: bytes a second, and seconds that a message takes on its way.
BANDWIDTH, LATENCY = 10e9 / 8, 50e-6


class Uneven(gym.Wrapper):
    """CartPole, where one episode in 50 takes 5 ms a step, and the others 0.05 ms."""

    def __init__(self):
        super().__init__(gym.make("CartPole-v1", max_episode_steps=100))

    def reset(self, **options):
        result = super().reset(**options)
        self._pause = 5e-3 if self.np_random.random() < 0.02 else 5e-5
        return result

    def step(self, action):
        time.sleep(self._pause)
        return super().step(action)


def command(*words, seconds=None):
    """How long `recall train` takes, and its last logged steps per second. `seconds` limits the training."""
    from recall_rl.runs.files.progress import read_progress

    with tempfile.TemporaryDirectory() as out:
        words = [sys.executable, "-m", "recall_rl", "train", *map(str, words), "--seed", "0", "--out", out]
        log, start = Path(out, "progress.csv"), time.perf_counter()
        with subprocess.Popen(words, cwd=ROOT, stdout=subprocess.DEVNULL) as process:
            while seconds and process.poll() is None and not (log.exists() and "time/fps" in log.read_text()):
                time.sleep(0.1)
            with contextlib.suppress(subprocess.TimeoutExpired):
                if process.wait(seconds):
                    sys.exit(f"{' '.join(words)} failed")
            elapsed, rows = time.perf_counter() - start, read_progress(log)
            process.terminate()
    return elapsed, rows[-1].get("time/fps", np.nan)


def wall(options):
    def rate(env, *words):
        return command(f"benchmarks.{env}", "--steps", 10**7, "--set=log_every=1", *words, seconds=seconds)[1]

    seconds = options.seconds
    if "cartpole" in options.parts:
        command("CartPole-v1", "--steps", 2000, "--set=eval_episodes=0")  # the kernels may need compiling
        (one, one_rate), (two, two_rate) = (
            command("CartPole-v1", "--steps", options.budget, "--workers", n) for n in (1, 2)
        )
        print(f"CartPole, {options.budget:,} steps: {one:.1f} s with 1 worker, {two:.1f} s with 2: {one / two:.2f}x")
        print(f"  while training: {one_rate:,.0f} and {two_rate:,.0f} steps/s: {two_rate / one_rate:.2f}x", flush=True)
    if "pixels" in options.parts:
        one, both, two = (rate("pixels:Still", flag) for flag in ("--set=threads=1", "--set=threads=2", "--workers=2"))
        print(f"Pixels: {one:,.0f} steps/s with 1 worker and 1 thread, {two:,.0f} with 2 workers: {two / one:.2f}x")
        print(f"  1 worker with 2 threads: {both:,.0f} steps/s: {two / both:.2f}x", flush=True)
    if "uneven" in options.parts:
        waiting, cut = (
            rate("workers:Uneven", "--workers=2", "--set=n_envs=4", "--set=n_steps=64", *flag)
            for flag in ([], ["--cut-stragglers"])
        )
        print(
            f"Uneven env, 2 workers: {waiting:,.0f} steps/s, and {cut:,.0f} with --cut-stragglers: {cut / waiting:.2f}x"
        )


def threads(options):
    """Two whole runs of the default, each advanced by a tenth at a time."""
    import torch

    from benchmarks.pixels import Still

    workloads = {
        "CartPole-v1": (lambda: "CartPole-v1", 500_000),
        "256 NumPy CartPoles": (lambda: gym.make_vec("CartPole-v1", 256, "vector_entry_point"), 1_000_000),
        "84 × 84 × 3 frames": (lambda: Still, 60_000),
    }
    for name, (env, budget) in workloads.items():
        models, seconds = [recall_rl.make(env(), seed=0).learn(1) for _ in range(2)], np.zeros(2)
        for goal in np.linspace(0, budget, 11, dtype=int)[1:].tolist():
            for index, model in enumerate(models):
                torch.set_num_threads(index + 1)
                start = time.perf_counter()
                model.learn(goal - model.num_timesteps, reset_num_timesteps=False)
                seconds[index] += time.perf_counter() - start
        one, two = [model.num_timesteps for model in models] / seconds
        print(f"| {name} | {budget:,} | {one:,.0f} | {two:,.0f} | {two / one:.2f}× |", flush=True)


def steps(options):
    """The workers are forks of this process, which spares each run their imports."""
    for name in options.tasks:
        recall_rl.make(TASKS[name][0], env_kwargs=TASKS[name][1], n_envs=2, n_steps=64).learn(256)
        for workers in options.workers:
            results = [steps_to_solve(name, workers, seed, options) for seed in options.seeds]
            print(f"{name}, {workers} worker(s): mean {np.mean(results):,.0f} steps, of {results}", flush=True)


def steps_to_solve(name, workers, seed, options):
    import torch

    from recall_rl.builder import plan
    from recall_rl.runs.envs.building import open_envs
    from recall_rl.workers.group import Group
    from recall_rl.workers.replica import loaded, saved, seed_of

    env, arguments, threshold = TASKS[name]
    chosen = plan(env, env_kwargs=arguments, seed=seed)
    first = chosen.build()

    def work(rank):
        model = first
        if rank:
            venv = open_envs({"env": env, "env_kwargs": arguments}, first.n_envs, contextlib.ExitStack())
            model = loaded(saved(first), venv, {}, seed=seed_of(seed, rank))
        if workers > 1:
            model.peers = Group(torch.distributed.FileStore(f"{folder}/store", -1), rank, workers, "127.0.0.1")
            model.peers.connect()
        while model.num_timesteps < options.most:
            model.learn(1, reset_num_timesteps=False)
            returns = [episode["r"] for episode in model.ep_info_buffer][-40 // workers :]
            total, count = model.peers.sum(np.array([sum(returns), len(returns)], float))
            if count >= 40 and total / count >= threshold:
                return model.num_timesteps
        return np.inf

    with tempfile.TemporaryDirectory() as folder:
        others = [multiprocessing.get_context("fork").Process(target=work, args=[rank]) for rank in range(1, workers)]
        for process in others:
            process.start()
        result = work(0)
        for process in others:
            process.join()
        if workers > 1:
            first.peers.close()  # no later fork should find its threads
    return result


def costs(options):
    """In CPU time, which other programs disturb less. The two ends are threads, and each counts for half."""
    import torch

    from benchmarks.pixels import Still
    from recall_rl.base.peers import Peers
    from recall_rl.workers.group import Group

    class Recorder(Peers):
        count = 2

        def sum(self, array):
            calls.append(lambda group, own: group.sum(array))
            sizes.append(np.asarray(array).nbytes)
            return array * self.count  # as if the other worker had seen the same

        def sum_gradients(self, parameters, share):
            calls.append(lambda group, own: group.sum_gradients(own, 0.5))
            sizes.append(4 * sum(map(torch.numel, parameters)))

    def replay(rank):
        group, own = Group(store, rank, 2, "127.0.0.1"), [torch.zeros_like(one) for one in model.policy.parameters()]
        for tensor in own:
            tensor.requires_grad_().grad = torch.zeros_like(tensor)
        group.connect()
        for call in calls:
            call(group, own)
        return group

    for name, env in ("CartPole", "CartPole-v1"), ("Pixels", Still):
        calls, sizes, rounds = [], [], options.rounds
        model = recall_rl.make(env, seed=0).learn(4096)
        model.peers, start = Recorder(), time.process_time()
        model.learn(rounds * model.n_envs * model.n_steps, reset_num_timesteps=False)
        compute, store, start = (
            (time.process_time() - start) / rounds,
            torch.distributed.HashStore(),
            time.process_time(),
        )
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(replay, range(2)))
        exchange, messages, size = (time.process_time() - start) / 2 / rounds, len(sizes) / rounds, sum(sizes) / rounds
        print(f"{name}: {model.n_envs * model.n_steps:,} steps, {compute * 1e3:.0f} ms of compute", end=", ")
        print(f"{messages:.0f} sums of {size / 1e6:.1f} MB in all, {exchange * 1e3:.1f} ms between two workers")
        for n in 8, 64, 256:  # a ring passes everything on twice, in 2(n - 1) hops
            ring = 2 * (n - 1) / n * (exchange + size / BANDWIDTH) + 2 * (n - 1) * messages * LATENCY
            print(f"  projected for {n} workers: {compute / (compute + ring):.0%}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["wall", "threads", "steps", "costs"])
    parser.add_argument("--parts", nargs="+", default=["cartpole", "pixels", "uneven"])
    parser.add_argument("--seconds", type=float, default=6, help="For each rate.")
    parser.add_argument("--budget", type=int, help="The run's --steps.")
    parser.add_argument("--tasks", nargs="+", default=list(TASKS))
    parser.add_argument("--workers", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
    parser.add_argument("--most", type=int, default=150_000, help="Steps after which a task counts as unsolved.")
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()
    if options.what == "wall":
        options.budget = options.budget or 1_500_000
    elif options.what != "threads":
        os.environ["OMP_NUM_THREADS"] = "1"
    globals()[options.what](options)


if __name__ == "__main__":
    main()
