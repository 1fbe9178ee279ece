"""Hindsight relabelling: an episode that missed its goal shows how to reach the places that it did pass."""

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from recall_rl.agents.learners.predictive.replay import Replay, spans, taken
from recall_rl.episodes.columns import to_columns

COPIES = 4
ACHIEVED, DESIRED = to_columns("obs", dict.fromkeys(["achieved_goal", "desired_goal"], np.zeros(0)))


def has_goals(env: VecEnv) -> bool:
    space = env.observation_space
    if not isinstance(space, spaces.Dict) or not {"achieved_goal", "desired_goal"} <= set(space):
        return False
    if found := env.has_attr("compute_reward"):  # asked once now, so that it cannot fail in mid-run
        goal = np.zeros(space["desired_goal"].shape or (), space["desired_goal"].dtype)
        _rewards(env, goal[None], goal[None])
    return found


def relabel(replay: Replay, env: VecEnv, since: int) -> None:
    """Copy each episode that has ended since that position up to random steps, with the goal that it had reached there.

    A copy has one goal throughout, so the memory reads it as it would a real episode.
    """
    rows = replay.read()
    has_ended = (rows["terminated"] | rows["truncated"]) & (rows["position"] >= since)
    for start, length in zip(*spans(rows["first"]), strict=True):
        if length > 1 and has_ended[start + length - 1]:
            episode = taken(rows, slice(start, start + length))
            # What the goal does not explain, such as the cost of a crash, stays.
            rest = episode["rewards"] - _rewards(env, episode[ACHIEVED], episode[DESIRED])
            for end in np.random.randint(1, length, COPIES) + 1:
                copy = taken(episode, slice(end))
                goals = np.repeat(copy[ACHIEVED][-1:], end, axis=0)
                rewards = rest[:end] + _rewards(env, copy[ACHIEVED], goals)
                replay.add_episode(copy | {DESIRED: goals, "rewards": rewards})


def _rewards(env: VecEnv, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
    """One step at a time, as not every env takes batches."""
    try:
        rewards = [env.env_method("compute_reward", *pair, {}, indices=0)[0] for pair in zip(achieved, desired)]  # noqa: B905
    except (KeyError, TypeError) as error:
        raise ValueError(
            f"compute_reward(achieved_goal, desired_goal, {{}}) raised {error!r}. Hindsight relabelling needs a reward "
            "that follows from the two goals alone. Pass hindsight=False to go without it."
        ) from error
    return np.reshape(rewards, len(achieved))
