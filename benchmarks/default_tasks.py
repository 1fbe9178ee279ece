"""The tasks, learners and targets that benchmarks/default.py measures."""

import csv
from functools import partial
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
LEVELS = "Easy", "Medium", "Hard"
SLOTTED = [
    f"{game}{level}" for game in ("Battleship", "Concentration", "MineSweeper", "MultiarmedBandit") for level in LEVELS
]
SLOTTED += ["ta01", "ta02", "ta03", "CountRecallEasy"]  # job shops, and a task whose choices are not alike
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
    "no focused entropy": {"focus_entropy": False},
    "no slots": {"slots": False},
    "no centred values": {"center_values": False},
    "heads at the full rate": {"policy_kwargs": {"full_rate_width": 0}},
    "SAC": {"algo": "sac"},
}
STACKED_SAC = "SB3's SAC, 4 frames"


def first_values(env, count):
    space = gym.spaces.Box(env.observation_space.low[:count], env.observation_space.high[:count], dtype=np.float32)
    return gym.wrappers.TransformObservation(env, lambda obs: obs[:count].astype(np.float32), space)


class JobShop(gym.Env):
    """JSSEnv's, behind today's Gymnasium interface."""

    def __init__(self, instance):
        from JSSEnv.envs import jss_env

        self.shop = jss_env.JssEnv({"instance_path": str(Path(jss_env.__file__).parent / "instances" / instance)})
        self.observation_space, self.action_space = self.shop.observation_space, self.shop.action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._seen(self.shop.reset()), {}

    def step(self, action):
        obs, reward, is_over, *_ = self.shop.step(int(action))
        return self._seen(obs), float(reward), bool(is_over), False, {}

    def rule_score(self):
        """Of JSSEnv's own rule, which takes the job with the most work remaining."""
        from JSSEnv.dispatching import get_rule

        np.random.seed(0)  # it sometimes waits, by chance
        return np.mean([get_rule("MWR").run_episode(self.shop)[0] for _ in range(10)])

    def _seen(self, obs):
        mask = obs["action_mask"].astype(np.float32)
        return {"action_mask": mask if mask.any() else mask + 1, "real_obs": obs["real_obs"].copy()}


_BUILDERS = {
    **{name: partial(JobShop, name) for name in ("ta01", "ta02", "ta03")},
    "MemoryCue": lambda: gym.make("MemoryCue-v0", length=200, distractors=4),
    "PendulumNoVelocity": lambda: first_values(gym.make("Pendulum-v1"), 2),
    "HopperPositions": lambda: first_values(gym.make("Hopper-v5"), 5),
}


def build(task):
    """With its id hidden, as a user's own task would be."""
    ids = f"recall/{task}-v0", f"popgym-{task}-v0", *(f"{task}-v{version}" for version in (5, 3, 1, 0))
    env = _BUILDERS[task]() if task in _BUILDERS else gym.make(next(one for one in ids if one in gym.registry))
    env.unwrapped.spec = None
    return env


def target(task):
    """The score to reach, or None."""
    if task in OWN:
        return 0.9 * getattr(build(task).unwrapped, "best_score", 1)
    if task.startswith("ta0"):
        return build(task).rule_score()
    if task in PUBLISHED:
        return float(PUBLISHED[task]["best"]) - 0.02 if PUBLISHED[task]["best"] else None
    return CONTROL.get(task)
