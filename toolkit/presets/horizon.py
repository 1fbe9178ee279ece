"""How many steps a task's episodes last, and how often it pays."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from recall_rl.agents.acting.collector import Collector
from recall_rl.wrappers.vector.batched import BatchedVecEnv, pending_rows
from recall_rl.wrappers.vector.feed import Feed
from recall_rl.wrappers.vector.gymnasium_vector import GymnasiumVecEnv

# A longer time limit is a safety net that says little about the episodes.
LONGEST_TRUSTED_LIMIT = 2048
PROBE_EPISODES = 5
PROBE_STEPS = 1000  # of each env, once one episode has ended
MOST_PROBE_STEPS = 20_000
ENDLESS_HORIZON = 128
SHORT_HORIZON = 128  # up to here, episodes are learned from whole however often they pay
LONGEST_DENSE_HORIZON = 1024
DENSE_SHARE = 0.05  # of the steps, with a reward other than 0
UNEVEN = 4  # if the longest episode is this many times the shortest, it is the actions that end them


class Horizon(NamedTuple):
    steps: int
    source: str  # "stated", "limit", "probe" or "endless"
    is_dense: bool = False  # long, and with frequent rewards, so that short windows have something to learn from
    probe_steps: int = 0
    ends_early: bool = False  # a random episode was shorter
    has_paid: bool = False
    is_cut: bool = False  # rewards are frequent, and only a time limit ends the episodes
    has_goal: bool = False  # the agent has to find the ending, so episodes will grow shorter as it learns
    has_final_choice: bool = False  # episodes are short and of one length, and pay only for a last choice of several
    has_step_cost: bool = False  # dense, with frames, but only since each step before the last costs the same

    @property
    def is_sparse(self) -> bool:
        """Long episodes with few rewards, which need no searching for. A time limit alone does not show that."""
        longest = SHORT_HORIZON if self.has_paid else LONGEST_DENSE_HORIZON
        return self.steps > longest and self.source != "limit" and not self.is_dense and not self.has_goal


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


def seed_if_possible(venv: VecEnv, seed: int | None) -> None:
    with contextlib.suppress(NotImplementedError, AttributeError):
        if seed is not None:
            venv.seed(int(seed))


def probe(
    venv: VecEnv,
    seed: int | None,
    limit: int | None = None,
    reads_rewards: bool = False,
    sees_frames: bool = False,
    on_step: Callable[[int], None] | None = None,
) -> Horizon:
    """From random actions: the longest of a few episodes or, if the time `limit` is known, only a look at rewards."""
    feed, rng = Feed(venv), np.random.default_rng(seed)
    seen = _Evidence(sees_frames, has_many_choices=max(feed.actions.branches, default=0) > 2)
    collector, running = Collector.started(feed), np.zeros(venv.num_envs, np.int64)
    # The first episodes to end among many envs are the shortest, so a few rows are picked beforehand and waited for.
    awaited, rounds = collector.active & (collector.active.cumsum() <= PROBE_EPISODES), 0

    def is_enough() -> bool:
        if limit:
            return rounds >= limit if limit <= SHORT_HORIZON else seen.steps >= max(SHORT_HORIZON, 16 * venv.num_envs)
        if not seen.lengths:
            return rounds >= LONGEST_DENSE_HORIZON and (seen.steps >= MOST_PROBE_STEPS or seen.pays_often)
        if len(seen.lengths) >= PROBE_EPISODES and not awaited.any():
            return True
        if rounds < PROBE_STEPS:
            return False
        # One or two episodes of a search for a goal can look like a sparse task's.
        so_far = seen.horizon(int(running.max()))
        return not so_far.is_sparse or so_far.steps > LONGEST_DENSE_HORIZON or seen.steps >= MOST_PROBE_STEPS

    while not is_enough():
        acting = collector.active if (pending := pending_rows(venv)) is None else collector.active & ~pending
        seen.steps, running = seen.steps + int(acting.sum()), running + acting
        step = collector.random_step(rng, seen.steps - int(acting.sum()))
        if on_step is not None:
            on_step(step.size)
        dones = step.dones
        seen.paid += reads_rewards * int(np.count_nonzero(step.rewards))
        if reads_rewards:
            seen.note_midway(step.rewards[~dones])
        seen.has_ended |= bool((dones & ~step.truncated).any())
        seen.has_timed_out |= bool(step.truncated.any())
        seen.lengths += running[dones].tolist()
        running[dones], awaited[dones], rounds = 0, False, rounds + 1
    return seen.horizon(int(running.max()), limit)


@dataclass
class _Evidence:
    """What random actions have met so far."""

    sees_frames: bool
    has_many_choices: bool
    steps: int = 0
    paid: int = 0  # steps with a reward other than 0
    lengths: list[int] = field(default_factory=list)
    lowest: float = np.inf  # of the rewards before an episode's last step
    highest: float = -np.inf
    has_ended: bool = False  # by the task's own rules
    has_timed_out: bool = False

    def note_midway(self, rewards: np.ndarray) -> None:
        self.lowest = float(rewards.min(initial=self.lowest))
        self.highest = float(rewards.max(initial=self.highest))

    @property
    def pays_midway(self) -> bool:
        return self.lowest < 0 or self.highest > 0

    @property
    def pays_often(self) -> bool:
        """Frames are too costly to learn from in whole episodes, so there any reward before the end is enough."""
        return self.paid > DENSE_SHARE * self.steps or (self.sees_frames and self.pays_midway)

    def horizon(self, unfinished: int, limit: int | None = None) -> Horizon:
        """`unfinished` is the longest of the episodes that are still running."""
        longest = limit or max([*self.lengths, unfinished])
        shortest = min(self.lengths, default=longest)
        source = "limit" if limit else "probe" if self.lengths else "endless"
        if self.pays_often and longest > SHORT_HORIZON:
            is_cost = self.sees_frames and self.highest < 0 and math.isclose(self.lowest, self.highest, rel_tol=0.01)
            steps = min(longest, LONGEST_DENSE_HORIZON)
            return Horizon(steps, source, True, self.steps, shortest < longest, has_step_cost=is_cost)
        is_cut = self.paid > DENSE_SHARE * self.steps and bool(self.lengths) and not self.has_ended
        has_goal = UNEVEN * shortest < longest or (self.has_timed_out and (self.has_ended or not self.paid))
        is_even = self.has_ended and shortest == longest <= SHORT_HORIZON
        has_final_choice = is_even and self.has_many_choices and not self.pays_midway
        longest = ENDLESS_HORIZON if source == "endless" else longest
        return Horizon(longest, source, False, self.steps, False, self.paid > 0, is_cut, has_goal, has_final_choice)
