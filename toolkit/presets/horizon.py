"""How many steps a task's episodes last."""

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from recall_rl.wrappers.batched import BatchedVecEnv, pending_rows
from recall_rl.wrappers.feed import Feed
from recall_rl.wrappers.gymnasium_vector import GymnasiumVecEnv

# A longer time limit is a safety net that says little about the episodes.
LONGEST_TRUSTED_LIMIT = 2048
PROBE_EPISODES = 5
PROBE_STEPS = 1000  # once one episode has ended
MOST_PROBE_STEPS = 20_000
ENDLESS_HORIZON = 128


def time_limit(venv: VecEnv) -> int | None:
    """Gymnasium's, POPGym's `max_episode_length`, or a vector env's `max_episode_steps`."""
    base = venv.unwrapped
    if not isinstance(base, DummyVecEnv | SubprocVecEnv | BatchedVecEnv):
        return None
    of_vector = ["max_episode_steps"] if isinstance(base, GymnasiumVecEnv) else []
    for name in "_max_episode_steps", "max_episode_length", *of_vector:
        limit = base.get_attr(name, 0)[0] if base.has_attr(name) else None
        if isinstance(limit, int | np.integer) and 0 < limit <= LONGEST_TRUSTED_LIMIT:
            return int(limit)
    return None


def probe(venv: VecEnv, seed: int | None) -> tuple[int, int]:
    """The longest of a few episodes of random actions, and the env steps that this took."""
    feed, rng = Feed(venv), np.random.default_rng(seed)
    sight, running, steps = feed.reset(0), np.zeros(venv.num_envs, np.int64), 0
    lengths: list[int] = []
    while len(lengths) < PROBE_EPISODES and steps < (PROBE_STEPS if lengths else MOST_PROBE_STEPS):
        acting = sight.active if (pending := pending_rows(venv)) is None else sight.active & ~pending
        steps, running = steps + int(acting.sum()), running + acting
        actions = feed.actions.to_env(feed.actions.random(venv.num_envs, sight.masks, rng))
        outcome = feed.step(actions, steps, sight.obs, sight.raw_obs)
        sight, dones = outcome.following, outcome.dones
        lengths += running[dones].tolist()
        running[dones] = 0
    return max([*lengths, *running.tolist()]) if lengths else ENDLESS_HORIZON, steps
