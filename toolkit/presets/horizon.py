"""How many steps a task's episodes last, and how often it pays."""

from typing import NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from recall_rl.wrappers.batched import BatchedVecEnv, pending_rows
from recall_rl.wrappers.feed import Feed
from recall_rl.wrappers.gymnasium_vector import GymnasiumVecEnv

# A longer time limit is a safety net that says little about the episodes.
LONGEST_TRUSTED_LIMIT = 2048
PROBE_EPISODES = 5
PROBE_STEPS = 1000  # of each env, once one episode has ended
MOST_PROBE_STEPS = 20_000
ENDLESS_HORIZON = 128
SHORT_HORIZON = 128  # up to here, episodes are learned from whole however often they pay
LONGEST_BUSY_HORIZON = 1024
BUSY_SHARE = 0.05  # of the steps, with a reward other than 0


class Horizon(NamedTuple):
    steps: int
    source: str  # "stated", "limit", "probe" or "endless"
    is_busy: bool = False  # long, and with frequent rewards, so that short windows have something to learn from
    probe_steps: int = 0
    ends_early: bool = False  # a random episode was shorter
    has_paid: bool = False
    is_cut: bool = False  # rewards are frequent, and only a time limit ends the episodes

    @property
    def is_sparse(self) -> bool:
        """Long episodes with few rewards, which need no searching for. A time limit alone does not show that."""
        longest = SHORT_HORIZON if self.has_paid else LONGEST_BUSY_HORIZON
        return self.steps > longest and self.source != "limit" and not self.is_busy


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


def probe(venv: VecEnv, seed: int | None, limit: int | None = None, reads_rewards: bool = False) -> Horizon:
    """From random actions: the longest of a few episodes or, if the time `limit` is known, only a look at rewards."""
    feed, rng = Feed(venv), np.random.default_rng(seed)
    sight, running, steps, paid = feed.reset(0), np.zeros(venv.num_envs, np.int64), 0, 0
    lengths: list[int] = []
    # The first episodes to end among many envs are the shortest, so a few rows are picked beforehand and waited for.
    awaited, rounds, has_ended = sight.active & (sight.active.cumsum() <= PROBE_EPISODES), 0, False

    def is_enough() -> bool:
        if limit:
            return rounds >= limit if limit <= SHORT_HORIZON else steps >= max(SHORT_HORIZON, 16 * venv.num_envs)
        if lengths:
            return (len(lengths) >= PROBE_EPISODES and not awaited.any()) or rounds >= PROBE_STEPS
        return rounds >= LONGEST_BUSY_HORIZON and (steps >= MOST_PROBE_STEPS or paid > BUSY_SHARE * steps)

    while not is_enough():
        acting = sight.active if (pending := pending_rows(venv)) is None else sight.active & ~pending
        steps, running = steps + int(acting.sum()), running + acting
        actions = feed.actions.to_env(feed.actions.random(venv.num_envs, sight.masks, rng))
        outcome = feed.step(actions, steps, sight.obs, sight.raw_obs)
        sight, dones = outcome.following, outcome.dones
        paid += reads_rewards * int(np.count_nonzero(outcome.rewards))
        has_ended |= bool((dones & ~outcome.truncated).any())
        lengths += running[dones].tolist()
        running[dones], awaited[dones], rounds = 0, False, rounds + 1
    longest = limit or max([*lengths, *running.tolist()])
    source = "limit" if limit else "probe" if lengths else "endless"
    if paid > BUSY_SHARE * steps and longest > SHORT_HORIZON:
        return Horizon(min(longest, LONGEST_BUSY_HORIZON), source, True, steps, min(lengths, default=longest) < longest)
    is_cut = paid > BUSY_SHARE * steps and bool(lengths) and not has_ended
    longest = ENDLESS_HORIZON if source == "endless" else longest
    return Horizon(longest, source, False, steps, has_paid=paid > 0, is_cut=is_cut)
