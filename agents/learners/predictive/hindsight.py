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


def relabel(replay: Replay, env: VecEnv, since: int, best: list[float]) -> None:
    """Copy each episode that has ended since that position up to random steps, with the goal that it had reached there.

    A copy has one goal throughout, so the memory reads it as it would a real episode. `best` keeps the highest goal
    rewards of the real steps that went on, and of those that ended their episode. If the second is higher, reaching a
    goal ends an episode, and so it ends a copy.
    """
    rows = replay.read()
    has_ended = (rows["terminated"] | rows["truncated"]) & (rows["position"] >= since)
    for start, length in zip(*spans(rows["first"]), strict=True):
        if length < 2 or not has_ended[start + length - 1]:
            continue
        episode = taken(rows, slice(start, start + length))
        paid, is_over = _rewards(env, episode[ACHIEVED], episode[DESIRED]), episode["terminated"][1:]
        best[:] = float(paid[1:][~is_over].max(initial=best[0])), float(paid[1:][is_over].max(initial=best[1]))
        rest = episode["rewards"] - paid  # what the goal does not explain, such as the cost of a crash, stays
        for end in np.random.randint(1, length, COPIES) + 1:
            copy = taken(episode, slice(end))
            goals = np.repeat(copy[ACHIEVED][-1:], end, axis=0)
            rewards = _rewards(env, copy[ACHIEVED], goals)
            copy |= {DESIRED: goals, "rewards": rest[:end] + rewards}
            if best[1] > best[0] and (has_arrived := rewards > best[0]).any():
                copy = taken(copy | {"terminated": has_arrived}, slice(has_arrived.argmax() + 1))
            if len(copy["rewards"]) > 1:
                replay.add_episode(copy)


def _rewards(env: VecEnv, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
    """One step at a time, as not every env takes batches."""
    try:
        rewards = [env.env_method("compute_reward", *pair, {}, indices=0)[0] for pair in zip(achieved, desired)]  # noqa: B905
    except (KeyError, TypeError) as error:
        raise ValueError(
            f"compute_reward(achieved_goal, desired_goal, {{}}) raised {error!r}. Hindsight relabelling needs a reward "
            "that follows from the two goals alone. Pass hindsight=False to go without it."
        ) from error
    return np.reshape(rewards, len(achieved)).astype(float)
