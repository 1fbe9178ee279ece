"""Findings about the env."""

import math
from collections.abc import Iterator

import numpy as np
from gymnasium import spaces

from recall_rl.base.spaces.observations import Sensor
from recall_rl.diagnosis.evidence import Evidence
from recall_rl.diagnosis.report import Finding
from recall_rl.runs.console.output import number
from recall_rl.runs.files.progress import HIGH_RETURN, HIGH_REWARD, LOW_RETURN, LOW_REWARD, SPEED, columns

LARGE_VALUES, SMALL_VALUES = 50.0, 1e-3  # for a network that does not standardise them
TOO_SMALL_TO_STANDARDISE = 1e-6
OFTEN_OUTSIDE = 0.01
SLOW_STEP_SECONDS, BOUND_SHARE = 5e-4, 0.7
MOST_NAMED = 5


def reward_never_varied(evidence: Evidence) -> Finding | None:
    """A constant reward is fine if the episodes' lengths vary, as CartPole's do: it is the return that must."""
    plays = list(evidence.plays.values())
    of_steps = np.append(columns(evidence.rows, LOW_REWARD, HIGH_REWARD)[1:], [one.rewards for one in plays])
    if not plays or not len(of_steps := of_steps[np.isfinite(of_steps)]):
        return None
    scores = [one.returns / one.lengths if evidence.is_endless else one.returns for one in plays]
    totals = np.concatenate([*scores, *columns(evidence.rows, LOW_RETURN, HIGH_RETURN)[1:]])
    size = max(np.abs(totals).max(), np.abs(of_steps).max())
    lengths = {length for one in plays for length in one.lengths}
    # Under a discount, the same return is worth more if it comes sooner.
    could_hurry = np.ptp(of_steps) > 0 and (len(lengths) > 1 or evidence.is_endless)
    if len(totals) < 2 or np.ptp(totals) > 1e-5 * size or could_hurry:
        return None
    what = (
        f"Every step paid {number(of_steps[0])}" if not np.ptp(of_steps) else f"Every episode paid {number(totals[0])}"
    )
    message = f"The reward never varied, so there was nothing to learn from. {what}, whatever the agent did."
    advice = (
        "Check that step() returns the reward. If the goal is only hard to reach, add --novelty 0.1 or --demos, "
        "reward progress towards it, or start with an easier version."
    )
    figures = {"lowest_reward": float(of_steps.min()), "highest_reward": float(of_steps.max())}
    return Finding("reward_never_varied", message, figures | {"score": float(totals[0])}, advice)


def episodes_never_end(evidence: Evidence) -> Finding | None:
    limit = "Give the env a time limit, with gymnasium.wrappers.TimeLimit or max_episode_steps."
    if evidence.is_endless:
        longest = evidence.longest_unended
        message = f"No episode ended, in training or in up to {longest:,} steps of fresh play."
        advice = f"{limit} If it is meant to go on for ever, go by rollout/reward_per_step, and set memory_horizon."
        return Finding("episodes_never_end", message, {"longest": longest}, advice)
    played = evidence.plays.get(evidence.way)
    if played is None or played.is_rushed or 2 * played.cut_short < len(played.episodes):
        return None
    if evidence.has_learned and evidence.samples.get(evidence.way) is evidence.best:  # staying alive is the task
        return None
    cut, longest = played.cut_short, max(played.lengths)
    message = (
        f"With {evidence.way} actions, {cut} of {len(played.episodes)} episodes were still going at step {longest:,}."
    )
    return Finding("episodes_never_end", message, {"longest": longest, "cut_short": cut}, limit)


def observations_constant(evidence: Evidence) -> Finding | None:
    sensors = list(_sensors(evidence))
    if not sensors:
        return None
    still = [(sensor, (rows == rows[0]).all(axis=0)) for sensor, rows in sensors]
    steps = len(sensors[0][1])
    advice = "Check that step() and reset() build the observation from the current state."
    if all(is_still.all() for _, is_still in still):
        message = f"The observation was the same in all {steps:,} steps that were played."
        figures = {"steps": steps, "names": [sensor.label for sensor, _ in still]}
        if evidence.is_solved and evidence.threshold is not None:
            evidence.notes.append(message)
            return None
        return Finding("observations_constant", message, figures, advice)
    # Some pixels, cells or categories never change in most tasks.
    names = [
        name
        for sensor, is_still in still
        for name in _names(sensor, is_still)
        if is_still.all() or (isinstance(sensor.space, spaces.Box) and len(sensor.shape) == 1)
    ]
    if not names:
        return None
    message = f"In {steps:,} steps of play, {_listed(names)} never changed."
    if not evidence.has_failed:
        evidence.notes.append(message)
        return None
    return Finding("observations_constant", message, {"steps": steps, "names": names[:100]}, advice)


