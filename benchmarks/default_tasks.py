"""The tasks, learners and targets that benchmarks/default.py measures."""

import csv
from pathlib import Path

import gymnasium as gym
import numpy as np
import popgym  # noqa: F401

from recall_rl.envs import SUITE

RESULTS = Path(__file__).resolve().parent / "results"
with (RESULTS / "popgym_published.csv").open(encoding="utf-8") as file:
    PUBLISHED = {row["task"]: row for row in csv.DictReader(file)}
OWN = ["MemoryCue", *(name for names in SUITE.values() for name in names)]
CONTROL = {"Acrobot": -85, "LunarLander": 200, "PendulumNoVelocity": -250, "MountainCar": -199, "Hopper": 2000}
FOR_SAC = ["LunarLanderContinuous", "HopperPositions", "RepeatPreviousEasy", "Bandit"]
ABLATED = ["Parity", "Bandit", "RuleSwitch", "KeyDoor", "Lock"]

# Arguments of `make`.
LEARNERS = {
    "default": {},
    "linear core alone": {"core": "linear"},
    "GRU alone": {"core": "gru"},
    "no previous action": {"policy_kwargs": {"previous_action": False}},
    "no adaptive credit": {"adaptive_credit": False},
    "no novelty bonus": {"novelty_bonus": 0.0},
    "no barrier": {"barrier_ratio": 0.0},
    "no rollout growth": {"rollout_growth": 1},
    "no centred values": {"center_values": False},
    "heads at the full rate": {"policy_kwargs": {"full_rate_width": 0}},
    "SAC": {"algo": "sac"},
}
STACKED_SAC = "SB3's SAC, 4 frames"


def first_values(env, count):
    space = gym.spaces.Box(env.observation_space.low[:count], env.observation_space.high[:count], dtype=np.float32)
    return gym.wrappers.TransformObservation(env, lambda obs: obs[:count].astype(np.float32), space)


_BUILDERS = {
    "MemoryCue": lambda: gym.make("MemoryCue-v0", length=200, distractors=4),
    "PendulumNoVelocity": lambda: first_values(gym.make("Pendulum-v1"), 2),
    "HopperPositions": lambda: first_values(gym.make("Hopper-v5"), 5),
}


def build(task):
    """With its id hidden, so that no preset can match."""
    ids = f"recall/{task}-v0", f"popgym-{task}-v0", *(f"{task}-v{version}" for version in (5, 3, 1, 0))
    env = _BUILDERS[task]() if task in _BUILDERS else gym.make(next(one for one in ids if one in gym.registry))
    env.unwrapped.spec = None
    return env


def target(task):
    """The score to reach, or None."""
    if task in OWN:
        return 0.9 * getattr(build(task).unwrapped, "best_score", 1)
    if task in PUBLISHED:
        return float(PUBLISHED[task]["best"]) - 0.02 if PUBLISHED[task]["best"] else None
    return CONTROL.get(task)
