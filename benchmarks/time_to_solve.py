"""Training time until a task is solved, beside Stable-Baselines3. Times are CPU seconds on one thread, checks aside.

python -m benchmarks.time_to_solve cartpole | pendulum | sac-speed [--seeds 0 1 2]
"""

import argparse
import statistics
import time

from benchmarks.learning import Checks, report  # first, as it sets one thread

# isort: split
import gymnasium as gym
import popgym  # noqa: F401
import sb3_contrib
import stable_baselines3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

import recall_rl

CARTPOLE, PENDULUM, STACKED = "popgym-PositionOnlyCartPoleEasy-v0", "PendulumNoVelocity-v1", "StackedPendulum-v1"
gym.register(STACKED, lambda: gym.wrappers.FrameStackObservation(gym.make(PENDULUM), 4))


def zoo_recurrent_ppo(task, seed):
    """RL Zoo's settings for CartPole without velocity, whose schedules end at 100,000 steps."""
    network = {"ortho_init": False, "activation_fn": nn.ReLU, "lstm_hidden_size": 64, "net_arch": [64]}
    return sb3_contrib.RecurrentPPO(
        "MlpLstmPolicy",
        VecNormalize(make_vec_env(task, 8), gamma=0.98),
        learning_rate=LinearSchedule(1e-3, 0, 1),
        clip_range=LinearSchedule(0.2, 0, 1),
        n_steps=32,
        batch_size=256,
        n_epochs=20,
        gamma=0.98,
        gae_lambda=0.8,
        policy_kwargs=network,
        seed=seed,
    )


def zoo_sac(task, seed):
    """RL Zoo's settings for Pendulum."""
    return stable_baselines3.SAC("MlpPolicy", task, learning_rate=1e-3, seed=seed)


def preset(algo, **settings):
    return lambda task, seed: recall_rl.make(task, algo, seed=seed, **settings)


# label, task, builder; then the budget, the threshold and the steps between checks
RACES = {
    "cartpole": (
        [("Recall's default", CARTPOLE, preset("ppo")), ("sb3-contrib", CARTPOLE, zoo_recurrent_ppo)],
        (100_000, 0.95, 2_000),
    ),
    "pendulum": (
        [
            ("No velocity, Recall's default", PENDULUM, preset("sac")),
            ("No velocity, SB3's SAC on 4 frames", STACKED, zoo_sac),
            ('Pendulum-v1, Recall with core="none"', "Pendulum-v1", preset("sac", core="none", train_freq=1)),
            ("Pendulum-v1, SB3's SAC", "Pendulum-v1", zoo_sac),
        ],
        (20_000, -200, 1_000),
    ),
}


def race(name, seeds):
    rows, (budget, threshold, every) = RACES[name]
    runs = {label: [] for label, _, _ in rows}
    for seed in seeds:
        for label, task, build in rows:
            runs[label].append(Checks(task, None, threshold, every, stop=True))
            build(task, seed).learn(budget, runs[label][-1])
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
    parser.add_argument("table", choices=[*RACES, "sac-speed"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    sac_speed(rounds=5) if options.table == "sac-speed" else race(options.table, options.seeds)