def observations_unscaled(evidence: Evidence) -> Finding | None:
    # A learner that takes no policy is trusted to scale what it sees.
    policy = evidence.settings.get("policy_kwargs", {"normalize_observations": True}) or {}
    for sensor, rows in _sensors(evidence):
        if not isinstance(sensor.space, spaces.Box) or sensor.is_pixels or not rows.size:
            continue
        values = rows.astype(np.float64)
        sizes, spreads = np.sqrt(np.square(values).mean(axis=0)), values.std(axis=0)
        # The policy does not standardise what it takes for an image.
        is_standardised = evidence.is_normalized or (policy.get("normalize_observations") and len(sensor.shape) != 3)
        is_faint = (spreads > 0) & (spreads < (TOO_SMALL_TO_STANDARDISE if is_standardised else SMALL_VALUES))
        is_faint &= evidence.has_failed or bool(is_faint[spreads > 0].all())
        if not is_standardised and (sizes > LARGE_VALUES).any():
            names, figure = _names(sensor, sizes > LARGE_VALUES), float(sizes.max())
            message = f"The values of {_listed(names)} are as large as {number(figure)}, and reach the network so."
        elif is_faint.any():
            names, figure = _names(sensor, is_faint), float(spreads[is_faint].max())
            message = f"The values of {_listed(names)} vary by only {figure:.2g}, too little for the network to see."
        else:
            continue
        if evidence.is_solved:
            evidence.notes.append(message)
            continue
        advice = "Scale them to about ±1 in the env"
        if len(sensor.shape) == 3:
            advice += ", or give pixels as uint8 in a Box from 0 to 255"
        elif not is_standardised:
            advice += ", or set policy_kwargs.normalize_observations=true"
        return Finding("observations_unscaled", message, {"names": names[:100], "size": figure}, f"{advice}.")
    return None


def observations_outside_space(evidence: Evidence) -> Finding | None:
    for sensor, rows in _sensors(evidence):
        low, high = (np.broadcast_to(bound, sensor.shape).reshape(-1) for bound in (sensor.low, sensor.high))
        slack = 1e-6 * np.abs(rows.astype(np.float32))
        is_outside = (rows < low - slack) | (rows > high + slack)
        if not (share := float(is_outside.any(axis=1).mean())):
            continue
        names, stray = _names(sensor, is_outside.any(axis=0)), rows[is_outside]
        worst = float(stray[np.abs(stray).argmax()])
        message = f"In {share:.1%} of the steps, {_listed(names)} lay outside observation_space, as at {number(worst)}."
        if share < OFTEN_OUTSIDE and not evidence.has_failed:
            evidence.notes.append(message)
            continue
        advice = "Correct the space's bounds or the values. Wrappers and exported agents may clip or scale by them."
        return Finding(
            "observations_outside_space", message, {"names": names[:100], "share": share, "value": worst}, advice
        )
    return None


def env_bound(evidence: Evidence) -> Finding | None:
    speeds, plays = columns(evidence.rows, SPEED)[1], evidence.plays.values()
    # Workers step their envs at once, so only play in as many envs as the training had shows its pace.
    if not len(speeds) or (evidence.env_workers > 1 and any(one.n_envs != evidence.n_envs for one in plays)):
        return None
    seconds = min(one.env_seconds / one.steps for one in plays)
    core_share = sum(one.player_cpu_seconds for one in plays) / (sum(one.player_seconds for one in plays) or math.inf)
    if seconds * min(1.0, core_share or 1.0) < SLOW_STEP_SECONDS:
        return None
    if (share := min(1.0, seconds * float(speeds[-1]) / evidence.workers)) < BOUND_SHARE:
        return None
    message = (
        f"The env sets the pace: at {1000 * seconds:.2g} ms a step, it took about {share:.0%} of the training's time."
    )
    workers = max(2, min(evidence.n_envs, 2 * max(2, evidence.env_workers)))
    advice = (
        f"With cores to spare, add --env-workers {workers}, or n_parallel for a Godot game. "
        "Otherwise make step() faster"
        + ", or use --algo predictive, which needs fewer steps" * ("n_epochs" in evidence.settings)
        + "."
    )
    return Finding("env_bound", message, {"seconds_per_step": seconds, "share": share}, advice)


def _sensors(evidence: Evidence) -> Iterator[tuple[Sensor, np.ndarray]]:
    """Each with its values from all play, [steps, values]."""
    seen = [one.observations() for one in evidence.recordings.values()]
    for key, sensor in next(iter(evidence.recordings.values())).spec.sensors.items() if seen else ():
        rows = np.concatenate([part[key] for part in seen])
        yield sensor, rows.reshape(len(rows), math.prod(sensor.shape))


def _names(sensor: Sensor, chosen: np.ndarray) -> list[str]:
    if len(chosen) and (chosen.all() or (len(sensor.shape) > 1 and chosen.any())):
        return [sensor.label]
    return [f"{sensor.label}[{index}]" for index in np.flatnonzero(chosen)]


def _listed(names: list[str]) -> str:
    return ", ".join(names[:MOST_NAMED]) + f" and {len(names) - MOST_NAMED} more" * (len(names) > MOST_NAMED)
