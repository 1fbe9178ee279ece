"""PPO's adaptive settings, from how far the run has come and what its episodes are like.

Early on the gradient is clear, and small rollouts learn soonest. What is left to learn later is fainter than their
noise. So rollouts grow and rates fall, each as a power of the steps so far.
"""

import math
import warnings
from typing import Any

from recall_rl.agents.learners.adaptation import Adaptation
from recall_rl.agents.learners.horizon import Horizon, discount_for
from recall_rl.agents.learners.ppo.settings import PPOSettings

FIRST_ROLLOUT, GROWTH_STEPS, GROWTH, LARGEST_ROLLOUT = 384, 2_000, 0.48, 20_000  # in steps of all the envs
LARGEST_OF_PICTURES = 2_048  # an encoder of pictures needs many updates all through a run
MINIBATCHES, QUIET_BATCH = 8, 192  # smaller ones fit noise, so they serve only for the first easy gains
WINDOW = 64
FEWEST_ROLLOUTS = 30  # however many the envs, a run has had about so many by the time that they span a window
HEAD_START = 128  # steps of each env in small rollouts, whatever the gap, so that an easy task is learned at once
LONGEST_WAIT = 2048  # steps of each env in a rollout, while nothing at all has happened
FADE_STEPS = 100_000  # which halve the entropy's weight
RATE_FADE, TEAM_RATE_FADE = 0.5, 0.25  # a team has more to learn late, as its members change
SCARCE, SCARCE_FADE = 64, 0.4  # the rate also falls once clues lie further apart, as a minibatch then holds only a few


def paced(
    settings: PPOSettings, adaptation: Adaptation, n_envs: int, most_steps: int, most_rows: int, sees_pictures: bool,
    has_state: bool,
) -> dict[str, Any]:  # fmt: skip
    """The settings to change. A rollout has room for `most_steps` of each env, and a minibatch for `most_rows`.

    `has_state` is whether the critic reads more than the actor, as in a team.
    """
    horizon, free = adaptation.horizon, adaptation.free(settings)
    values = vars(settings) | {name: adaptation.first.setdefault(name, getattr(settings, name)) for name in free}
    window = values["sequence_length"] or 0
    reach = max(horizon.gap, window)  # from a reward back to its cause
    if "n_steps" in free:
        first = min(values["n_steps"] * adaptation.first_envs, LARGEST_ROLLOUT)
        grown = FIRST_ROLLOUT * (1 + horizon.steps / GROWTH_STEPS) ** GROWTH
        size = max(first, min(grown, LARGEST_OF_PICTURES if sees_pictures else LARGEST_ROLLOUT))
        values["n_steps"] = min(_rollout_steps(horizon, size, reach, window, n_envs), max(most_steps, window))
    rows = most_rows if "batch_size" in free else values["batch_size"] or math.inf
    if "sequence_length" in free:
        values["sequence_length"] = min(math.ceil(max(reach, WINDOW, values["n_steps"] / 2)), values["n_steps"], rows)
        if "batch_size" in free and (most := min(most_rows, most_steps)) < reach:
            warnings.warn(
                f"To bound the memory that this run takes, a gradient reaches back only {most:,} steps, though its "
                "rewards lie further apart. Set sequence_length to reach further.",
                stacklevel=1,
            )
    if "batch_size" in free:
        least = min(int(values["batch_size"] * (1 + horizon.steps / GROWTH_STEPS)), QUIET_BATCH)
        share = max(values["n_steps"] * n_envs // MINIBATCHES, values["batch_size"], least)
        values["batch_size"] = max(min(share, rows), values["sequence_length"] or 0)
    if "learning_rate" in free:
        power = TEAM_RATE_FADE if has_state else RATE_FADE
        values["learning_rate"] *= fade(horizon) ** power * max(1, horizon.gap / SCARCE) ** -SCARCE_FADE
    if "ent_coef" in free:
        values["ent_coef"] *= fade(horizon)
    # While the entropy's weight is still high, a higher barrier would spoil every long run of right moves.
    values["barrier_ratio"] = min(values["barrier_ratio"], 0.5 + 3.5 * (horizon.steps / FADE_STEPS) ** 2)
    values["gamma"] = max(values["gamma"], discount_for(horizon.length, horizon.gap, 2))
    if has_state:  # the others' actions blur a member's later rewards, so it looks only as far as the gap asks
        span = min(max(2 * horizon.gap, horizon.length / 2), 2 * horizon.length)
        values["gamma"] = min(values["gamma"], discount_for(max(span, window), reach))
    return adaptation.choose(settings, values)


def fade(horizon: Horizon) -> float:
    return 1 / (1 + horizon.steps / FADE_STEPS)


def _rollout_steps(horizon: Horizon, size: float, gap: float, window: int, n_envs: int) -> int:
    """Of each env, for at least `size` in all."""
    own = horizon.steps / n_envs
    if not (horizon.ended or horizon.gap):  # until something happens, updates would have only noise to follow
        gap = min(horizon.age, LONGEST_WAIT)
    steps = max(size / n_envs, window, min(gap, own - HEAD_START), min(WINDOW, horizon.length, own / FEWEST_ROLLOUTS))
    if horizon.is_even and horizon.length <= 2 * steps:  # it ends where episodes do
        steps = max(1, round((steps + horizon.age) / horizon.length)) * horizon.length - horizon.age
        steps += horizon.length * (steps < horizon.length / 2)
    return max(1, round(steps))
