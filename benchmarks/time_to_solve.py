"""Training time until a task is solved, beside Stable-Baselines3. Times are CPU seconds on one thread, checks aside.

python -m benchmarks.time_to_solve pendulum | sac-speed [--seeds 0 1 2]
"""

import argparse
import statistics
import time

from benchmarks.learning import Checks, report  # first, as it sets one thread

# isort: split
import gymnasium as gym
import stable_baselines3

import recall_rl

PENDULUM, STACKED = "PendulumNoVelocity-v1", "StackedPendulum-v1"
gym.register(STACKED, lambda: gym.wrappers.FrameStackObservation(gym.make(PENDULUM), 4))


def zoo_sac(task, seed):
    """RL Zoo's settings for Pendulum."""
    return stable_baselines3.SAC("MlpPolicy", task, learning_rate=1e-3, seed=seed)


def preset(algo, **settings):
    return lambda task, seed: recall_rl.make(task, algo, seed=seed, **settings)


# label, task, builder
RACERS = [
    ("No velocity, Recall's default", PENDULUM, preset("sac")),
    ("No velocity, SB3's SAC on 4 frames", STACKED, zoo_sac),
    ('Pendulum-v1, Recall with core="none"', "Pendulum-v1", preset("sac", core="none", train_freq=1)),
    ("Pendulum-v1, SB3's SAC", "Pendulum-v1", zoo_sac),
]
BUDGET, THRESHOLD, STEPS_BETWEEN_CHECKS = 20_000, -200, 1_000


def race(seeds):
    runs = {label: [] for label, _, _ in RACERS}
    for seed in seeds:
        for label, task, build in RACERS:
            runs[label].append(Checks(task, None, THRESHOLD, STEPS_BETWEEN_CHECKS, stop=True))
            build(task, seed).learn(BUDGET, runs[label][-1])
    print(
        "| | Solved | Median steps | Most steps | CPU s | Passes at the end | Lowest last score |\n" + "|---" * 7 + "|"
    )
    for label, checks in runs.items():
        report(label, checks)


def sac_speed(rounds):
    whole = {"memory_horizon": 200, "sequence_length": 200, "batch_size": 800, "train_freq": 2}
    models = {
        "Recall's default (GRU)": preset("sac")(PENDULUM, 0),
        "The same in plain torch": preset("sac", use_kernels=False)(PENDULUM, 0),
        "Whole episodes, 4 a batch": preset("sac", **whole)(PENDULUM, 0),
        "Whole episodes in plain torch": preset("sac", use_kernels=False, **whole)(PENDULUM, 0),
        "SB3's SAC on 4 frames": zoo_sac(STACKED, 0),
    }
    rates = {label: [] for label in models}
    for model in models.values():
        model.learning_starts = 1000
        model.learn(1010)
    for _ in range(rounds):
        for label, model in models.items():
            start = time.perf_counter()
            model.learn(60, reset_num_timesteps=False)
            rates[label].append(60 / (time.perf_counter() - start))
    print("| | Steps/s |\n|---|---|")
    for label, figures in rates.items():
        print(f"| {label} | {statistics.median(figures):.0f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", choices=["pendulum", "sac-speed"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    sac_speed(rounds=5) if options.table == "sac-speed" else race(options.seeds)
